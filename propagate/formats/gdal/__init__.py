"""Whatever GDAL reads and writes."""
