"""The public functions, and the lazy DataArrays that they return."""
