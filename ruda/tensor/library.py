"""Ops that a library computes whole, such as a factorization by LAPACK or an FFT."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import dispatch
from .decorator import Decorator
from .dtypes import DType
from .ops import Op
from .protocol import Array
from .shapes import Shape
from .tensor import Tensor
from .tracing import Pullback

Form = tuple[Shape, DType]
LIBRARY: dict[str, "LibraryOp"] = {}


class LibraryOp(Op):
    """To a backend it is a composite, whose decomposition goes through the host.

    All its inputs are tensors, and none is in half precision. They and the results share any
    number of leading batch axes, to which no attribute refers. So `vmap` only adds one more.

    Args:
        compute: `compute(xp, *arrays, **attrs)` is a list of arrays, where `xp` is NumPy or CuPy.
            It writes to no input, and may raise.
        forms: `forms(*inputs, **attrs)` is a list with the shape and dtype of each result.
        pullback: `pullback(grads, results, *inputs, **attrs)` is a list with a gradient or None for
            each input. `grads` has None for a result that was not used. It is linear in `grads`,
            and made of ops that have gradients, so it also gives `jvp` and higher derivatives.
        runs_on_gpu: whether `compute` works with CuPy. If not, the arrays visit the host.
    """

    def __init__(
        self,
        name: str,
        compute: Callable[..., Sequence[Any]],
        forms: Callable[..., Sequence[Form]],
        pullback: Callable[..., Sequence[Tensor | None]],
        runs_on_gpu: bool = False,
    ) -> None:
        super().__init__(name, "library", decompose=self._through_host)
        self.compute, self.forms, self.pullback = compute, forms, pullback
        self.runs_on_gpu, self.widens = runs_on_gpu, False
        LIBRARY[name] = self

    @np.errstate(all="ignore")  # inf and NaN are values, as on a GPU
    def in_numpy(self, *arrays: Array, **attrs: Any) -> Sequence[Array]:
        # In C order, so that a result never depends on how its inputs lie in memory.
        return self.compute(np, *(np.asarray(x, order="C") for x in arrays), **attrs)

    def differentiated(
        self,
        backend: Decorator,
        attach: Callable[[list[Tensor], Sequence[Tensor], Pullback], Sequence[Tensor]],
        inputs: Sequence[Tensor],
        attrs: dict[str, Any],
    ) -> Tensor | tuple[Tensor, ...]:
        """The op on a decorator that differentiates. Unlike a composite's, each result has a
        derivative, which `attach` gives it from the inputs and the pullback."""
        values = [x._value for x in inputs]
        outputs = dispatch.all_results(backend.inner.apply(self, *values, **attrs))
        results = attach(
            list(map(backend._wrap, outputs)),
            inputs,
            lambda grads: self.pullback(grads, outputs, *values, **attrs),
        )
        return tuple(results) if len(results) > 1 else results[0]

    def _through_host(self, *inputs: Tensor, **attrs: Any) -> Tensor | tuple[Tensor, ...]:
        backend, forms = inputs[0].backend, self.forms(*inputs, **attrs)
        arrays = self.in_numpy(*(x.numpy() for x in inputs), **attrs)
        results = [backend.from_numpy(np.asarray(x), form[1]) for x, form in zip(arrays, forms)]
        return tuple(results) if len(results) > 1 else results[0]
