"""Operands at the points of a table."""
