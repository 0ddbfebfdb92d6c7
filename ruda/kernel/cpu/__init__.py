"""Runs plans on the CPU: compiled kernels on one pool of threads."""
