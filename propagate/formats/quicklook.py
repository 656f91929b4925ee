"""A picture of a finished output."""

from __future__ import annotations

import io
import math
import os
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import rasterio
from rasterio.crs import CRS

from propagate.conventions.spec import FileSpec
from propagate.errors import PropagateError, optional_module
from propagate.formats.charts import draw_chart, plain_text, with_units
from propagate.formats.field import Field
from propagate.formats.file_set import open_file
from propagate.formats.handles import small_cache
from propagate.formats.signatures import is_store
from propagate.formats.variable import Contents
from propagate.numerics.arrays import Array
from propagate.numerics.encoding import Block, decode
from propagate.parameters import table_format
from propagate.raster.indexing import ceil_div
from propagate.raster.pairing import map_dims
from propagate.storage import lookup

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LONGEST_SIDE = 1000
_MOST_CHARTED = 2**25
_SOFTWARE = "propagate quicklook"
_NODATA_COLOUR = "0.85"


def require_drawable(path: str) -> None:
    if not path.lower().endswith(".png"):
        raise PropagateError(
            f"`quicklook` writes a PNG, so its name must end in .png, not {path!r}."
        )
    optional_module("matplotlib.figure", "plot", "`quicklook`")


def draw(output: str, contents: Contents, count: int = 1) -> bytes:
    """The first so many results in a local file, or the first bands of its only one, as a PNG."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4 * count), dpi=100, layout="constrained")
    panels: Any = figure.subfigures(count) if count > 1 else [figure]
    for number, panel in enumerate(panels):
        _draw_result(panel, output, contents, number)
    return _as_png(figure)


def _draw_result(figure: Figure, output: str, contents: Contents, number: int) -> None:
    has_bands = contents.companions is None
    variable, file_format = contents.variables[0 if has_bands else number], table_format(output)
    frame, name = variable.frame, os.path.basename(output)
    if file_format:
        from propagate.formats.table.reader import read_metadata, read_result

        heading = list(read_metadata(output, file_format))[number]
        draw_chart(figure, variable, read_result(output, file_format, heading, frame), name)
        return
    field = open_file(FileSpec(output, var=None if has_bands else variable.name))
    if is_store(output) and not map_dims(frame) and math.prod(frame.shape) <= _MOST_CHARTED:
        draw_chart(figure, variable, decode(field.block((slice(None),) * len(frame.dims))), name)
    else:
        _draw_map(figure, field, output, number if has_bands else 0)


def draw_agreement(observed: Array, modelled: Array, units: str | None, title: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 6), dpi=100, layout="constrained")
    axes = figure.subplots()
    unit = plain_text(with_units("", units))
    axes.plot(modelled, observed, ".", markersize=4, alpha=0.5)
    low, high = min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim())
    axes.plot((low, high), (low, high), color="0.3", linewidth=1)
    axes.set(xlabel=f"modelled{unit}", ylabel=f"observed{unit}", xlim=(low, high), ylim=(low, high))
    figure.suptitle(textwrap.fill(title, 60))
    return _as_png(figure)


def _as_png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", metadata={"Software": _SOFTWARE})
    return png.getvalue()


def _draw_map(figure: Figure, field: Field, output: str, band: int) -> None:
    """With a colour bar and a histogram."""
    values = _thumbnail(field, output, band)
    finite = values[np.isfinite(values)]
    label = plain_text(with_units(textwrap.shorten(field.long_name or "value", 60), field.units))
    low, high = np.percentile(finite, [0.5, 99.5]) if finite.size else (0.0, 1.0)

    picture, histogram = figure.subplots(1, 2, width_ratios=(3, 2))
    picture.set_facecolor(_NODATA_COLOUR)
    image = picture.imshow(
        values, vmin=low, vmax=high, interpolation="nearest", **_placement(field, picture)
    )
    figure.colorbar(image, label=label, extend="both")
    _, edges, bars = histogram.hist(finite, bins=60)
    for bar, centre in zip(bars, (edges[:-1] + edges[1:]) / 2, strict=True):
        bar.set_facecolor(image.cmap(image.norm(centre)))
    histogram.set(xlabel=label, ylabel="pixels in the picture")
    histogram.spines[["top", "right"]].set_visible(False)
    title = os.path.basename(field.name)
    if field.frame.bands > 1:
        title += f", band {band + 1} of {field.frame.bands}"
        if description := field.frame.band_descriptions()[band]:
            title += f" ({textwrap.shorten(description, 50)})"
    if finite.size < values.size:
        title += ", grey is nodata"
    figure.suptitle(plain_text(title))


def is_quicklook(path: str) -> bool:
    """Whether `draw` made this file. The mark comes before the pixels."""
    return _SOFTWARE.encode() in lookup.first_bytes(path, 1024)


def _height_and_width(field: Field) -> tuple[int, ...]:
    """A series is drawn as one row, and a single number as one pixel."""
    return (1, 1, *field.frame.shape)[-2:]


def _thumbnail(field: Field, path: str, band: int) -> Array:
    """A band's values, which of a store is the first, thinned out to the size of the picture."""
    height, width = _height_and_width(field)
    step = ceil_div(max(height, width), _LONGEST_SIDE)
    if is_store(path):
        window = tuple(
            slice(0, 1) if k < -2 else slice(None, None, step)
            for k in range(-len(field.frame.dims), 0)
        )
        return decode(field.block(window)).reshape(ceil_div(height, step), -1)
    with small_cache, rasterio.open(path) as dataset:
        codes = dataset.read(band + 1, out_shape=(ceil_div(height, step), ceil_div(width, step)))
    return decode(Block(codes, None, field.encodings[0]))


def _placement(field: Field, axes: Axes) -> dict[str, Any]:
    """Map coordinates with north up where the grid allows, and else rows and columns."""
    grid = field.frame.grid
    height, width = _height_and_width(field)
    if grid is None or grid.transform is None or not grid.is_rectilinear:
        axes.set(xlabel="column", ylabel="row")
        return {"extent": (0, width, height, 0)}
    x_step, _, x_origin, _, y_step, y_origin = grid.transform
    names = "x", "y"
    if crs := grid.crs and CRS.from_wkt(grid.crs):
        unit = crs.units_factor[0]
        names = ("longitude", "latitude") if crs.is_geographic else (f"x [{unit}]", f"y [{unit}]")
    xs = x_origin, x_origin + x_step * width
    ys = y_origin + y_step * height, y_origin
    axes.set(xlabel=names[0], ylabel=names[1], xlim=sorted(xs), ylim=sorted(ys))
    axes.ticklabel_format(useOffset=False, style="plain")
    axes.locator_params(nbins=4)
    return {"extent": (*xs, *ys)}
