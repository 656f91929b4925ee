PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet

.PHONY: demo test lint docs wheel-check bench bench-batches bench-gpu clean

demo: $(VENV)/.plot
	$(BIN)/propagate demo

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A link that leads nowhere fails the build.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build

# Installs a wheel with no extras in an environment of its own, and runs it outside the checkout.
wheel-check: $(BIN)/python
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir "$$scratch" . && \
	$(PYTHON) -m venv "$$scratch/venv" && cd "$$scratch" && \
	venv/bin/python -m pip install --quiet --no-compile ./*.whl && \
	test "$$(ls venv/lib/*/site-packages/propagate*/py.typed | wc -l)" -eq 4 && \
	venv/bin/propagate demo && venv/bin/propagate verify propagate-demo/synthetic_transmittance.tif

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.files
	$(BIN)/python -m benchmarks.chains
	$(BIN)/python -m benchmarks.regridding
	$(BIN)/python -m benchmarks.formats
	$(BIN)/python -m benchmarks.terrain
	$(BIN)/python -m benchmarks.points

bench-batches: $(VENV)/.bench
	$(BIN)/python -m benchmarks.batches

bench-gpu: $(VENV)/.gpu
	$(BIN)/python -m benchmarks.gpu

clean:
	rm -rf $(VENV) propagate-demo site

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# Each of these marks one extra as installed.
$(addprefix $(VENV)/., plot test lint docs bench gpu): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
