"""The op `scan` on a tape and under `vmap`. Its body is traced again, and it stays one loop."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ..autodiff.decorator import OWN_RULES, tracked_jointly
from ..autodiff.tape import TapeNode, backward
from ..kernel.forms import Like
from ..tensor import Backend, Op, Tensor, dispatch, dtypes, tracing
from ..tensor.composites.scan import SCAN, Body, apply_scan
from ..tensor.decorator import Decorator, users_part
from ..tensor.dtypes import DType
from ..tensor.partial import whole
from ..tensor.protocol import Array
from ..tensor.tensor import make
from . import batching
from .batching import Batch, is_batched
from .body import BodyTrace
from .host import NoDerivativeError
from .scan import traced


class _AsDevice(Backend):
    """All that is under a tape, as one device. Its tensors hold those of any backend."""

    def __init__(self, inner: Backend) -> None:
        self._home, self.float_dtype = users_part(inner), inner.float_dtype
        self._capture: tracing.Capture | None = None

    @property
    def key(self) -> Hashable:
        return id(self)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A trace around the scan sees only the ops that come through here."""
        self._capture = tracing.current.capture
        try:
            tracing.current.capture = None
            yield
        finally:
            tracing.current.capture, self._capture = self._capture, None

    def holding(self, tensor: Tensor) -> Tensor:
        return make(self, tensor, tensor.shape, tensor.dtype)

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        values = [x._value if type(x) is Tensor else x for x in inputs]
        apply = self._home.apply if op.kind == "creation" else dispatch.apply_all
        return dispatch.map_results(
            self.holding, tracing.captured_by(self._capture, apply, (op, *values), attrs)
        )

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        return self.holding(self._home.from_numpy(array, dtype))

    def to_numpy(self, tensor: Tensor) -> Array:
        values: Tensor = tensor._value
        return values.numpy()


def _on_tape(tape: Decorator, op: Op, *inputs: Any, body: Body, reverse: bool) -> Any:
    """The scan of a single `Autodiff`, whose forward and backward loops are ops again."""
    device = _AsDevice(tape.inner)
    own = device.with_autodiff()

    def on_own_tape(x: Tensor) -> Tensor:
        values = device.holding(x._value)
        return own._leaf(values) if x._node else values._move(own, x.dtype)

    given = [on_own_tape(x) if type(x) is Tensor else x for x in inputs]
    carries, sequences, constants = body.split(given)

    def step(carries: list[Tensor], xs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = body(*dispatch.unify("scan", [*carries, *xs, *constants])[1])
        return outputs[: body.carries], outputs[body.carries :]

    try:
        with device.in_use():
            last, stacked = traced(step, list(carries), list(sequences), own, reverse)
    except NoDerivativeError:  # which is an error only if a gradient gets there
        return dispatch.decomposed(tape, op, inputs, {"body": body, "reverse": reverse})
    nodes = [y._node for y in last + stacked if y._node]
    leaves = [x._node for x in given if type(x) is Tensor]

    def pullback(grads: list[Tensor | None]) -> list[Tensor | None]:
        seeds = [x if x is None else device.holding(x) for x in grads]
        root = TapeNode((), dtypes.FLOAT32, nodes, lambda _: seeds)
        with device.in_use():
            found = backward(root, next(x for x in seeds if x is not None), keep_tape=True)
        return [whole(found[leaf])._value if leaf in found else None for leaf in leaves]

    results = [tape._wrap(y._value._value) for y in last + stacked]
    tracked = [x for x, y in zip(results, last + stacked) if y._node]
    tensors = [x for x in inputs if type(x) is Tensor]
    linked = iter(tracked_jointly(tracked, tensors, pullback) if tracked else ())
    return tuple(next(linked) if y._node else x for x, y in zip(results, last + stacked))


def _batched(batch: Batch, op: Op, *inputs: Any, body: Body, reverse: bool) -> tuple[Tensor, ...]:
    carries, sequences, constants = body.split(inputs)
    while True:  # until each carry is batched that comes to be
        trace, given, outputs = tracing.untraced(_batched_step, (batch, inputs, body), {})
        grown = [is_batched(y) and not is_batched(x) for x, y in zip(carries, outputs)]
        if not any(grown):
            break
        carries = [
            batch.batched(batch.stacked(x)) if x_grows else x for x, x_grows in zip(carries, grown)
        ]
        inputs = *carries, *sequences, *constants
    values = [x._value._value for x in given[: body.carries + body.sequences]]
    new, fixed = trace.loop(
        values[: body.carries], values[body.carries :], [y._value._value for y in outputs]
    )
    steps = [x._value.swapaxes(0, 1) if is_batched(x) else x._value for x in sequences]
    results = list(apply_scan([*(x._value for x in carries), *steps, *fixed], new, reverse))
    for at, y in enumerate(outputs):
        x = results[at].swapaxes(0, 1) if at >= body.carries and is_batched(y) else results[at]
        results[at] = batch.batched(x) if is_batched(y) else batch.around(x.backend)._wrap(x)
    return tuple(results)


def _batched_step(
    batch: Batch, inputs: Sequence[Any], body: Body
) -> tuple[BodyTrace, list[Any], list[Tensor]]:
    """One step under `batch`, with its inputs and outputs. A batched carry stays so."""
    carries, sequences, constants = body.split(inputs)
    trace = BodyTrace(sequences[0].backend.inner)
    backend, trace.is_open = batch.around(trace), True

    def stand_in(inner: Tensor, x: Tensor) -> Tensor:
        return batch.batched(inner) if is_batched(x) else backend._wrap(inner)

    given: list[Any] = [stand_in(trace.input(x._value), x) for x in carries]
    for x in sequences:
        shape = (batch.size, *x.shape[1:]) if is_batched(x) else x.shape[1:]
        given.append(stand_in(trace.input(Like(shape, x.dtype)), x))
    given += [stand_in(trace.constant(x._value), x) if type(x) is Tensor else x for x in constants]
    outputs = body(*given)
    for at, x in enumerate(carries):
        outputs[at] = batch.batched(batch.stacked(outputs[at])) if is_batched(x) else outputs[at]
    return trace, given, outputs


OWN_RULES[SCAN], batching.RULES[SCAN] = _on_tape, _batched
