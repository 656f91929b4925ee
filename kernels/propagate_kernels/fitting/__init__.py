"""Levenberg-Marquardt for many small problems at once, with one in each lane or thread."""
