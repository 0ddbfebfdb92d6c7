"""The CUDA target: an emitter of CUDA C, and a runner that launches it through CuPy."""
