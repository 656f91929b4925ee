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
    """`engine` is a class: given a name, xarray would import every library that has an engine."""
    options |= dict.fromkeys(_DECODERS, False)
    return xr.open_dataset(store, engine=engine, cache=False, **options)
