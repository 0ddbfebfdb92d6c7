import pytest

from ruda import Tensor, nn
from ruda.optim import AdamW, GradientsParams
from tests.nn.helpers import check_layer, scrambled
from tests.oracles import assert_close, normal


@pytest.fixture
def base(backend):
    encoder = nn.TransformerEncoder(4, 4, 2, 1, dropout=0, backend=backend)
    return nn.Sequential(encoder, nn.Gru(4, 4, backend=backend), lambda pair: pair[0])


def test_value_and_gradients(torch, backend, draw):
    d_input, d_output, rank = draw.integers(1, 5, 3)
    layer = nn.Linear(d_input, d_output, backend=backend).map(nn.Lora(rank, 3)).require_grad()
    peer = torch.nn.Linear(d_input, d_output)
    peer.lora_A = torch.nn.Linear(d_input, rank, bias=False)
    peer.lora_B = torch.nn.Linear(rank, d_output, bias=False)

    def theirs(peer, x):
        return peer(x) + peer.lora_B(peer.lora_A(x)) * 3 / rank

    check_layer(torch, backend, layer, peer, normal(2, 3, d_input), theirs=theirs)


def test_only_the_adapters_train_and_merging_keeps_the_function(backend, base):
    model = base.map(nn.Lora(2, targets=["*.query", "*.new_gate"]))
    x, optim = Tensor(normal(2, 3, 4), backend), AdamW(weight_decay=0.1).init()
    assert_close(model(x), base(x))
    start = model.into_record()
    for _ in range(3):
        model = optim.step(0.1, model, GradientsParams.from_grads(model(x).backward(), model))
    moved = [path for path, value in model.into_record().items() if (value != start[path]).any()]
    assert moved == list(model.into_record(trainable_only=True))
    assert [path[-6:] for path in moved] == ["lora_a", "lora_b"] * 3
    merged = model.map(nn.MergeLora())
    assert list(merged.into_record()) == list(base.into_record())
    assert type(merged[0].layers[0].mha.query) is nn.Linear
    assert_close(merged(x), model(x))
    assert (merged(x) - base(x)).abs().max() > 0.1


def test_merging_unties_a_shared_weight(backend):
    first, x = nn.Linear(3, 3, backend=backend), Tensor(normal(2, 3), backend)
    model = nn.Sequential(first, first.clone().replace(weight=first.weight))
    model = scrambled(model.map(nn.Lora(1)))
    assert_close(model.map(nn.MergeLora())(x), model(x))


def test_dropout_is_only_on_the_adapter_and_only_in_training(backend):
    base, x = nn.Linear(8, 3, backend=backend), Tensor(normal(2, 8), backend)
    layer = base.map(nn.Lora(2, dropout=0.5))
    assert_close(layer(x), base(x))
    layer = scrambled(layer)
    assert (layer(x) != layer(x)).any()
    assert_close(layer.valid()(x), layer.map(nn.MergeLora())(x))


def test_mistakes_are_refused(base):
    with pytest.raises(ValueError, match=r"'\*.q_proj' matches no Linear.*mha.query"):
        base.map(nn.Lora(2, targets=["*.query", "*.q_proj"]))
    with pytest.raises(ValueError, match="already has an adapter"):
        base.map(nn.Lora(2)).map(nn.Lora(2))
