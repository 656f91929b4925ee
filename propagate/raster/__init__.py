"""Plain values that describe a raster: its grid, frame, encoding and blocks. No I/O."""
