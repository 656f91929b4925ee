"""The reference's own regridding, in NumPy, from the exact position of each pixel."""
