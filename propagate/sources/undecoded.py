"""Open a store's group with xarray, lazily and with nothing decoded."""

from __future__ import annotations

from typing import Any

import xarray as xr

_DECODERS = (
    "mask_and_scale",
    "decode_times",
    "decode_timedelta",
    "concat_characters",
    "decode_coords",
)


def open_undecoded(
    store: Any, engine: type[xr.backends.BackendEntrypoint], **options: Any
) -> xr.Dataset:
    """Given an engine's name and not its class, xarray would import every library that has one."""
    options |= dict.fromkeys(_DECODERS, False)
    return xr.open_dataset(store, engine=engine, cache=False, **options)
