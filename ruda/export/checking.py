"""Runs the graph at sizes where the module took another path, and compares it with the module."""

import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np
from onnx.reference import ReferenceEvaluator

from ..tensor import Tensor, dtypes
from ..tensor.protocol import Array
from ..tensor.shapes import Shape
from .errors import ExportError, refusal
from .model import Model
from .probes import LARGE
from .program import Form, Program
from .subject import Sizes, Subject

MOST_ELEMENTS, LONGEST_AXIS = 2**24, 4100  # of a run that is still quick in NumPy
TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-2  # of the largest value


def check_other_paths(
    subject: Subject, model: Model, general: Program, others: Sequence[Sequence[Sizes]]
) -> None:
    """Such a path is mostly a shortcut with the same result, as for a sequence of length 1."""
    if not others:
        return
    evaluator = ReferenceEvaluator(model.without_weights())
    is_half = any(dtypes.is_half(form.dtype) for form in _forms(general))
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    weights = {name: np.asarray(weight) for name, weight in model.weights.items()}
    for found in others:
        ordered = sorted(found, key=math.prod)
        if not _is_affordable(subject, ordered[0]):
            raise _error(subject, ordered[0], general, "that is too large to check")
        for sizes in dict.fromkeys(_chosen(subject, ordered)):
            for arrays in _inputs_at(subject, sizes):
                if problem := _problem(subject, evaluator, weights, arrays, tolerance):
                    raise _error(subject, sizes, general, problem)


def _chosen(subject: Subject, ordered: Sequence[Sizes]) -> Iterator[Sizes]:
    """The smallest sizes, some that cost little more, and those where the path ends, as it does at
    a threshold."""
    cheap = [sizes for sizes in ordered if math.prod(sizes) <= 2 * math.prod(ordered[0]) + 64]
    yield from (cheap[0], cheap[len(cheap) // 2], cheap[-1])
    for axis in range(len(subject.axes)):
        longest = sorted(ordered, key=operator.itemgetter(axis), reverse=True)
        if longest[0][axis] < LARGE[-1]:
            yield next(sizes for sizes in longest if _is_affordable(subject, sizes))


def _is_affordable(subject: Subject, sizes: Sizes) -> bool:
    if max(sizes) > LONGEST_AXIS:
        return False
    return all(math.prod(x.shape) <= MOST_ELEMENTS for x in _forms(subject.trace(sizes).program))


def _forms(program: Program) -> list[Form]:
    return [*program.inputs, *(form for step in program.steps for form in step.results)]


def _inputs_at(subject: Subject, sizes: Sizes) -> Iterator[list[Array]]:
    """The examples cut or repeated to these sizes, and then random values, since zeros or a mask
    that hides nothing would make many paths agree. The last has indices that fit any size."""
    examples = [x.example.numpy() for x in subject.inputs]
    pairs = list(zip(examples, subject.shapes_at(sizes)))
    yield [_resized(example, shape) for example, shape in pairs]
    draws = np.random.default_rng(0)
    drawn = [_drawn(example, shape, draws) for example, shape in pairs]
    yield drawn
    if any(dtypes.is_integer(x.dtype) for x in drawn):
        yield [np.zeros_like(x) if dtypes.is_integer(x.dtype) else x for x in drawn]


def _resized(example: Array, shape: Shape) -> Array:
    for axis, size in enumerate(shape):
        example = example.take(np.arange(size), axis, mode="wrap")
    return example


def _drawn(example: Array, shape: Shape, draws: np.random.Generator) -> Array:
    values: Array
    if dtypes.is_float(example.dtype):
        values = draws.standard_normal(shape)
    elif example.dtype == bool:
        values = np.asarray(draws.random(shape) < 0.7)
    elif example.size > 1:  # perhaps indices, so they stay in the example's range
        values = draws.integers(min(example.min(), 0), max(example.max(), 1), shape, endpoint=True)
    else:
        values = _resized(example, shape)
    return np.asarray(values).astype(example.dtype)


def _problem(
    subject: Subject,
    evaluator: ReferenceEvaluator,
    weights: dict[str, Array],
    arrays: list[Array],
    tolerance: float,
) -> str | None:
    pairs = list(zip(subject.inputs, arrays))
    tensors = [Tensor(array, x.example.backend, array.dtype) for x, array in pairs]
    try:
        outputs = subject.call(subject.module, tensors)
    except IndexError:  # these values are no input of the module's
        return None
    try:
        with np.errstate(all="ignore"):
            feeds = weights | {x.name: array for x, array in pairs}
            results = [np.asarray(x) for x in evaluator.run(None, feeds)]
    except Exception as error:
        return f"the graph fails there ({error})"
    if list(outputs) != evaluator.output_names:
        return f"it returns {', '.join(outputs)} there"
    for (name, tensor), actual in zip(outputs.items(), results):
        if actual.shape != tensor.shape:
            return f"{name} has shape {tensor.shape} there, but {actual.shape} in the graph"
        if not _agree(actual, tensor.numpy(), tolerance):
            return f"the graph gives other values for {name} there"
    return None


def _agree(actual: Array, expected: Array, tolerance: float) -> bool:
    if actual.dtype != expected.dtype or not dtypes.is_float(expected.dtype):
        return actual.dtype == expected.dtype and np.array_equal(actual, expected)
    is_finite = np.isfinite(expected)
    ours, theirs = (x[is_finite].astype(np.float64) for x in (expected, actual))
    return bool(np.all(np.abs(ours - theirs) <= tolerance * np.abs(ours).max(initial=1e-3)))


def _error(subject: Subject, sizes: Sizes, general: Program, problem: str) -> ExportError:
    pairs = zip(subject.trace(sizes).program.steps, general.steps)
    line = next((a.line for a, b in pairs if (a.op, a.line) != (b.op, b.line)), "")
    return refusal(
        f"with {subject.describe(sizes)} the module applies other ops than at larger sizes, and "
        f"{problem}",
        "apply the same ops at every size, raise an error at sizes that you do not need, or leave "
        "the axis out of dynamic_axes",
        line,
    )
