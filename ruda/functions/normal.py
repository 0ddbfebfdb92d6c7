"""The quantiles of the normal distribution, and draws from a part of it."""

import math
import sys

from ..tensor import Backend, Distribution, Tensor, dispatch, minimum, where
from ..tensor.dtypes import FLOAT64
from ..tensor.shapes import Shape
from .elementwise import fused, polynomial

# The numerators and denominators of algorithm AS 241 (Wichura, 1988), good to 16 digits.
_MIDDLE = (
    (3.3871328727963665, 133.14166789178438, 1971.5909503065513, 13731.69376550946,
     45921.95393154987, 67265.7709270087, 33430.57558358813, 2509.0809287301227),
    (1.0, 42.31333070160091, 687.1870074920579, 5394.196021424751,
     21213.794301586597, 39307.89580009271, 28729.085735721943, 5226.495278852854),
)  # fmt: skip
_TAIL = (
    (1.4234371107496835, 4.630337846156546, 5.769497221460691, 3.6478483247632045,
     1.2704582524523684, 0.2417807251774506, 0.022723844989269184, 0.0007745450142783414),
    (1.0, 2.053191626637759, 1.6763848301838038, 0.6897673349851,
     0.14810397642748008, 0.015198666563616457, 0.0005475938084995345, 1.0507500716444169e-09),
)  # fmt: skip
_FAR_TAIL = (
    (6.657904643501103, 5.463784911164114, 1.7848265399172913, 0.29656057182850487,
     0.026532189526576124, 0.0012426609473880784, 2.7115555687434876e-05, 2.0103343992922881e-07),
    (1.0, 0.599832206555888, 0.1369298809227358, 0.014875361290850615,
     0.0007868691311456133, 1.8463183175100548e-05, 1.421511758316446e-07, 2.0442631033899397e-15),
)  # fmt: skip


def _ratio(x: Tensor, terms: tuple[tuple[float, ...], ...]) -> Tensor:
    return polynomial(x, terms[0]) / polynomial(x, terms[1])


def _normal_quantile(p: Tensor) -> Tensor:
    """For 0 < p < 1."""
    offset, depth = p - 0.5, (-minimum(p, 1.0 - p).log()).sqrt()
    middle = offset * _ratio(0.180625 - offset * offset, _MIDDLE)
    tail = where(depth <= 5.0, _ratio(depth - 1.6, _TAIL), _ratio(depth - 5.0, _FAR_TAIL))
    return where(offset.abs() <= 0.425, middle, tail * offset.sign())


NORMAL_QUANTILE = fused(_normal_quantile, lambda y, p: (y * y * 0.5).exp() * math.sqrt(math.tau))


def truncated_normal(shape: Shape, distribution: Distribution, backend: Backend) -> Tensor:
    """The quantiles of uniform draws, in float64."""
    (lower, upper), std = distribution.bounds, distribution.second
    if lower + upper > 0:  # probabilities near 0 have more digits than those near 1
        lower, upper, std = -upper, -lower, -std
    low, high = (math.erfc(-bound / math.sqrt(2)) / 2 for bound in (lower, upper))
    p = Tensor.random(shape, Distribution.uniform(low, high), backend, FLOAT64)
    quantiles = dispatch.apply(NORMAL_QUANTILE, p.clip(sys.float_info.min, 1 - 2**-53))
    return quantiles.clip(lower, upper) * std + distribution.first
