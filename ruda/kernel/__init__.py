"""From ops to machine code: a graph, its fusion into kernels, and emitters for the CPU and CUDA C.

Nothing here is public.
"""

__all__: list[str] = []
