"""`pad_collate`: samples of different lengths into one batch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from .. import trees
from ..settings import COUNT, check_value
from ..tensor.dtypes import DType
from ..tensor.protocol import Array
from .collate import Collate, Path, collate_fields, describe, fields_of, holds_numbers

PadValue = float | Mapping[Any, "PadValue"] | Sequence["PadValue"] | None


def pad_collate(value: PadValue = 0, multiple_of: int = 1) -> Collate:
    """A collate function that pads each array or list at its end, to the largest in the batch.

    Tuples, dicts and dataclasses are collated field by field. Single numbers are stacked, and
    strings stay in a list.

    Args:
        value: what to pad with. A dict or a tuple gives it by field, as in `{"labels": -100}`;
            the other fields then get 0, and a field given None is stacked as it is. One number
            for all fields leaves out masks: those of bools, and "attention_mask", get 0.
        multiple_of: rounds up the length of the samples' first axis, so that a compiled step
            sees few shapes.
    """
    check_value("pad_collate", "multiple_of", multiple_of, COUNT)
    if value is None:  # which is the pad token of a tokenizer that has none
        raise TypeError("pad_collate: value must be a number, got None")
    _check_numbers(value)
    return _Padder(value, int(multiple_of))


@dataclass(frozen=True)
class _Padder:
    value: PadValue
    multiple_of: int

    def __call__(self, samples: Sequence[Any]) -> Any:
        values = _values_by_field(self.value, samples[0], ()) if len(samples) else {}
        return collate_fields(samples, functools.partial(self._pad, values), into_dataclasses=True)

    def _pad(
        self, values: dict[Path, float | None], column: Sequence[Any], path: Path
    ) -> Array | list[Any]:
        try:
            arrays = [np.asarray(sample) for sample in column]
        except ValueError:
            raise ValueError(
                f"pad_collate: {describe(path)} has rows of unequal length inside one sample; "
                "pad those first with pad_collate()(rows), or put fields in a tuple"
            ) from None
        if not all(map(holds_numbers, arrays)):
            return list(column)
        # An empty list has no dtype and no further axes, so it takes those of the others.
        typed = [x for x, sample in zip(arrays, column) if x.size or hasattr(sample, "dtype")]
        dtype = np.result_type(*{x.dtype for x in typed}) if typed else np.dtype(np.int64)
        fill = _fill_for(values, path, dtype)
        has_axes = any(x.ndim for x in typed)
        shape = self._padded_shape({x.shape for x in (typed if has_axes else arrays)}, path, fill)
        if all(array.shape == shape for array in arrays):
            return np.stack(arrays).astype(dtype, copy=False)
        if fill is None:
            raise ValueError(
                f"pad_collate: {describe(path)} has several shapes, but its value is None; "
                "give it a number"
            )
        batch = np.full((len(arrays), *shape), _checked_fill(fill, dtype, path), dtype)
        for row, array in zip(batch, arrays):
            if array.size:
                row[tuple(map(slice, array.shape))] = array
        return batch

    def _padded_shape(
        self, shapes: set[tuple[int, ...]], path: Path, fill: float | None
    ) -> tuple[int, ...]:
        if len({len(shape) for shape in shapes}) > 1:
            raise ValueError(
                f"pad_collate: {describe(path)} has both the shapes {min(shapes, key=len)} and "
                f"{max(shapes, key=len)}; give every sample the same number of axes"
            )
        largest = tuple(max(sizes) for sizes in zip(*shapes))
        if self.multiple_of == 1 or fill is None or largest == ():
            return largest
        if len(rows := sorted({shape[1:] for shape in shapes})) > 1:
            raise ValueError(
                f"pad_collate: multiple_of rounds up the first axis, but {describe(path)} has "
                f"rows of the shapes {rows[0]} and {rows[-1]}; put the axis that varies first"
            )
        return (largest[0] + -largest[0] % self.multiple_of, *largest[1:])


def _by_field(value: object) -> Mapping[Any, Any] | None:
    return value if isinstance(value, Mapping) else trees.children(value)


def _check_numbers(value: object) -> None:
    if (fields := _by_field(value)) is not None:
        for item in fields.values():
            _check_numbers(item)
    elif not (value is None or isinstance(value, Real | np.bool_)):
        raise TypeError(
            f"pad_collate: value must be a number, or a dict or a tuple of numbers, got {value!r}"
        )


def _values_by_field(value: Any, sample: Any, path: Path) -> dict[Path, float | None]:
    """Each number in `value`, under the path of the sample's field that it is for."""
    given = _by_field(value)
    if given is None:
        return {path: value}
    fields = fields_of(sample, into_dataclasses=True) or {}
    positions = {name: at for at, name in enumerate(getattr(sample, "_fields", ()))}
    values: dict[Path, float | None] = {}
    for name, item in given.items():
        if (key := positions.get(name, name)) not in fields:  # or a slip would pad with 0
            raise ValueError(
                f"pad_collate: value has the field {name!r}, but {describe(path)} has the "
                f"fields {list(positions or fields) or 'none'}"
            )
        values |= _values_by_field(item, fields[key], (*path, key))
    return values


def _fill_for(values: dict[Path, float | None], path: Path, dtype: DType) -> float | None:
    if path in values:
        return values[path]
    shared = next((values[path[:at]] for at in range(len(path)) if path[:at] in values), 0)
    # A pad token such as 1 would mark the padding in a mask as real.
    is_mask = dtype == np.bool_ or path[-1:] == ("attention_mask",)
    return 0 if is_mask and shared is not None else shared


def _checked_fill(fill: float, dtype: DType, path: Path) -> Array:
    with np.errstate(all="ignore"):
        stored = np.asarray(fill).astype(dtype)
    if dtype.kind in "biu":
        fits = stored.item() == fill
    else:  # a float may be rounded, but not to infinity
        fits = np.isfinite(stored) == np.isfinite(fill)
    if not fits:
        raise ValueError(
            f"pad_collate: the value {fill} does not fit {describe(path)}, which is {dtype}; "
            "convert the samples, or give each field a value of its own"
        )
    return stored
