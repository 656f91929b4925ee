"""Grids, frames, dates and windows: values, with no I/O."""
