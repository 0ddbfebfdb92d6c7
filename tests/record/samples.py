"""Arrays of every dtype and memory layout."""

import ml_dtypes
import numpy as np

DTYPES = [
    *(np.dtype(name) for name in ("float16", "float32", "float64", "bool")),
    *(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
    np.dtype(ml_dtypes.bfloat16),
]


def awkward_arrays():
    cube = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    return {
        "transposed": cube.transpose(2, 0, 1),
        "broadcast": np.broadcast_to(np.arange(5, dtype=np.int16), (3, 2, 5)),
        "strided": cube[::-1, 1::2, ::3],
        "strided_vector": cube.reshape(-1)[::7],
        "zero_d": np.array(2.5),
        "empty": np.zeros((3, 0, 2), np.float32),
        "big_endian": cube.astype(">f4"),
        "special": np.array([np.nan, np.inf, -np.inf, -0.0, 1e-45], np.float32),
        **{dtype.name: np.arange(6).reshape(2, 3).astype(dtype) for dtype in DTYPES},
    }
