"""Cut to bounds or polygons."""
