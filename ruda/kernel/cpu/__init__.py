"""Runs plans on the CPU: numba kernels on one pool of threads."""
