"""GDAL's errors, in words that name the file and the cause."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from propagate.errors import PropagateError
from propagate.formats.gdal.remote import with_real_names
from propagate.formats.signatures import advice_on_format
from propagate.storage.libgdal import gdal_errors, gdal_reason
from propagate.storage.protocols import why_left_to_gdal
from propagate.storage.snapshot import Snapshot


@contextmanager
def reading(path: str, name: str) -> Iterator[None]:
    """Report GDAL's errors as ours, and without the address's query, which they may quote."""
    try:
        yield
    except gdal_errors() as error:
        reason = with_real_names(gdal_reason(error))
        if query := path.partition("?")[2]:
            reason = reason.replace(f"?{query}", "")
        if "is a grib file" in reason:
            from propagate.formats.gdal import grib

            grib.definitions_in(Snapshot().file(path), name)  # raises for a grid with no rows
        if "not recognized as" in reason and (advice := advice_on_format(path)):
            raise PropagateError(f"cannot read {name}: {advice}") from None
        hint = " The file may be truncated or damaged."
        if why_left_to_gdal(path) or "not recognized as" in reason:
            hint = ""
        raise PropagateError(f"cannot read {name}: {reason}.{hint}") from None
