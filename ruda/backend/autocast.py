"""`Autocast`: the backend decorator for mixed precision."""

from collections.abc import Hashable
from typing import Any

from ..tensor import Backend, Op, Tensor, dtypes, ops
from ..tensor.composites import attention, convolution, norms, reductions, softmax
from ..tensor.decorator import Decorator
from ..tensor.dtypes import FLOAT32, DType, DTypeLike

# The ops that run narrow, with the positions of the inputs that are cast. A mask is not among them.
_NARROW = {
    ops.CONTRACT: range(3),
    convolution.CONVOLUTION: range(3),
    convolution.CONVOLUTION_INPUT_BACKWARD: range(2),
    convolution.CONVOLUTION_WEIGHT_BACKWARD: range(2),
    attention.ATTENTION: range(3),
    attention.ATTENTION_BACKWARD: range(4, 7),
}
_IN_FLOAT32 = {ops.SUM, ops.CUMSUM, reductions.CUMPROD, norms.NORMALIZE}
_IN_FLOAT32 |= {softmax.SOFTMAX, softmax.LOG_SOFTMAX, softmax.CROSS_ENTROPY}
_CAST = _NARROW | dict.fromkeys(_IN_FLOAT32, range(3))


class Autocast(Decorator):
    """Mixed precision: `Autodiff(Autocast(device, "bfloat16"))`, or "float16" with a `LossScaler`.

    Products, convolutions and attention take and give `dtype`. Norms, softmax, losses and sums give
    float32. Any other op keeps the dtype of its inputs, and float64 is left alone. Parameters, and
    so their gradients and records, stay float32.
    """

    def __init__(self, inner: Backend, dtype: DTypeLike = "bfloat16") -> None:
        super().__init__(inner)
        self.dtype = dtypes.resolve(dtype)
        if not dtypes.is_half(self.dtype):
            raise ValueError(f'Autocast: dtype must be "bfloat16" or "float16", got {self.dtype}')
        if inner.tapes:
            raise ValueError("Autocast: it goes under the tape: Autodiff(Autocast(device, dtype))")
        if inner._dtype_for(ops.CONTRACT, inner.float_dtype) != FLOAT32:
            raise ValueError(f"Autocast: expected a backend that computes in float32, got {inner}")

    @property
    def key(self) -> Hashable:
        return self._inner, self.dtype

    def __repr__(self) -> str:
        return f"Autocast({self._inner}, '{self.dtype}')"

    def __reduce__(self) -> tuple[Any, ...]:
        return Autocast, (self._inner, self.dtype.name)

    def _with_inner(self, inner: Backend) -> Backend:
        return Autocast(inner, self.dtype)

    def _dtype_for(self, op: Op, dtype: DType) -> DType:
        if dtypes.working(dtype) != FLOAT32:
            return dtype
        return self.dtype if op in _NARROW else FLOAT32 if op in _IN_FLOAT32 else dtype

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        if op is ops.SUM and dtypes.is_half(inputs[0].dtype):  # without a widened copy
            return super().apply(reductions.SUM_AS, *inputs, **attrs, dtype=FLOAT32, is_mean=False)
        if op not in _CAST:
            return super().apply(op, *inputs, **attrs)
        cast = [
            x.astype(self._dtype_for(op, x.dtype)) if at in _CAST[op] and type(x) is Tensor else x
            for at, x in enumerate(inputs)
        ]
        return super().apply(op, *cast, **attrs)
