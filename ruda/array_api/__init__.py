"""The Python array API standard, version 2025.12, for real dtypes.

`Tensor.__array_namespace__()` returns this module. A backend is the standard's device.
"""

# ruff: noqa: F403

from math import e, inf, nan, pi

from .. import linalg
from ..linalg import matmul, matrix_transpose, tensordot, vecdot
from . import creation, datatypes, elementwise, manipulation, reductions, searching
from .creation import *
from .datatypes import *
from .elementwise import *
from .manipulation import *
from .reductions import *
from .searching import *

__array_api_version__ = "2025.12"
newaxis = None

__all__ = ["e", "inf", "linalg", "matmul", "matrix_transpose", "nan", "newaxis", "pi", "tensordot"]
__all__ += ["__array_api_version__", "vecdot"]
__all__ += creation.__all__
__all__ += datatypes.__all__
__all__ += elementwise.__all__
__all__ += manipulation.__all__
__all__ += reductions.__all__
__all__ += searching.__all__
