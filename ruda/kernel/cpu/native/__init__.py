"""Kernels and their compilers. This is imported only when a kernel is not in the cache."""
