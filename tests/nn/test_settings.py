"""Settings that are newer than their layers are plain fields, and leave subclasses their own."""

import functools
import pickle

import pytest

import ruda
from ruda import Tensor, nn
from tests.oracles import assert_close, normal


def test_they_are_shown_and_can_be_replaced(backend):
    assert "ceil_mode=True, return_indices=False" in repr(nn.MaxPool1d(2, ceil_mode=True))
    layer, x = nn.Gru(1, 2, backend=backend), Tensor(normal(1, 3, 1), backend)
    assert_close(layer.replace(reverse=True)(x)[0].flip(1), layer(x.flip(1))[0])
    layer = nn.Rnn(1, 2, hidden_activation=nn.PRelu(backend=backend), backend=backend)
    assert "hidden_activation.alpha" in dict(layer.named_params())
    layer = pickle.loads(pickle.dumps(layer.replace(hidden_activation=Tensor.tanh)))
    assert layer.hidden_activation is Tensor.tanh


@pytest.mark.parametrize("field", ["reverse", "_reverse"])
def test_a_subclass_keeps_a_field_of_the_same_name(backend, field):
    class Own(nn.Gru):
        def __init__(self, **settings):
            super().__init__(1, 2, backend=backend, **settings)
            setattr(self, field, "mine")

    x = Tensor(normal(1, 3, 1), backend)
    for reverse in (False, True):
        ruda.seed(0)
        own = Own(reverse=reverse)
        ruda.seed(0)
        assert_close(own(x)[0], nn.Gru(1, 2, reverse=reverse, backend=backend)(x)[0])
        assert getattr(own, field) == "mine"


def test_a_wrapper_of_rudas_activation_is_called_on_each_step(backend):
    calls = []
    wrapper = functools.wraps(nn.tanh)(lambda x: calls.append(1) or nn.tanh(x))
    nn.Rnn(1, 1, hidden_activation=wrapper, backend=backend)(Tensor.ones((1, 3, 1), backend))
    assert len(calls) == 3


def test_a_replaced_padding_row_counts_from_the_end(backend):
    table, rows = (
        nn.Embedding(3, 1, backend=backend).replace(padding_idx=-1),
        Tensor([1, 2], backend),
    )
    assert table.weight.value.grad(table(rows).backward()).tolist() == [[0], [1], [0]]
    with pytest.raises(ValueError, match="padding_idx must be in"):
        table.replace(padding_idx=3)(rows)
