import functools

import numpy as np
import pytest

import ruda
from ruda import Module, Tensor, nn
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


class Tied(Module):
    """With both ways to write a head that is tied to the tokens."""

    def __init__(self, backend, **options):
        self.tokens = nn.Embedding(7, 4, backend=backend, **options)
        self.mix = nn.Linear(4, 4, backend=backend)

    def forward(self, ids):
        x = self.mix(self.tokens(ids))
        return self.tokens.project(x) + x.tanh() @ self.tokens.weight.value.T


def test_only_a_target_that_matches_no_linear_adapts_embeddings(backend):
    def adapted(targets):
        model = Tied(backend).map(nn.Lora(2, targets=targets))
        return [path for path in model.into_record(trainable_only=True) if path.endswith("a")]

    assert adapted("*") == ["mix.lora_a"]
    assert adapted("tok*") == ["tokens.lora_a"]
    assert adapted(["*", "tokens"]) == ["tokens.lora_a", "mix.lora_a"]
    with pytest.raises(ValueError, match="already has an adapter"):
        Tied(backend).map(nn.Lora(2, targets="tokens")).map(nn.Lora(2))


def test_an_embeddings_adapter_against_torch(torch, backend):
    model = scrambled(Tied(backend, padding_idx=1).map(nn.Lora(2, 3, targets="tokens")))
    ids, weights = np.array([[1, 5, 5], [0, 6, 1]]), normal(2, 3, 7)
    y = model(Tensor(ids, backend))
    grads = (y * weights).sum().backward()
    peer = {path: torch.tensor(x, requires_grad=True) for path, x in model.into_record().items()}
    a, b, base = (peer[f"tokens.{name}"] for name in ("lora_a", "lora_b", "weight"))
    looked_up = base[ids] + torch.nn.functional.embedding(torch.tensor(ids), a, 1) @ b * 1.5
    x = looked_up @ peer["mix.weight"] + peer["mix.bias"]
    expected = (x + x.tanh()) @ (base + a @ b * 1.5).T
    expected.backward(torch.tensor(weights))
    assert_close(y, expected.detach())
    assert_close(model.tokens.lora_a.value.grad(grads), a.grad)
    assert_close(model.tokens.lora_b.value.grad(grads), b.grad)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_tied_head_is_the_same_function_after_merging(backend, compiled, quantized):
    base = (
        Tied(backend, padding_idx=0).map(nn.Quantize())
        if quantized
        else Tied(backend, padding_idx=0)
    )
    model, ids = base.map(nn.Lora(2, targets=["tokens", "mix"])), Tensor([[1, 2, 0, 6]], backend)
    assert_close(model(ids), base(ids))

    @functools.partial(ruda.compile, enabled=compiled)
    def step(model, optim):
        loss = nn.cross_entropy(model(ids), ids)
        return optim.step(0.1, model, GradientsParams.from_grads(loss.backward(), model))

    optim = AdamW().init()
    for _ in range(3):
        model = step(model, optim)
    merged = model.map(nn.MergeLora())
    assert list(merged.into_record()) == ["tokens.weight", "mix.weight", "mix.bias"]
    assert (type(merged.tokens), merged.tokens.padding_idx) == (nn.Embedding, 0)
    assert_close(merged(ids), model(ids))
    assert (merged(ids) - base(ids)).abs().max() > 0.1
    for path, array in base.into_record().items():
        np.testing.assert_array_equal(model.into_record()[path], array)


def test_an_embeddings_adapter_has_pefts_names(backend):
    model = Tied(backend).map(nn.Lora(2, targets="tokens"))
    data = SafetensorsRecorder(layout="pytorch").dumps(model.into_record(trainable_only=True))
    tree = SafetensorsRecorder().loads(data)
    shapes = {name: entry["value"].shape for name, entry in tree["params"].items()}
    assert shapes == {"tokens.lora_embedding_A": (2, 7), "tokens.lora_embedding_B": (4, 2)}
    with pytest.warns(UserWarning, match="LoRA adapters"):
        _ = Tied(backend).load_partial(tree)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_adapters_stay_float32_on_a_half_precision_base(backend, dtype):
    base, ids = Tied(backend).astype(dtype), Tensor([[1, 2, 0, 6]], backend)
    model = base.map(nn.Lora(2, targets=["tokens", "mix"]))
    assert {x.dtype.name for x in model.into_record(trainable_only=True).values()} == {"float32"}
    assert_close(model(ids), base(ids), 0)
    optim, start = AdamW(weight_decay=0).init(), model.tokens.lora_b.value.numpy()
    for _ in range(2):
        grads = GradientsParams.from_grads(nn.cross_entropy(model(ids), ids).backward(), model)
        model = optim.step(1e-5, model, grads)
    assert 0 < np.abs(model.tokens.lora_b.value.numpy() - start).max() < 2e-5
    assert_close(model.map(nn.MergeLora())(ids), model(ids))


def test_a_run_with_half_precision_adapters_resumes_on_float32_ones(backend):
    """Version 0.1.0 gave an adapter the dtype of its weight."""
    base = nn.Linear(3, 3, backend=backend).astype("float16")
    x = Tensor(normal(2, 3), backend, "float16")

    def step(model, optim):
        return optim.step(0.01, model, GradientsParams.from_grads(model(x).backward(), model))

    old, optim = base.map(nn.Lora(2)).astype("float16"), AdamW().init()
    old = step(step(old, optim), optim)
    resumed = AdamW().init()
    model = TrainingRecord(old, optimizer=optim).restore(base.map(nn.Lora(2)), optimizer=resumed)
    assert_close(step(model, resumed)(x), step(old, optim)(x))


def test_an_adapted_embedding_does_not_take_its_own_sum_as_a_base(backend):
    layer = nn.Embedding(3, 2, backend=backend).map(nn.Lora(1))
    with pytest.raises(TypeError, match="a second time"):
        _ = layer.replace(weight=layer.weight)
