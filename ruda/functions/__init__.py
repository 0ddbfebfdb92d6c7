"""Functions of tensors beyond the core's, by topic.

`ruda` exports those that the array API standard lacks, and `ruda.array_api` the others.
"""

from .gamma import lgamma
from .layout import unfold
from .order import cummax, cummin, median
from .sampling import categorical, one_hot, permutation

__all__ = [
    "categorical",
    "cummax",
    "cummin",
    "lgamma",
    "median",
    "one_hot",
    "permutation",
    "unfold",
]
