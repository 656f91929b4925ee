"""A point cloud as a raster."""
