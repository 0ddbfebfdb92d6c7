"""Matrix products, all expressed as the one primitive `contract`."""

from __future__ import annotations

import functools
import string
from typing import Any

from . import dispatch, ops, shapes
from .dtypes import BOOL, working
from .shapes import Shape
from .tensor import Tensor


def contract(equation: str, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """A two-operand einsum whose operands are known to fit."""
    return dispatch.apply(ops.CONTRACT, a, b, bias, labels=_terms(equation))


@functools.cache
def _terms(equation: str) -> tuple[str, ...]:
    return tuple(equation.replace("->", ",").split(","))


def leading(count: int) -> str:
    """Labels for `count` batch axes."""
    return string.ascii_uppercase[:count]


def matmul(left: Any, right: Any) -> Tensor:
    a, b = dispatch.promoted("matmul", (left, right), op=ops.CONTRACT)
    if type(a) is not Tensor or type(b) is not Tensor:
        raise TypeError("matmul: both operands must be tensors; to scale by a number use *")
    if a.dtype == BOOL:
        raise TypeError("matmul: not defined for bool; convert with astype")
    equation, a_shape, b_shape = _plan_matmul(a.shape, b.shape)
    return contract(equation, a._reshape(a_shape), b._reshape(b_shape))


@functools.lru_cache(maxsize=1024)
def _plan_matmul(a: Shape, b: Shape) -> tuple[str, Shape, Shape]:
    """The equation, and the shapes without the batch axes that broadcast."""
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"matmul: the inner sizes of shapes {a} and {b} do not match")
    try:
        batch = shapes.broadcast("matmul", a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"matmul: the batch axes of shapes {a} and {b} do not broadcast") from None
    rows, columns = "m" * (len(a) > 1), "n" * (len(b) > 1)
    terms, kept = [], []
    for shape, matrix in ((a, rows + "k"), (b, "k" + columns)):
        axes = enumerate(shape[:-2], len(batch) - len(shape[:-2]))
        full = [axis for axis, size in axes if size == batch[axis]]
        terms.append("".join(string.ascii_uppercase[axis] for axis in full) + matrix)
        kept.append((*(batch[axis] for axis in full), *shape[-2:]))
    return f"{terms[0]},{terms[1]}->{leading(len(batch))}{rows}{columns}", kept[0], kept[1]


def _fits(term: str, x: Tensor) -> bool:
    return len(term) - len("...") <= x.ndim if "..." in term else len(term) == x.ndim


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """A sum of products in Einstein's notation, such as `einsum("bij,bjk->bik", a, b)`.

    The output term is required. Operands are contracted from left to right. `...` stands for any
    number of axes, which broadcast. A label that repeats in an operand takes its diagonal.
    """
    *terms, output = _terms(equation.replace(" ", ""))
    tensors = [dispatch.expect_tensor("einsum", x) for x in operands]
    is_sum = len(terms) == 1 and not set(terms[0]) <= set(output)
    op = ops.CONTRACT if len(terms) > 1 else ops.SUM if is_sum else None
    tensors = dispatch.promoted("einsum", tensors, op=op)
    problem = f"einsum: {equation!r} does not fit shapes {[x.shape for x in tensors]}"
    if "->" not in equation or len(terms) != len(tensors) or not all(map(_fits, terms, tensors)):
        raise ValueError(f"{problem}; give one label an axis, and '->' with the output")
    if "..." in equation or any(len(set(term)) < len(term) for term in terms):
        from ..functions.subscripts import simplified  # which builds on this package

        terms, output, tensors = simplified(problem, terms, output, tensors)
    for term in (*terms, output):
        if len(set(term)) < len(term) or not set(term) <= set("".join(terms)) - {"."}:
            raise ValueError(f"{problem}; {term!r} repeats a label or has an unknown one")
    sizes: dict[str, int] = {}
    for label, size in zip("".join(terms), (size for x in tensors for size in x.shape)):
        if sizes.setdefault(label, size) != size:
            raise ValueError(f"{problem}; {label!r} is both {sizes[label]} and {size}")

    def keep(x: Tensor, term: str, needed: str) -> tuple[Tensor, str]:
        lone = [axis for axis, label in enumerate(term) if label not in needed]
        summed = x.sum(lone).astype(x.dtype) if lone else x
        return summed, "".join(label for label in term if label in needed)

    dtype = tensors[0].dtype
    is_one_step = len(terms) == 1 or (
        len(terms) == 2 and set(terms[0]) ^ set(terms[1]) <= set(output)
    )
    if not is_one_step:  # so that half precision is rounded once
        tensors = [x.astype(working(dtype)) for x in tensors]
    result, held = keep(tensors[0], terms[0], "".join(terms[1:]) + output)
    for position in range(1, len(terms)):
        later = "".join(terms[position + 1 :]) + output
        x, term = keep(tensors[position], terms[position], held + later)
        joined = "".join(label for label in dict.fromkeys(held + term) if label in later)
        result, held = contract(f"{held},{term}->{joined}", result, x), joined
    return result.transpose([held.index(label) for label in output]).astype(dtype)
