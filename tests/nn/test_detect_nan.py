import math
from concurrent.futures import ThreadPoolExecutor

import pytest

import ruda
from ruda import Autodiff, Tensor, nn
from ruda.autodiff import detect_nan
from ruda.module import checkpoint
from ruda.optim import AdamW, GradientsParams
from tests.oracles import assert_close, normal


def raises(message):
    return pytest.raises(FloatingPointError, match=f"(?s){message}")


@pytest.mark.parametrize("has_tape", [False, True])
def test_forward_names_the_op_and_the_line(backend, has_tape):
    x = Tensor([1.0, -1.0], backend if has_tape else backend.inner)
    message = r"result of log of \[\(2,\)\].*test_detect_nan.py.*line \d+\s+\(x \* 2\).log"
    with raises(message), detect_nan():
        (x * 2).log().sum()


@pytest.mark.parametrize("wrap", [checkpoint, lambda function, x: function(x)])
def test_backward_names_the_forward_line(backend, wrap):
    def length(x):
        return (x * x).sum().sqrt()

    with detect_nan():
        y = wrap(length, Tensor([0.0, 0.0], backend).require_grad())
        with raises(r"backward of multiply.*return \(x \* x\)"):
            y.backward()


def test_a_layer_is_named_and_bad_data_is_told_apart(backend):
    model = nn.Sequential(nn.Relu(), nn.LayerNorm(2, backend=backend))
    with raises(r"result of normalize .* in LayerNorm.*model\(Tensor"), detect_nan():
        model(Tensor([1, math.inf], backend))
    with raises("an input of relu"), detect_nan():
        model(Tensor([1, math.nan], backend))


def test_a_custom_backward_is_watched(backend):
    @ruda.custom_gradient
    def broken(x):
        return x, lambda grad: (-grad).sqrt()

    with raises("sqrt.*lambda grad"), detect_nan():
        broken(Tensor(1.0, backend).require_grad()).backward()


def test_healthy_training_is_unchanged(backend):
    start, x = nn.TransformerEncoder(4, 4, 2, 1, backend=backend), Tensor(normal(2, 3, 4), backend)

    def trained():
        ruda.seed(0)
        grads = (start(x, mask=x[0, :, :1] > 0) * x).backward()
        return AdamW().init().step(0.1, start, GradientsParams.from_grads(grads, start)).valid()(x)

    with detect_nan():
        watched = trained()
    assert_close(watched, trained())


def test_it_leaves_nothing_behind_and_spares_other_threads(backend):
    before, x = (Autodiff.apply, type(backend.inner).apply), Tensor(-1.0, backend)
    with raises("sqrt"), detect_nan(), ThreadPoolExecutor(1) as pool:
        with detect_nan():
            assert pool.submit(x.sqrt).result().isnan()
        x.sqrt()
    assert (Autodiff.apply, type(backend.inner).apply) == before
    assert x.sqrt().isnan()
