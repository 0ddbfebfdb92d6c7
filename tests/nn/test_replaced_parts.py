"""Layers with settings and parts that are not the usual kind."""

import enum

import numpy as np

from ruda import Param, Tensor, nn
from tests.oracles import normal


def test_a_choice_may_be_a_member_of_a_string_enum(backend):
    option = enum.Enum("Option", {"VALID": "valid", "NEAREST": "nearest"}, type=str)
    x = Tensor([[[0.0, 4.0, 8.0]]], backend)
    assert nn.Conv1d(1, 1, 3, padding=option.VALID, backend=backend)(x).shape == (1, 1, 1)
    assert nn.Upsample(scale_factor=2, mode=option.NEAREST)(x).tolist() == [[[0, 0, 4, 4, 8, 8]]]


def test_attention_with_projections_for_fewer_heads(backend):
    grouped, x = nn.MultiHeadAttention(8, 4, n_kv_heads=1, backend=backend), normal(2, 3, 8)
    parts = {name: getattr(grouped, name) for name in ("query", "key", "value", "output")}
    replaced = nn.MultiHeadAttention(8, 4, backend=backend).replace(**parts)
    np.testing.assert_array_equal(replaced(Tensor(x, backend)), grouped(Tensor(x, backend)))


def test_a_norms_gain_as_a_column_still_scales_the_features(backend):
    norm, x = nn.RmsNorm(2, 0.0, backend=backend), Tensor.ones((2, 2), backend)
    assert norm.replace(gamma=Param(Tensor([[2.0], [3.0]], backend)))(x).tolist() == [[2, 3]] * 2


def test_one_direction_may_be_a_subclass_that_takes_no_mask(backend):
    class Doubled(nn.Gru):
        def forward(self, x, state=None):
            return super().forward(x * 2, state)

    both = nn.BiGru(2, 3, backend=backend).replace(onward=Doubled(2, 3, backend=backend))
    x = Tensor(normal(1, 4, 2), backend)
    np.testing.assert_array_equal(both(x)[0][..., :3], both.onward(x)[0])
