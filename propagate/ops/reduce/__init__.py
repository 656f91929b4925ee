"""A statistic along a dimension, by group."""
