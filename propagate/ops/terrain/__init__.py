"""The slopes of a DEM."""
