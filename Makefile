PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STORES ?= $(VENV)/stores
EXTRAS := cloud cluster lidar netcdf plot vector zarr
INSTALL ?= $(BIN)/python -m pip install --quiet

.PHONY: demo test test-quick test-stores test-lowest test-arm test-windows lint docs wheel-check bench bench-batches bench-gpu-overhead bench-gpu clean

demo: $(VENV)/.plot $(VENV)/.vector
	$(BIN)/propagate demo

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

# For the inner loop: all that needs no cluster, server, real product or long search.
QUICK = $(addprefix tests/,api job kernels models numerics raster test_units.py test_imports.py \
	ops/test_masked.py formats/test_conventions.py workflows/test_verify.py)
test-quick: $(VENV)/.test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(QUICK)

# Buckets on real servers, on loopback: SeaweedFS for S3, and Azurite for Azure.
test-stores: $(VENV)/.stores $(STORES)/.installed
	PROPAGATE_TEST_STORES=$(abspath $(STORES)) $(BIN)/pytest tests/stores

# The lowest version of each package that pyproject.toml allows, in an environment of its own.
test-lowest: $(VENV)/.test
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(PYTHON) -m venv --without-pip "$$scratch/venv" && \
	$(BIN)/uv pip install --quiet --python "$$scratch/venv" --resolution lowest-direct \
		--requirements pyproject.toml $(addprefix --extra ,$(EXTRAS)) . && \
	cd "$$scratch" && venv/bin/python $(CURDIR)/tests/lowest_versions.py $(abspath $(BIN))/moto_server

# On other systems, in emulation. See tests/other_system.sh for what they need.
ANYWHERE = $(addprefix tests/,kernels formats/test_deflate.py formats/test_writers.py \
	workflows/test_save.py ops/test_mosaic.py formats/test_dates_and_names.py \
	pipelines/test_batch.py pipelines/test_placeholders.py release)
test-arm test-windows: test-%: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" tests/other_system.sh $* $(VENV)/systems/$* \
		-m pytest --numprocesses auto --maxprocesses 4 $(ANYWHERE)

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
	missed=0; for name in kernels overhead files chains regridding formats tables retrieval fits terrain points; do \
		$(BIN)/python -m benchmarks.$$name || missed=1; done; exit $$missed

bench-batches: $(VENV)/.bench
	$(BIN)/python -m benchmarks.batches

bench-gpu-overhead: $(VENV)/.test
	$(BIN)/python -m benchmarks.gpu_overhead

bench-gpu: $(VENV)/.gpu
	$(BIN)/python -m benchmarks.gpu

clean:
	rm -rf $(VENV) propagate-demo site

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# This needs micromamba, or CONDA=conda, and npm.
$(STORES)/.installed:
	$(or $(CONDA),micromamba) create --yes --quiet --prefix $(abspath $(STORES)) --channel conda-forge seaweedfs
	npm install --silent --prefix $(STORES) azurite
	touch $@

# Each of these marks one extra as installed.
$(addprefix $(VENV)/., plot vector test stores lint docs bench gpu): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
