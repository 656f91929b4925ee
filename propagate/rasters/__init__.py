"""Rasters as they are stored: their codes, what the codes mean, and where the pixels lie."""
