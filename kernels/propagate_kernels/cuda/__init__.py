"""The CUDA back end: CuPy elementwise kernels."""
