"""Rasters from a lidar's point cloud.

    surface       the highest Z within the radius of a pixel's centre [m]
    height        the highest Z - ground within it [m]
    ground        a local plane through the ground returns, at the centre [m]
    gap-fraction  N(h ≤ min_height) / N, among the pixel's returns [1]
    extinction    κ = cos θ · ln(N(h ≤ top) / N(h ≤ bottom)) / Δz, for each layer [1/m]

    h   a return's height above the ground [m]
    N   how many of the pixel's returns meet the condition
    θ   the scan angle; its cosine is averaged over the pixel
    Δz  the thickness of a layer, from its bottom to its top [m]

Reference: κ is that of MacArthur and Horn (1969), "Foliage profile by vertical measurements",
Ecology 50(5), 802-804.
"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from propagate.errors import PropagateError
from propagate.ops.declaration import (
    Help,
    Options,
    Paths,
    Setting,
    Setup,
    Units,
    declares_model,
    model_of,
)
from propagate.parameters import Backend

if TYPE_CHECKING:
    from propagate.engine.stage import Stage
    from propagate.ops.opening import Opening

_ONLY_FOR = {
    "radius": ("height", "surface"),
    "layer": ("extinction",),
    "min_height": ("gap-fraction", "extinction"),
    "returns": ("height", "surface", "gap-fraction", "extinction"),
    "ground": ("height", "ground", "gap-fraction", "extinction"),
    "normalized": ("height", "surface", "gap-fraction", "extinction"),
}
"""The options that not every quantity uses, each with the quantities that do."""


def _set_up(units: Units, options: Options) -> Setup:
    defaults = {parameter.name: parameter.default for parameter in model_of(grid).parameters}
    for name, quantities in _ONLY_FOR.items():
        if str(options[name]) != str(defaults[name]) and options["quantity"] not in quantities:
            raise PropagateError(
                f"`{name}` has no part in {options['quantity']}, only in {', '.join(quantities)}."
            )
    if options["returns"] == "weighted" and options["quantity"] in _ONLY_FOR["radius"]:
        raise PropagateError("weights have no part in a highest return. Use all or first.")
    if options["normalized"] and str(options["ground"]) != defaults["ground"]:
        raise PropagateError("give `ground` or `normalized`, but not both.")
    return Setup((), read=partial(_read, options))


def _read(options: Options, opening: "Opening") -> "Stage":
    from propagate.ops.points.point_grid import gridded  # it needs NumPy

    return gridded(options, opening)


@declares_model(_set_up, "tiles/*.laz --res 1m -o height.tif")
def grid(
    clouds: Annotated[Paths, Help("LAS, LAZ or COPC files, or patterns of them.")],
    *,
    quantity: Annotated[
        Literal["height", "surface", "ground", "gap-fraction", "extinction"],
        Help("What to map. Height is above the ground, and extinction has a band for each layer."),
    ] = "height",
    res: Annotated[
        Setting, Help("The size of a pixel: by default 1m, or 20m for gap-fraction and extinction.")
    ] = None,
    like: Annotated[Setting, Help("A raster in the cloud's CRS, whose grid to use.")] = None,
    bounds: Annotated[
        Setting, Help("The extent as west, south, east and north. It is widened to whole pixels.")
    ] = None,
    bounds_crs: Annotated[Setting, Help("The CRS of the bounds, if it is not the cloud's.")] = None,
    aoi: Annotated[
        Setting, Help("An area of interest: pixels outside these polygons are nodata.")
    ] = None,
    radius: Annotated[
        Setting,
        Help(
            "For height and surface: how far from a pixel's centre to look for the highest "
            "return, such as 1m. By default one pixel."
        ),
    ] = None,
    layer: Annotated[Setting, Help("The thickness of each layer of extinction.")] = "1m",
    min_height: Annotated[
        Setting, Help("The height at which the canopy, and the first layer of extinction, begins.")
    ] = "2m",
    returns: Annotated[
        Literal["all", "first", "weighted"],
        Help("Which returns count: all, each pulse's first, or each of a pulse's n as 1/n."),
    ] = "all",
    ground: Annotated[Setting, Help("The LAS classes of the ground's points.")] = "2,9",
    normalized: Annotated[
        bool, Help("The cloud's Z is the height above the ground already.")
    ] = False,
    cloud_crs: Annotated[
        Setting, Help("The cloud's CRS, such as EPSG:32633, for files that state none.")
    ] = None,
    z_units: Annotated[Setting, Help("The unit of Z, m or ft, for files that state none.")] = None,
    backend: Backend = "auto",
) -> None:
    """Canopy height, surface, ground, gaps or extinction from lidar.

    Withheld points and noise are dropped. The ground must be classified already. Heights come
    out in metres.
    """
