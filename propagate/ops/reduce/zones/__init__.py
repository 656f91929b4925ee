"""Statistics within polygons."""
