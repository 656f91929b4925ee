"""How much is held, read or waited for at a time. None of it changes a pixel.

Tests pass small limits, so that small inputs take the paths of large ones.
"""

from contextvars import ContextVar
from typing import NamedTuple


class Limits(NamedTuple):
    chunk: int = 2**21
    """Pixels over all bands. Smaller chunks spend more time in Python, larger ones more memory."""
    unrolled: int = 2**24
    """Pixels of a result from which a faster kernel saves more than it takes to compile."""
    own_deflate: int = 2**26
    """Values of an output from which its own encoder saves more than it takes to compile."""
    tuned_raster: tuple[int, int] = (1024, 1024)
    """For the built-in sweep. It is about a real launch, so that it fits the caches no better."""
    rated_pixels: int = 2**26
    """On which a GPU is timed against the CPU: chunks enough for all cores."""
    longest_run: int = 2048
    """Rows or columns that are read in one window, where only some of them are wanted."""
    widest_gap: int = 512
    """Unwanted rows or columns that are read too. They mostly lie in tiles that are read anyway."""
    scattered_block: int = 2**22
    """Scattered pixels are read as one block if that has no more values than this."""
    scattered_side: int = 1024
    """The rows and columns to read at a time otherwise."""
    reduced_block: int = 2**20
    """Values that a reduction computes at a time, unless one of its source's tiles has more."""
    reduced_block_on_gpu: int = 2**23
    """The same on a GPU, for which Python would take longer than the bus at that size."""
    reused_bytes: int = 2**26
    """Of the parts of operands that a chunk keeps, because it needs them more than once."""
    fit_values: int = 2**23
    """Decoded values that a fit keeps from one pass to the next. With more, it reads again."""
    series_bytes: int = 2**25
    """Of a percentile's series, in each task. Any more goes to a temporary file."""
    resampled_source: int = 5 * 2**22
    """Values that a resampling reads at once."""
    resampled_piece: int = 2**22
    """Those that it reads at a time, where all would be more. The reference takes an eighth."""
    cloud_block: int = 200_000
    """Points: four of LAZ's usual chunks, which lazrs decompresses side by side."""
    ground_patch: int = 750
    """The side, in cells, of a patch whose ground is held at once."""
    cloud_span: int = 2**22
    """Up to this many values, all that a selection of a cloud's raster spans is computed."""
    checksum_bytes: int = 2**30
    """Beyond these, an input's modification times stand in for its content."""
    remote_blocks: int = 512
    """Blocks of remote files that are kept."""
    remote_chunks: int = 1_000
    """A remote array's chunks whose versions are asked for one by one, where it has no listing."""
    scheduler_round: int = 32
    """Chunks that a scheduler of the user's choice is given at a time."""
    long_run_seconds: float = 15.0
    """A run that is over sooner could gain nothing from a cluster that is scaled from elsewhere."""
    quiet_wait_seconds: float = 2.0
    """A longer wait for a cluster's first worker is announced."""
    redraw_seconds: float = 0.1
    """Between two drawings of a progress bar."""
    least_silence_seconds: float = 3.0
    """However short the timeout, a worker may be silent for this long."""
    overdue: int = 10
    """A task that takes this many times as long as the slowest so far is run elsewhere too."""


LIMITS = ContextVar("limits", default=Limits())  # noqa: B039
