"""What NetCDF, Zarr and DataArrays share: the conventions of CF."""
