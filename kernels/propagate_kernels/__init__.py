"""Fused elementwise kernels: arrays in, arrays out, with the same bits on CPU and CUDA.

This package is private to `propagate`.
"""
