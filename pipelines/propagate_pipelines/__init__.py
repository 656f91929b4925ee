"""Job files, batches and clusters."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from propagate_pipelines.batch import run_batch

__all__ = ["run_batch"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that a single scene's command does not pay for batches."""
    if name not in __all__:
        raise AttributeError(f"module 'propagate_pipelines' has no attribute {name!r}")
    from propagate_pipelines.batch import run_batch

    return run_batch


def __dir__() -> list[str]:
    return __all__
