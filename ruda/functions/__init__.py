"""Functions of tensors beyond the core's, by topic.

`ruda` exports those that the array API standard lacks, and `ruda.array_api` the others.
"""

from .sampling import categorical, one_hot, permutation

__all__ = ["categorical", "one_hot", "permutation"]
