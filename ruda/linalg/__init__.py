"""Linear algebra, with the array API standard's names. A matrix is the last two axes of a tensor,
and the others are a batch."""

from .determinants import det, slogdet
from .factorizations import cholesky, lu, qr
from .failures import LinAlgError
from .norms import cosine_similarity, matrix_norm, vector_norm, vector_normalize
from .products import (
    cross,
    diagonal,
    matmul,
    matrix_transpose,
    matvec,
    outer,
    tensordot,
    trace,
    vecdot,
)
from .pseudoinverse import matrix_rank, pinv
from .solves import cholesky_solve, inv, matrix_power, solve, solve_triangular
from .spectra import eigh, eigvalsh, svd, svdvals

__all__ = [
    "LinAlgError",
    "cholesky",
    "cholesky_solve",
    "cosine_similarity",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "lu",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "matvec",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
    "vector_normalize",
]
