import pickle
import tracemalloc

import numpy as np
import pytest

import ruda
from ruda import Autocast, Autodiff, Module, Param, Tensor, nn
from ruda.kernel.cpu import buffers
from ruda.optim import AdamW, GradientsParams
from ruda.record import (
    BurnpackRecorder,
    BurnRecorder,
    MsgpackRecorder,
    RecorderError,
    SafetensorsRecorder,
)
from tests.kernel.test_bounds import held_after
from tests.oracles import assert_close, laid_out, normal


class Model(Module):
    def __init__(self, backend):
        self.tokens = nn.Embedding(11, 12, padding_idx=0, backend=backend)
        self.body = nn.TransformerEncoder(12, 20, 2, 1, dropout=0, gated=True, backend=backend)
        self.gru = nn.Gru(12, 12, backend=backend)

    def forward(self, ids):
        return self.tokens.project(self.gru(self.body(self.tokens(ids), causal=True))[0])


IDS = [[1, 0, 10, 4], [3, 3, 7, 2]]


def groups_of(matrix, size):
    return [matrix[at : at + size] for at in range(0, len(matrix), size)]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("bits", "size", "rows"), [(8, 64, 128), (4, 6, 15), (8, 5, 3), (4, 64, 7)]
)
@pytest.mark.parametrize("scale", [1.0, 3e-4])
def test_each_element_is_within_half_a_step_of_its_group(device, dtype, bits, size, rows, scale):
    matrix = Tensor(normal(rows, 9) * scale + scale * 3, device).astype(dtype)
    weight = nn.QuantizedWeight(matrix, bits, size)
    assert (weight.value.shape, weight.value.dtype) == (matrix.shape, matrix.dtype)
    levels = weight.astype("float64").value.numpy()
    for exact, rounded in zip(
        groups_of(matrix.astype("float64").numpy(), size), groups_of(levels, size)
    ):
        step = np.ptp(exact, axis=0) / (2**bits - 1)
        if matrix.dtype.itemsize == 2:  # whose steps are rounded up
            step = step * (1 + 2**-6) + 2**-23
        assert (np.abs(rounded - exact) <= step * 0.5001).all()
        assert all(len(set(column)) <= 2**bits for column in rounded.T)


def test_a_constant_group_is_exact(device):
    matrix = Tensor([[0.0, -3.3, 1e30]] * 5, device)
    assert_close(nn.QuantizedWeight(matrix, 4, 2).value, matrix, 0)


@pytest.mark.parametrize(("bits", "share"), [(8, 9 / 32), (4, 5 / 32)])
def test_the_size_in_memory(device, bits, share):
    layer = nn.Linear(128, 10, bias=False, backend=device).map(nn.Quantize(bits))
    assert sum(x.nbytes for x in layer.into_record().values()) == 128 * 10 * 4 * share


@pytest.mark.parametrize("bits", [8, 4])
def test_a_model_computes_with_the_rounded_weights(backend, bits):
    model, ids = Model(backend), Tensor(IDS, backend)
    quantized = model.map(nn.Quantize(bits, 8))
    rounded = quantized.map(nn.Dequantize())
    assert list(rounded.into_record()) == list(model.into_record())
    assert not any(
        x.ndim == 2 and "weight." not in path for path, x in quantized.into_record().items()
    )
    assert_close(quantized(ids), rounded(ids))
    assert_close(
        ruda.compile(lambda model, ids: model(ids))(quantized.valid(), ids.inner()), rounded(ids)
    )
    assert 0 < (quantized(ids) - model(ids)).abs().max() < 8 / 2**bits
    assert not quantized.tokens(Tensor([0], backend)).any()


@pytest.mark.parametrize("compiled", [False, True])
def test_adapters_train_as_on_the_rounded_weights(backend, compiled):
    quantized, ids = Model(backend).map(nn.Quantize(4, 8)), Tensor(IDS, backend)

    def step(model, optim, ids):
        loss = nn.cross_entropy(model(ids), ids)
        return optim.step(0.01, model, GradientsParams.from_grads(loss.backward(), model)), loss

    runs = []
    for base in (quantized, quantized.map(nn.Dequantize())):
        ruda.seed(1)
        model, optim = base.map(nn.Lora(2, targets=["body", "tokens"])), AdamW().init()
        run, losses = ruda.compile(step, enabled=compiled), []
        for _ in range(4):
            model, loss = run(model, optim, ids)
            losses.append(loss.item())
        runs.append(np.float32(losses))
    assert_close(*runs)
    assert runs[0][-1] < runs[0][0] - 0.05


def test_transforms_pass_through(device):
    layer = nn.Linear(10, 6, backend=device).map(nn.Quantize(4, 4))
    matrix, x = layer.weight.value, Tensor(normal(3, 10), device)
    assert_close(ruda.vmap(layer)(x), layer(x))
    assert_close(ruda.jvp(layer, (x,), (x * 2,))[1], x * 2 @ matrix)
    first = ruda.grad(lambda x: (layer(x) ** 2).sum())
    assert_close(ruda.grad(lambda x: first(x).sum())(x), x.ones_like() @ matrix @ matrix.T * 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_and_autocast_give_the_dtypes_of_a_plain_layer(device, dtype):
    for backend, kept in ((device, dtype), (Autodiff(Autocast(device, dtype)), "float32")):
        layer = nn.Linear(10, 6, backend=backend).astype(kept).map(nn.Quantize())
        x = Tensor(normal(3, 10), backend).astype(kept)
        assert layer(x).dtype.name == dtype
        assert_close(layer(x), layer.map(nn.Dequantize())(x))


@pytest.mark.parametrize(
    "recorder",
    [MsgpackRecorder(), SafetensorsRecorder(layout="pytorch"), BurnRecorder(), BurnpackRecorder()],
    ids=lambda recorder: type(recorder).__name__,
)
def test_it_saves_and_loads(backend, recorder, tmp_path):
    model, ids = Model(backend).map(nn.Quantize(4, 8)), Tensor(IDS, backend)
    model.save_file(path := tmp_path / "model", recorder)
    loaded = Model(backend).map(nn.Quantize(4, 8)).load_file(path)
    assert_close(loaded(ids), model(ids), 0)
    for other in (nn.Quantize(8, 8), nn.Quantize(4, 4), nn.Quantize(8, 4)):
        with pytest.raises(RecorderError, match=r"codes.*nn.Quantize"):
            _ = Model(backend).map(other).load_file(path)
    with pytest.raises(RecorderError, match=r"model.map\(nn.Quantize"):
        _ = Model(backend).load_file(path)


def test_it_pickles_and_moves(backend, second_device):
    model, ids = Model(backend).map(nn.Quantize()), Tensor(IDS, backend)
    assert_close(pickle.loads(pickle.dumps(model))(ids), model(ids), 0)
    moved = model.valid().to_device(second_device)
    assert_close(moved(Tensor(IDS, second_device)), model(ids))


def test_a_cache_has_the_dtype_of_the_floats(device):
    body = Model(device).map(nn.Quantize()).body
    x = Tensor(normal(1, 3, 12), device)
    assert_close(body.forward_cached(x, body.new_cache(1, 4))[0], body(x, causal=True))


def test_ties_stay_ties_and_a_shared_layer_is_found_by_any_path(backend):
    first, shared = nn.Linear(4, 4, backend=backend), nn.Linear(4, 4, backend=backend)
    model = nn.Sequential(first, first.clone().replace(weight=first.weight), shared, shared)
    quantized = model.map(nn.Quantize(targets=["0", "1", "3"]))
    assert len(quantized.named_params()) == 2 * 3 + 3
    assert isinstance(quantized[2].weight, nn.QuantizedWeight)
    assert len(quantized.map(nn.Dequantize()).named_params()) == 2 + 3


def test_an_adapted_model_keeps_its_adapters(backend):
    model = Model(backend).map(nn.Lora(2, targets=["*.query", "tokens"]))
    quantized = model.map(nn.Quantize())
    assert list(quantized.into_record(trainable_only=True)) == list(model.into_record(True))
    assert "tokens.weight.codes" in quantized.into_record()
    merged = quantized.map(nn.MergeLora())
    assert type(merged.body.layers[0].mha.query.weight) is Param
    assert list(merged.map(nn.Quantize()).into_record()) == list(
        Model(backend).map(nn.Quantize()).into_record()
    )


def test_mistakes_are_refused(backend):
    model = Model(backend)
    for settings, message in (
        ((3,), "bits"),
        ((4, 7), "even"),
        ((8, 0), "group_size"),
        ((8, 8, []), "empty"),
    ):
        with pytest.raises(ValueError, match=message):
            nn.Quantize(*settings)
    with pytest.raises(ValueError, match=r"'\*.mlp' matches no Linear or Embedding.*tokens"):
        model.map(nn.Quantize(targets="*.mlp"))
    with pytest.raises(ValueError, match="'tokens' already has 8 bits in groups of 64"):
        model.map(nn.Quantize()).map(nn.Quantize(4))
    for bad in (np.nan, np.inf):
        layer = nn.Linear(2, 1, backend=backend).replace(
            weight=Param(laid_out([[1.0], [bad]], backend))
        )
        with pytest.raises(ValueError, match=r"the weight of '0'.*NaN, infinity"):
            nn.Sequential(layer).map(nn.Quantize())
    quantized = model.map(nn.Quantize())
    with pytest.raises(IndexError, match="Embedding: index 11"):
        quantized(Tensor([[11]], backend)).numpy()
    with pytest.raises(ValueError, match=r"Linear: expected input of shape \(..., 12\)"):
        quantized.body.layers[0].mha.key(Tensor.ones((2, 16), backend))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_first_weights_give_the_same_codes_whenever_they_are_drawn(backend, dtype):
    records = []
    for is_drawn in (False, True):
        ruda.seed(3)
        model = Model(backend).astype(dtype)
        if is_drawn:
            model.into_record()
        records.append(model.map(nn.Quantize(4, 8)).into_record())
    for path, array in records[0].items():
        assert_close(array, records[1][path], 0)


def test_loading_a_quantized_model_draws_no_floats(tmp_path):
    def build():
        backend = Autodiff(ruda.NumpyBackend())
        table = nn.Embedding(2000, 512, padding_idx=0, backend=backend)
        model = nn.Sequential(table, nn.Linear(512, 2000, backend=backend))
        return model.map(nn.Quantize(4)).map(nn.Lora(1, targets=["0", "1"]))

    build().save_file(path := tmp_path / "model.ruda")
    buffers.give_back()
    tracemalloc.start()
    try:
        _ = build().load_file(path)
        assert tracemalloc.get_traced_memory()[1] < 2000 * 512 * 4
    finally:
        tracemalloc.stop()


def test_no_call_unfreezes_a_quantized_weight(backend):
    model = Model(backend).map(nn.Quantize()).map(nn.Lora(2, targets="*.query"))
    model = model.map(nn.MergeLora()).clone().astype("float64").require_grad()
    matrices = [path for path, x in model.into_record(trainable_only=True).items() if x.ndim > 1]
    assert matrices == ["body.layers.0.mha.query.weight"]
    floats = model.map(nn.Dequantize()).require_grad()
    assert all(param.is_trainable for _, param in floats.named_params())


def test_a_record_of_another_matrix_with_the_same_groups_warns(backend):
    def quantized(kind, *sizes, **options):
        return kind(*sizes, backend=backend, **options).map(nn.Quantize())

    with pytest.warns(UserWarning, match="saved with width=100, but the module has width=128"):
        _ = quantized(nn.Linear, 128, 4).load_record(quantized(nn.Linear, 100, 4).into_record())
    record = quantized(nn.Linear, 4, 4, bias=False).into_record()
    with pytest.warns(UserWarning, match="saved with axis=0"):
        _ = quantized(nn.Embedding, 4, 4).load_record(record)


def test_no_tape_keeps_the_matrix():
    backend = Autodiff(ruda.NumpyBackend())
    layer = nn.Linear(512, 512, backend=backend).map(nn.Quantize())
    x = Tensor(normal(40, 512), backend).require_grad()
    for function in (layer, lambda x: nn.linear(x, layer.weight, layer.bias)):
        function(x)
        kept = []
        assert held_after(lambda f=function, y=kept: y.append(f(x))) < 512 * 512 * 2
