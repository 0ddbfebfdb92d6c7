"""The op table: every primitive, declared once with its shape and dtype rule.

`Tensor` checks arguments and promotes dtypes, so a backend sees only valid inputs of one dtype.
An input of an element-wise op may be a Python number.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from . import shapes
from .dtypes import BOOL, INT64, DType
from .shapes import Shape

Rule: TypeAlias = Callable[..., tuple[Shape, DType]]


class Op:
    """An operation that a backend can apply.

    A primitive has `infer(*inputs, **attrs) -> (shape, dtype)`. A composite has `decompose`,
    which computes it from other ops.
    """

    def __init__(
        self,
        name: str,
        kind: str,
        infer: Rule | None = None,
        decompose: Callable[..., Any] | None = None,
    ) -> None:
        self.name, self.kind, self.infer, self.decompose = name, kind, infer, decompose
        self.widens = kind not in ("view", "movement")  # half precision, for its arithmetic
        self.shares_work = True  # whether a plan may reuse the values inside it for other ops
        self.is_elementwise = kind == "elementwise"

    def __repr__(self) -> str:
        return self.name


PRIMITIVES: dict[str, Op] = {}
COMPOSITES: dict[str, Op] = {}


def composite(decompose: Callable[..., Any], is_elementwise: bool = False) -> Op:
    """An element-wise one has one result, and inputs that broadcast. Transforms keep it whole."""
    op = Op(decompose.__name__.lstrip("_"), "composite", decompose=decompose)
    op.is_elementwise = is_elementwise
    return COMPOSITES.setdefault(op.name, op)


def _primitive(name: str, kind: str, infer: Rule) -> Op:
    return PRIMITIVES.setdefault(name, Op(name, kind, infer))


def _elementwise(name: str, result: DType | None = None) -> Op:
    def infer(*inputs: Any) -> tuple[Shape, DType]:
        tensors = [value for value in inputs if hasattr(value, "shape")]
        shape = shapes.broadcast(name, *(tensor.shape for tensor in tensors))
        return shape, tensors[-1].dtype if result is None else result

    return _primitive(name, "elementwise", infer)


def _reduction(name: str) -> Op:
    return _primitive(name, "reduction", lambda x, axes: (shapes.reduced(x.shape, axes), x.dtype))


def _given_shape(first: Any, *_: Any, shape: Shape, **__: Any) -> tuple[Shape, DType]:
    return shape, first.dtype


def contracted(a: Any, b: Any, bias: Any, labels: tuple[str, str, str]) -> tuple[Shape, DType]:
    sizes = dict(zip(labels[0] + labels[1], a.shape + b.shape))
    return tuple(sizes[label] for label in labels[2]), a.dtype


# Element-wise ops carry the names of their NumPy functions.
NEGATIVE, ABS, SIGN, INVERT = map(_elementwise, ["negative", "abs", "sign", "invert"])
FLOOR, CEIL, RINT, SQRT = map(_elementwise, ["floor", "ceil", "rint", "sqrt"])
EXP, EXPM1, LOG, LOG1P = map(_elementwise, ["exp", "expm1", "log", "log1p"])
SIN, COS, TANH, ERF = map(_elementwise, ["sin", "cos", "tanh", "erf"])
ADD, SUBTRACT, MULTIPLY, DIVIDE = map(_elementwise, ["add", "subtract", "multiply", "divide"])
POWER, FLOOR_DIVIDE, REMAINDER = map(_elementwise, ["power", "floor_divide", "remainder"])
MAXIMUM, MINIMUM = map(_elementwise, ["maximum", "minimum"])
AND, OR, XOR = map(_elementwise, ["bitwise_and", "bitwise_or", "bitwise_xor"])
LEFT_SHIFT, RIGHT_SHIFT = map(_elementwise, ["left_shift", "right_shift"])
EQUAL, NOT_EQUAL = _elementwise("equal", BOOL), _elementwise("not_equal", BOOL)
LESS, LESS_EQUAL = _elementwise("less", BOOL), _elementwise("less_equal", BOOL)
WHERE = _elementwise("where")  # at least one of the two branches is a tensor
CAST = _primitive("cast", "elementwise", lambda x, dtype: (x.shape, dtype))
CAST.widens = False

# Reductions keep their axes, with size 1.
SUM, MAX, MIN = map(_reduction, ["sum", "max", "min"])
ARGMAX = _primitive("argmax", "other", lambda x, axis: (shapes.reduced(x.shape, (axis,)), INT64))
ARGSORT = _primitive("argsort", "other", lambda x, axis: (x.shape, INT64))  # stable
CUMSUM = _primitive("cumsum", "other", lambda x, axis: (x.shape, x.dtype))

# A two-operand einsum, in which each label stands in two or three of the terms, plus a bias
# that broadcasts to the result, or None.
CONTRACT = _primitive("contract", "other", contracted)

FULL = _primitive("full", "creation", lambda value, shape, dtype: (shape, dtype))
ARANGE = _primitive("arange", "creation", lambda size: ((size,), INT64))

RESHAPE = _primitive("reshape", "view", _given_shape)
BROADCAST = _primitive("broadcast", "view", _given_shape)
TRANSPOSE = _primitive(
    "transpose", "view", lambda x, axes: (tuple(x.shape[axis] for axis in axes), x.dtype)
)
SLICE = _primitive("slice", "view", lambda x, region: (shapes.lengths(region), x.dtype))
WINDOWS = _primitive(
    "windows", "view", lambda x, **window: (shapes.windowed(x.shape, **window), x.dtype)
)

# Zeros with each input written to its own region: concat, pad and the adjoint of `slice`.
ASSEMBLE = _primitive("assemble", "movement", _given_shape)
# The adjoint of `windows`: overlapping elements add up.
FOLD = _primitive("fold", "other", _given_shape)
# Rows of the first axis, and the adjoint. Their indices have passed `check_index`.
TAKE = _primitive("take", "movement", lambda x, rows: (rows.shape + x.shape[1:], x.dtype))
ADD_ROWS = _primitive("add_rows", "other", _given_shape)
# Raises IndexError outside [lowest, size), and counts negative indices from the end.
CHECK_INDEX = _primitive("check_index", "other", lambda index, **limits: (index.shape, INT64))


def index_error(index: int, name: str, lowest: int, size: int) -> IndexError:
    """A `name` with "{index}" in it is the whole message. It may also have "{last}"."""
    if "{index}" in name:
        return IndexError(name.format(index=index, last=size - 1))
    return IndexError(f"{name}: index {index} is out of range for size {size}")
