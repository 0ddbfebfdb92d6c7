import numpy as np
import pytest

from ruda import Tensor, nn
from ruda.optim import AdamW, GradientsParams
from ruda.record import BurnRecorder, MsgpackRecorder, RecorderError, SafetensorsRecorder, load_any
from ruda.train import TrainingRecord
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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "recorder"),
    [
        ("a.ruda", MsgpackRecorder("half")),
        ("a.mpk", BurnRecorder()),
        ("a.safetensors", SafetensorsRecorder(layout="pytorch")),
        ("a.index.json", SafetensorsRecorder(max_shard_bytes=8)),
    ],
)
def test_an_adapter_under_another_alpha_warns(base, name, recorder, tmp_path):
    path, tuned = tmp_path / name, base.map(nn.Lora(3, 0.7, targets="*.query"))
    recorder.save(tuned.into_record(trainable_only=True), path)
    assert not tuned.load_partial(path)[1].unexpected
    with pytest.warns(
        UserWarning, match=r"query.*alpha=0.7, but the module has alpha=3,"
    ) as caught:
        _ = base.map(nn.Lora(3, targets="*.query")).load_partial(path)
    assert [warning.filename for warning in caught] == [__file__]


def test_alpha_follows_a_renaming_and_is_in_a_checkpoint(backend):
    base = nn.Linear(2, 3, backend=backend)
    saved, other = base.map(nn.Lora(1, 2)), base.map(nn.Lora(1, 4))
    data = SafetensorsRecorder(rename={"^": "model."}).dumps(saved.into_record())
    with pytest.warns(UserWarning, match="build it with alpha=2"):
        _ = other.load_record(SafetensorsRecorder(rename={r"model\.": ""}).loads(data))
    with pytest.warns(UserWarning, match="build it with alpha=2"):
        _ = TrainingRecord(saved).restore(other)


@pytest.mark.filterwarnings("error")
def test_an_adapter_from_before_alpha_was_saved_loads_whole(backend, tmp_path):
    arrays = {"weight": [[1.0]], "lora_a": [[2.0]], "lora_b": [[3.0]]}
    params = {name: {"id": None, "value": np.array(x)} for name, x in arrays.items()}
    MsgpackRecorder().save({"kind": "module", "params": params}, tmp_path / "old.ruda")
    layer = nn.Linear(1, 1, bias=False, backend=backend).map(nn.Lora(1, 4))
    assert layer.load_file(tmp_path / "old.ruda")(Tensor([1.0], backend)).item() == 1 + 2 * 3 * 4


@pytest.mark.parametrize("trainable_only", [True, False])
@pytest.mark.parametrize("layout", ["ruda", "pytorch"])
def test_adapters_that_have_no_place_are_named(base, trainable_only, layout, tmp_path):
    path, record = tmp_path / "adapter", base.map(nn.Lora(2)).into_record(trainable_only)
    SafetensorsRecorder(layout=layout).save(record, path)
    for model in (base, base.map(nn.Lora(2, targets="*.query"))):
        with pytest.warns(UserWarning, match=r"LoRA adapters.*model.map\(nn.Lora"):
            _ = model.load_partial(path)
    with pytest.warns(UserWarning, match="misshapen.*lora_"):
        _ = base.map(nn.Lora(3)).load_partial(path)
    with pytest.raises(RecorderError, match=r"model.map\(nn.Lora"):
        _ = base.load_record(load_any(path))


def test_mistakes_are_refused(base):
    with pytest.raises(ValueError, match=r"'\*.q_proj' matches no Linear.*mha.query"):
        base.map(nn.Lora(2, targets=["*.query", "*.q_proj"]))
    with pytest.raises(ValueError, match="already has an adapter"):
        base.map(nn.Lora(2)).map(nn.Lora(2))
