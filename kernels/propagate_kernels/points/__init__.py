"""Kernels on points: the radius max-pool, and a cloud's way onto a grid."""
