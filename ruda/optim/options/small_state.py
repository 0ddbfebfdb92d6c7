"""An element-wise rule's buffers in bfloat16 or in 8 bits. The rule itself sees the working dtype.

A moving average changes by much less than one step of either format, so rounding to the nearest
value would freeze it. Instead a threshold, the `dither`, moves evenly through (0, 1) from one step
to the next, and rounding is right on average.

An 8-bit buffer is a dict of "codes" in the parameter's shape, one of the "scales" for each "block"
of adjacent elements, and that length. A code is its value's fourth root, in units of the scale.
A negative scale marks a block with negative values, in which the code 127 stands for zero.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...kernel import multi_tensor
from ...record.split import ARRAYS
from ...tensor import Backend, Op, Tensor, dtypes, maximum, ops, where
from ...tensor.dtypes import DType
from ...tensor.shapes import Shape

STATE_DTYPES = (None, "bfloat16", "int8")
BLOCK = 256
_CODE, _MIDDLE = dtypes.resolve("uint8"), 127.0
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples are the most evenly spread
_MARGIN = 2.0**-12  # above the rounding errors, so that a value which has not changed stays


def dither(time: int) -> float:
    return _MARGIN + time * _GOLDEN % 1 * (1 - 2 * _MARGIN)


def _to_bfloat16(x: Tensor, threshold: Any) -> Tensor:
    """The nearest value, or the one on the other side if `x` is that far on the way to it."""
    near = x.astype("bfloat16").astype(x.dtype)
    push, reach = (x - near) * (0.5 / threshold), near.abs() * (1.01 * 2.0**-8)
    # `reach` is just over half a gap, and at most just over one. An infinity makes `push` NaN.
    limited = where(push > 0, reach, where(push < 0, -reach, 0.0))
    return (near + where(push.abs() < reach, push, limited)).astype("bfloat16")


def _encode(x: Tensor, threshold: Any, reduced: Callable[[Op, Tensor], Tensor]) -> list[Tensor]:
    """The codes and scales. `reduced` gives the largest or the smallest value of each block."""
    root = x.abs().sqrt().sqrt()
    root = where(x < 0, -root, root)
    high, low = reduced(ops.MAX, root), reduced(ops.MIN, root)
    peak, is_signed = maximum(high, -low), low < 0
    zero = where(is_signed, peak.full_like(_MIDDLE), 0.0)
    levels = 2 * _MIDDLE - zero
    factor = where(peak > 0, levels / peak, 0.0)
    # A positive value beside no negative one may be a divisor, so it must not become 0.
    # These two `where`s are one instruction each, and let no NaN through.
    level, least = root * factor, root * where(is_signed, factor, 2.0**100)
    least = where(least < 1, least, 1.0)
    level = where(level > least, level, least)
    return [(level + (zero + threshold)).astype(_CODE), where(is_signed, -peak, peak) / levels]


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    zero = where(scales < 0, scales.full_like(_MIDDLE), 0.0)
    root = (codes.astype(scales.dtype) - zero) * scales.abs()
    square = root * root.abs()
    return square * square.abs()


def _in_blocks(x: Tensor, block: int) -> Tensor:
    count = -(-x.size // block)
    return x.flatten().pad([(0, count * block - x.size)]).reshape(count, block)


def _from_blocks(x: Tensor, shape: Shape) -> Tensor:
    return x.flatten()[: math.prod(shape)].reshape(shape)


def widened(buffer: Any, dtype: DType) -> Any:
    """A buffer's values in `dtype`, however it is kept. A counter stays as it is."""
    if not isinstance(buffer, dict):
        return buffer.astype(dtype) if isinstance(buffer, Tensor) else buffer
    codes, scales = _in_blocks(buffer["codes"], buffer["block"]), buffer["scales"].astype(dtype)
    return _from_blocks(_decode(codes, scales[:, None]), buffer["codes"].shape)


def tensors_of(buffer: Any) -> list[Any]:
    return [buffer["codes"], buffer["scales"]] if isinstance(buffer, dict) else [buffer]


def is_buffer(saved: Any) -> bool:
    """Whether a part of a record is a tensor, or a consistent 8-bit buffer."""
    if not isinstance(saved, dict):
        return isinstance(saved, (Tensor, *ARRAYS))
    if saved.keys() != {"codes", "scales", "block"} or type(saved["block"]) is not int:
        return False
    codes, scales, block = saved["codes"], saved["scales"], saved["block"]
    if block < 1 or not all(isinstance(x, (Tensor, *ARRAYS)) for x in (codes, scales)):
        return False
    fits = scales.shape == (-(-codes.size // block),)
    return fits and codes.dtype == _CODE and dtypes.is_float(scales.dtype)


def block_for(shape: Shape, by_rows: bool) -> int:
    """The blocks of a table that is updated by rows lie each within one row."""
    if not by_rows:
        return BLOCK
    width = max(math.prod(shape[1:]), 1)
    return next(x for x in range(min(width, BLOCK // 2), width + 1) if width % x == 0)


class Storage(NamedTuple):
    """How one parameter's buffers are kept: those in `small` as `dtype`, and the others whole."""

    dtype: str | None = None
    small: tuple[str, ...] = ()
    block: int = 0

    def zeros(self, name: str, shape: Shape, backend: Backend, working: DType) -> Any:
        def zeros(shape: Shape, dtype: Any) -> Tensor:
            return Tensor.zeros((), backend, dtype).broadcast_to(shape)

        if name not in self.small or not self.block:
            return zeros(shape, self.dtype if name in self.small else working)
        count = -(-math.prod(shape) // self.block)
        return self._coded([zeros(shape, _CODE), zeros((count,), working)])

    def _coded(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        return {"codes": tensors[0], "scales": tensors[1], "block": self.block}

    def kept(self, name: str, buffer: Any, working: DType, time: int) -> Any:
        """A buffer in this form, from any other."""
        if name in self.small and isinstance(buffer, dict) and buffer["block"] == self.block:
            return buffer
        x = widened(buffer, working)
        if name not in self.small:
            return x
        if not self.block:
            return _to_bfloat16(x, dither(time))
        blocks = _in_blocks(x, self.block)
        codes, scales = _encode(blocks, dither(time), lambda op, x: x._apply(op, axes=(1,)))
        return self._coded([_from_blocks(codes, x.shape), scales.flatten()])

    # Inside a multi-tensor kernel, where a buffer is its tensors, and a scale is its block's.

    def operands(self, name: str, working: DType) -> list[DType | multi_tensor.PerBlock]:
        if name not in self.small:
            return [working]
        if not self.block:
            return [dtypes.resolve(self.dtype)]
        return [_CODE, multi_tensor.PerBlock(working)]

    def load(self, tensors: Sequence[Tensor], working: DType) -> Tensor:
        return _decode(*tensors) if len(tensors) == 2 else tensors[0].astype(working)

    def store(self, name: str, x: Tensor, threshold: Any) -> list[Tensor]:
        if name not in self.small:
            return [x]
        if not self.block:
            return [_to_bfloat16(x, threshold)]
        return _encode(x, threshold, multi_tensor.over_block)
