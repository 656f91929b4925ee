"""The GPU on which a caller wants a plan to run, for the threads that do so."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from propagate.engine.plan import Plan
from propagate.engine.program import kernel_errors
from propagate.engine.tree import stages_of
from propagate_kernels.cuda.current import CallersGpu, callers_gpu, on_gpu
from propagate_kernels.device import is_on_gpu


def gpu_for(plan: Plan | None = None) -> CallersGpu | None:
    """The caller's GPU, once all that is queued there has finished. None if none can be used."""
    arrays = [stage.array for _, stage in stages_of(plan.results)] if plan else []
    arrays = [getattr(one, "_meta", one) for one in arrays]  # what a Dask array's blocks are like
    has_operand_there = any(map(is_on_gpu, arrays))
    if plan is not None and plan.backend in ("cpu", "reference") and not has_operand_there:
        return None
    with kernel_errors():
        return callers_gpu(arrays)


@contextmanager
def using_gpu(gpu: CallersGpu | None, arrays: Iterable[object] = ()) -> Iterator[None]:
    """As `on_gpu`, with a failure to get there raised as a `PropagateError`."""
    with ExitStack() as stack:
        with kernel_errors():
            stack.enter_context(on_gpu(gpu, arrays))
        yield
