"""The ops behind the layers. Most expect checked operands of one backend and dtype.

Only this file and those of the activations and losses name ops. A layer uses these functions,
`checks` and the public methods of `Tensor`, so a copy of it works outside ruda.
"""

from ..module import Param
from ..tensor import Tensor, dispatch, functions, indexing, linalg, ops, random
from ..tensor.composites import convolution, norms, reductions, softmax
from ..tensor.composites.convolution import Geometry as Geometry
from ..tensor.shapes import Shape
from . import checks


def linear(
    name: str, x: Tensor, weight: Param | Tensor, bias: Param | Tensor | None = None
) -> Tensor:
    """x @ weight + bias over the last axis, as one op. It checks its operands itself."""
    x, matrix, shift = checks.operands(name, x, weight, bias)
    if x.shape[-1:] != matrix.shape[:1]:
        error = checks.shape_error(name, x, ..., matrix.shape[0])
        raise ValueError(f"{error}; the weight has shape {matrix.shape}")
    batch = linalg.leading(len(x.shape) - 1)
    return linalg.contract(f"{batch}k,kn->{batch}n", x, matrix, shift)


def embedding(name: str, indices: Tensor, weight: Tensor) -> Tensor:
    """weight[indices], where a negative index raises too."""
    indices = indexing.as_indices(name, dispatch.expect_tensor(name, indices), weight)
    rows = indexing.checked(name, indices, weight.shape[0], wrap=False)
    return dispatch.apply(ops.TAKE, *dispatch.unify(name, (weight, rows))[1])


def dropout(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    result: Tensor = dispatch.apply_all(random.DROPOUT, x, *random.key_on(x.backend), p=p)[0]
    return result


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return dispatch.apply(convolution.CONVOLUTION, x, weight, bias, geometry=geometry)


def conv_transpose(x: Tensor, weight: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
    """The adjoint of `conv` for inputs of `shape`."""
    op = convolution.CONVOLUTION_INPUT_BACKWARD
    return dispatch.apply(op, x, weight, shape=shape, geometry=geometry)


def normalize(
    x: Tensor, axes: Shape, gamma: Tensor | None, beta: Tensor | None, epsilon: float, center: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / √(variance + epsilon) · gamma + beta, the mean, and the biased variance."""
    results: tuple[Tensor, Tensor, Tensor] = dispatch.apply_all(
        norms.NORMALIZE, x, gamma, beta, axes=axes, epsilon=epsilon, center=center
    )
    return results


def max_pool(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> Tensor:
    op = reductions.MAX_POOL
    result: Tensor = dispatch.apply_all(op, x, size=size, stride=stride, dilation=dilation)[0]
    return result


def avg_pool(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> Tensor:
    return functions.windows(x, size, stride, dilation).mean(range(-len(size), 0))


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, p: float
) -> Tensor:
    """On [batch, seq, heads, dim], the order in which projections leave them."""
    weights = linalg.contract("bqhd,bkhd->bhqk", q, k)
    if k.shape[1]:
        inputs = dispatch.unify("attention", (weights, mask))[1]
        weights = dispatch.apply(softmax.ATTENTION_WEIGHTS, *inputs, scale=scale, causal=causal)
    return linalg.contract("bhqk,bkhd->bqhd", dropout(weights, p), v)


def checked_places(name: str, places: Tensor, size: int) -> Tensor:
    """`places` for `spread`. One that is outside [0, size) raises IndexError."""
    return indexing.checked(name, places, size, wrap=False)


def spread(name: str, values: Tensor, places: Tensor, size: int) -> Tensor:
    """Zeros with `size` places on axis 1, and `values` at the checked `places` of it."""
    inputs = dispatch.unify(name, (values.swapaxes(0, 1), places))[1]
    shape = (size, values.shape[0], *values.shape[2:])
    return dispatch.apply(ops.ADD_ROWS, *inputs, shape=shape).swapaxes(0, 1)
