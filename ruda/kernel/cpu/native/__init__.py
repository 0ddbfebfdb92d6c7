"""Code that numba compiles. It is imported only when a kernel is not in the cache."""
