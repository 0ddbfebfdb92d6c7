"""Saving with `precision="bfloat16"`."""

import ml_dtypes
import numpy as np
import pytest

from ruda.record import (
    BurnpackRecorder,
    BurnRecorder,
    MsgpackRecorder,
    RecorderError,
    SafetensorsRecorder,
)
from tests.record.helpers import assert_same, module_tree, optimizer_tree, values_of

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
each_format = pytest.mark.parametrize(
    "kind", [MsgpackRecorder, SafetensorsRecorder, BurnRecorder, BurnpackRecorder]
)


def saved(kind, **arrays):
    layout = "burn" if kind in (BurnRecorder, BurnpackRecorder) else "ruda"
    return values_of(kind().loads(kind("bfloat16").dumps(module_tree(arrays, layout))))


@each_format
def test_values_are_rounded_to_the_nearest_and_ties_to_even(kind):
    upper = np.arange(0x7F7F, dtype=np.uint32)  # each finite bfloat16 but the largest
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)[:, None]
    goes_up = (lower > 0x8000) | ((lower == 0x8000) & (upper % 2 == 1))
    values, expected = (upper << 16 | lower).view(np.float32), (upper + goes_up).astype(np.uint16)
    loaded = saved(kind, plain=values, negated=-values, wide=values.astype(np.float64))
    assert {array.dtype for array in loaded.values()} == {BFLOAT16}
    assert np.array_equal(loaded["plain"].view(np.uint16), expected)
    assert np.array_equal(loaded["wide"].view(np.uint16), expected)
    assert np.array_equal(loaded["negated"].view(np.uint16), expected | 0x8000)


@each_format
def test_every_float_is_converted_and_nothing_else(kind):
    half = np.array([1.5, np.inf, -np.inf, np.nan], np.float16)
    loaded = saved(kind, half=half, count=np.array([257], np.int32))
    assert loaded["half"].dtype == BFLOAT16
    assert np.array_equal(loaded["half"].astype(np.float16), half, equal_nan=True)
    assert_same(loaded["count"], np.array([257], np.int32))


@each_format
@pytest.mark.parametrize("value", [np.float32(3.4e38), np.float64(-1e39)])
def test_a_value_that_would_become_inf_fails_the_save(kind, value):
    with pytest.raises(RecorderError, match=r"params\.w\.value.*inf in bfloat16"):
        saved(kind, w=np.array([np.inf, value], value.dtype))


def test_optimizer_state_keeps_its_dtype():
    tree = optimizer_tree({"moment_1": np.array([1.001], np.float32)})
    assert_same(MsgpackRecorder().loads(MsgpackRecorder("bfloat16").dumps(tree)), tree)
