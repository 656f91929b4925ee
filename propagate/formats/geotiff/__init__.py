"""GeoTIFF and COG, tile by tile."""
