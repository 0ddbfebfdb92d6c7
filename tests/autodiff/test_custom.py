"""Functions with a backward of the user's own."""

import pytest

from ruda import Tensor, custom_gradient


@pytest.fixture
def x(backend):
    return Tensor([0.4, 1.6], backend).require_grad()


def test_the_given_backward_is_used(x):
    rounded = custom_gradient(lambda x: (x.round(), lambda grad: grad))
    y = rounded(x) * 3
    assert y.tolist() == [0, 6]
    assert x.grad(y.backward()).tolist() == [3, 3]
    assert rounded(x.inner()).backend == x.backend.inner


def test_options_constants_and_broadcasting(x):
    @custom_gradient
    def affine(x, scale, shift, *, factor):
        return x * scale + shift, lambda grad: (None, grad * factor)

    shift = Tensor(1.0, x.backend).require_grad()
    grads = affine(x, 2.0, shift, factor=5).backward()
    assert (x.grad(grads), shift.grad(grads).item()) == (None, 10)


def test_an_integer_result_is_not_tracked(x):
    whole = custom_gradient(lambda x: (x.astype("int32"), lambda grad: grad))
    assert x.grad((whole(x) * x).backward()).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda inner, outer: inner, r"must return \(result, backward\)"),
        (lambda inner, outer: (outer, lambda g: g), "the result is on Autodiff"),
        (lambda inner, outer: (inner, lambda g: (g, g)), "gave 2 gradients, not 1"),
        (lambda inner, outer: (inner, lambda g: g.sum()), r"shape \(\) for an input of \(2,\)"),
        (lambda inner, outer: (inner, lambda g: g * outer), "gave a gradient on Autodiff"),
    ],
)
def test_mistakes_are_named(x, function, message):
    @custom_gradient
    def mine(inner):
        return function(inner, x)

    with pytest.raises((TypeError, ValueError), match=f"^mine: .*{message}"):
        mine(x).backward()


def test_a_tracked_keyword_argument_is_refused(x):
    with pytest.raises(TypeError, match="by position"):
        custom_gradient(lambda x, y: (x, lambda g: g))(x, y=x)
