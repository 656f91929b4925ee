"""The choices that a user has about a run. Light enough to import for `--help`."""

from typing import Literal, get_args

Backend = Literal["auto", "cpu", "cuda", "reference"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)

VerifyMode = Literal["sample", "full", "off"]
VERIFY_MODES: tuple[VerifyMode, ...] = get_args(VerifyMode)

STATISTICS = ("mean", "sum", "min", "max", "std", "count")
PERIODS = ("year", "month", "day")


def is_as_thorough(mode: str, other: str) -> bool:
    """Whether one mode of verification checks at least as many pixels as another."""
    order = ("off", "sample", "full")
    return order.index(mode) >= order.index(other)
