"""Every rule agrees with finite differences, to second order."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ruda import Tensor, custom_gradient
from ruda.autodiff.rules import RULES
from ruda.tensor import ops
from ruda.tensor.composites import activations
from ruda.tensor.dispatch import apply
from tests.oracles import check_derivatives, normal
from tests.tensor.cases import CASES


@pytest.fixture
def device64(backend64):
    return backend64.inner


@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(name, device64):
    @settings(max_examples=settings().max_examples // 3)
    @given(st.data())
    def check(data):
        function, _, arrays = CASES[name](data.draw)
        check_derivatives(device64, function, *arrays)

    check()


def test_the_checker_catches_a_wrong_rule(device64, monkeypatch):
    monkeypatch.setitem(RULES, ops.EXP, lambda y, x: (lambda g: g * y * 1.001,))
    with pytest.raises(AssertionError):
        check_derivatives(device64, Tensor.exp, normal(3), order=1)


def test_the_checker_catches_a_wrong_fused_rule(device64, monkeypatch):
    monkeypatch.setitem(RULES, activations.SIGMOID, lambda y, x: (lambda g: g * y,))
    with pytest.raises(AssertionError):
        check_derivatives(device64, lambda x: apply(activations.SIGMOID, x), normal(3))


def test_the_checker_catches_a_rule_that_is_wrong_only_to_second_order(device64, monkeypatch):
    monkeypatch.setitem(RULES, ops.EXP, lambda y, x: (lambda g: g * y.detach(),))
    check_derivatives(device64, Tensor.exp, normal(3), order=1)
    with pytest.raises(AssertionError):
        check_derivatives(device64, Tensor.exp, normal(3))


def test_a_custom_gradient_has_second_derivatives(device64):
    @custom_gradient
    def scaled_sine(x, scale):
        return x.sin() * scale, lambda g: (g * x.cos() * scale, g * x.sin())

    check_derivatives(device64, scaled_sine, normal(2, 3), normal(3))
