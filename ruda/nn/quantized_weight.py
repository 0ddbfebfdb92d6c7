"""`QuantizedWeight`: a matrix in 8 or 4 bits, which stands where a layer had a `Param`."""

import functools

from ..module import Module, Param
from ..module.lazy import LazyTensor
from ..module.param import lazy_param, make_param
from ..settings import COUNT, check_value
from ..tensor import Tensor, dispatch, dtypes, minimum, ops, where
from ..tensor.composites import quantized
from ..tensor.decorator import on_base
from ..tensor.functions import in_c_order

_NAME = "QuantizedWeight"
_BYTES = dtypes.resolve("uint8")


class QuantizedWeight(Module):
    """A frozen `matrix`, rounded to 2^bits levels. `Quantize` makes these.

    Each run of `group_size` elements along `axis` has levels of its own, evenly spaced from its
    least to its greatest element. An element is code · scale + offset, so it is off by at most half
    a step. `scales` and `offsets` have the matrix's dtype, and `codes` are bytes.
    """

    def __init__(
        self, matrix: Param | Tensor, bits: int = 8, group_size: int = 64, axis: int = 0
    ) -> None:
        self.bits, self.group_size = checked_settings(_NAME, bits, group_size)
        self.axis = check_value(_NAME, "axis", axis, (0, 1))
        param = (
            matrix if isinstance(matrix, Param) else Param(dispatch.expect_tensor(_NAME, matrix))
        )
        like = param._form
        self.shape = like.shape
        if len(self.shape) != 2 or 0 in self.shape:
            raise ValueError(f"{_NAME}: expected a matrix that is not empty, got {self.shape}")
        if not dtypes.is_float(like.dtype):
            raise TypeError(f"{_NAME}: expected floats, got {like.dtype}")
        width, per_byte = self.shape[axis], 8 // self.bits
        size = min(self.group_size, width + width % per_byte)

        @functools.cache
        def parts() -> list[Tensor]:
            whole = param._at_hand().value
            rows = on_base(whole) if axis else on_base(whole).T
            return [x._move(whole.backend, x.dtype) for x in _quantized(rows, int(bits), size)]

        if type(like) is LazyTensor:  # so that a model which is about to be loaded needs no floats
            param = param._with_id(param.id)  # a copy, since a step may consume the caller's
            groups = self.shape[1 - axis], -(-width // size)
            scales = lazy_param(lambda: parts()[0], groups, like.backend, like.dtype)
            offsets = lazy_param(lambda: parts()[1], groups, like.backend, like.dtype)
            codes = lazy_param(
                lambda: parts()[2], (*groups, size // per_byte), like.backend, _BYTES
            )
        else:
            scales, offsets, codes = map(Param, parts())
        self.scales, self.offsets, self.codes = map(_frozen_for_good, (scales, offsets, codes))

    @property
    def value(self) -> Tensor:
        """The matrix in floats, made anew on each call."""
        rows = self._expanded(*self._parts())
        return rows if self.axis else rows.T

    @property
    def is_trainable(self) -> bool:
        """False, as for a frozen `Param`."""
        return False

    def _recorded_settings(self) -> dict[str, dict[str, float]]:
        """What the shape of the codes does not tell, since the last group is filled up."""
        return {"codes": {"width": float(self.shape[self.axis]), "axis": float(self.axis)}}

    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes.value, self.scales.value, self.offsets.value

    def _expanded(self, *parts: Tensor) -> Tensor:
        rows = dispatch.apply(quantized.DEQUANTIZE, *parts, bits=self.bits)
        return rows[:, : self.shape[self.axis]]

    def _rows(self, places: Tensor) -> Tensor:
        """`value[places]` for checked `places`. No other row is expanded."""
        if self.axis == 0:
            return dispatch.apply(ops.TAKE, self.value, places)
        parts = (dispatch.apply(ops.TAKE, x, places.reshape(places.size)) for x in self._parts())
        return self._expanded(*parts).reshape(*places.shape, self.shape[1])

    def _product(self, x: Tensor, axis: int) -> Tensor:
        """The sums over the last axis of `x` and `axis` of the matrix, as in a linear layer."""
        codes, scales, offsets = self._parts()
        dtype = x.backend._dtype_for(ops.CONTRACT, dtypes.promote(x.dtype, scales.dtype))
        x, scales, offsets = (part.astype(dtypes.working(dtype)) for part in (x, scales, offsets))
        form = {"bits": self.bits, "width": self.shape[self.axis], "by_rows": axis == self.axis}
        y = dispatch.apply(quantized.QUANTIZED_PRODUCT, x, codes, scales, offsets, **form)
        return y.astype(dtype)


def _frozen_for_good(param: Param) -> Param:
    """A step on a scale would move its weights by up to 255 times the learning rate."""
    frozen = param.no_grad()
    return make_param(frozen.id, frozen._value, frozen._mapper._replace(stays_frozen=True))


def checked_settings(name: str, bits: int, group_size: int) -> tuple[int, int]:
    check_value(name, "bits", bits, (8, 4))
    group_size = int(check_value(name, "group_size", group_size, COUNT, TypeError))
    if bits == 4 and group_size % 2:
        raise ValueError(f"{name}: with 4 bits group_size must be even, got {group_size}")
    return int(bits), group_size


def _quantized(rows: Tensor, bits: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The scales, offsets and codes of groups of `size` along the last axis."""
    (count, width), dtype, top = rows.shape, rows.dtype, 2**bits - 1
    if width % size:  # copies of the last element leave the range of its group as it is
        places = Tensor.arange(width + -width % size, rows.backend)
        rows = rows.take(minimum(places, width - 1), 1)
    groups = rows.astype(dtypes.working(dtype)).reshape(count, -1, size)
    least = groups.min(-1)
    steps = (groups.max(-1) - least) / top
    if not steps.isfinite().all():
        raise ValueError(f"{_NAME}: the matrix has NaN, infinity, or a range beyond {groups.dtype}")
    if dtypes.is_half(dtype):  # rounded up, so that the levels still reach the greatest element
        steps = steps * (1 + 2.0**-10) + 2.0**-24 if dtype == "float16" else steps * (1 + 2.0**-7)
    scales = steps.astype(dtype)
    divisors = where(scales == 0, 1.0, scales.astype(groups.dtype))
    levels = ((groups - least.expand_dims(-1)) / divisors.expand_dims(-1)).round().clip(0, top)
    codes = quantized.packed(levels.astype(_BYTES), bits)
    return in_c_order(scales), in_c_order(least.astype(dtype)), in_c_order(codes)
