"""Layers to and from the files of PyTorch and Burn."""

import os
from pathlib import Path

import msgpack
import numpy as np
import pytest

from ruda import Module, Param, Tensor, nn
from ruda.module import ForeignLayout
from ruda.record import BurnRecorder, RecorderError, SafetensorsRecorder
from tests.nn.helpers import TOLERANCE, scrambled
from tests.oracles import assert_close, normal


class Bundle(Module):
    def __init__(self, **fields):
        vars(self).update(fields)


def test_a_pytorch_model_loads_and_is_written_back(torch, backend, tmp_path):
    files, path = pytest.importorskip("safetensors.torch"), tmp_path / "model.safetensors"

    def network(home, batch_norm, prelu, **options):
        return home.Sequential(
            home.Embedding(5, 4, **options),
            home.Conv1d(3, 3, 1, **options),
            batch_norm(3, **options),
            home.Dropout(0.1),
            prelu(3, **options),
            home.Sequential(home.Linear(4, 4, **options), home.LayerNorm(4, **options)),
        )

    torch.manual_seed(0)
    peer, x = network(torch.nn, torch.nn.BatchNorm1d, torch.nn.PReLU), np.array([[0, 4, 2]])
    peer(torch.tensor(x))  # moves the running statistics
    files.save_file(peer.state_dict(), path, {"format": "pt"})
    model = network(nn, nn.BatchNorm, nn.PRelu, backend=backend).load_file(path)
    for _ in range(2):
        y = model.valid()(Tensor(x, backend.inner))
        assert_close(y, peer.eval()(torch.tensor(x)).detach(), TOLERANCE)
        model = scrambled(model)
        model.save_file(path, SafetensorsRecorder(layout="pytorch"))
        peer.load_state_dict(files.load_file(path))


def test_a_square_weight_is_transposed_and_gamma_scale_keeps_its_name(backend, tmp_path):
    files, path = pytest.importorskip("safetensors.numpy"), tmp_path / "model.safetensors"
    arrays = {"fc.weight": [[1, 2], [3, 4]], "norm.gamma": [5, 6], "gamma_scale": [7]}
    files.save_file({name: np.float32(value) for name, value in arrays.items()}, path)
    model = Bundle(
        fc=nn.Linear(2, 2, bias=False, backend=backend),
        norm=nn.RmsNorm(2, backend=backend),
        gamma_scale=Param(Tensor([0.0], backend)),
    ).load_file(path, SafetensorsRecorder(layout="pytorch", rename={"gamma": "weight"}))
    assert model.fc(Tensor([1.0, 0.0], backend)).tolist() == [1, 3]
    assert (model.norm.gamma.value.tolist(), model.gamma_scale.value.tolist()) == ([5, 6], [7])


@pytest.mark.filterwarnings("error")
def test_a_square_linear_of_unknown_layout_warns(backend, tmp_path):
    files, path = pytest.importorskip("safetensors.numpy"), tmp_path / "model.safetensors"
    layer, weight = nn.Linear(2, 2, bias=False, backend=backend), np.float32([[1, 2], [3, 4]])
    files.save_file({"weight": weight}, path)  # as safetensors.torch.save_model: no metadata
    with pytest.warns(UserWarning, match=r"\['weight'\] are square.*layout=\"pytorch\"") as caught:
        _ = layer.load_file(path)
    assert [warning.filename for warning in caught] == [__file__]
    for layout, expected in {"ruda": weight, "pytorch": weight.T}.items():
        assert_close(
            layer.load_file(path, SafetensorsRecorder(layout=layout)).weight.value, expected
        )
    layer.save_file(path, SafetensorsRecorder())
    assert_close(layer.load_file(path).weight.value, layer.weight.value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "recorder"), [("m.safetensors", SafetensorsRecorder), ("m.MPK", BurnRecorder)]
)
def test_the_ending_of_another_format_warns_without_its_recorder(backend, tmp_path, name, recorder):
    layer = nn.Linear(2, 3, backend=backend)
    with pytest.warns(UserWarning, match=rf"ruda's format.*{recorder.__name__}\(\)") as caught:
        layer.save_file(tmp_path / name)
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(layer.load_file(tmp_path / name).weight.value, layer.weight.value)
    layer.save_file(tmp_path / name, recorder())
    layer.save_file(tmp_path / "m.ruda")


@pytest.mark.filterwarnings("error")
def test_a_record_that_is_refused_does_not_warn_too(backend):
    layer = nn.Linear(2, 3, backend=backend)
    with pytest.raises(RecorderError, match="does not fit"):
        _ = Bundle(fc=layer).load_record(layer.into_record())


def test_another_linear_of_unknown_layout_names_the_option(backend, tmp_path):
    files, path = pytest.importorskip("safetensors.numpy"), tmp_path / "model.safetensors"
    files.save_file({"weight": np.ones((3, 2)), "bias": np.ones(3)}, path)
    with pytest.raises(RecorderError, match='layout="pytorch"'):
        _ = nn.Linear(2, 3, backend=backend).load_file(path)


def test_what_selects_nothing_warns(backend):
    class Misspelt(nn.Linear):
        def foreign_layout(self, layout):
            return ForeignLayout(transpose=["weights"])

    layer = Misspelt(2, 2, backend=backend)
    with pytest.warns(UserWarning, match="Misspelt.*'weights', which is not a field"):
        layer.into_record().to_foreign_tree("pytorch")
    with pytest.warns(UserWarning, match="no parameter is trainable"):
        layer.no_grad().into_record(trainable_only=True)
    with pytest.warns(UserWarning, match="nothing of the record fits Bundle.*fc.weight"):
        _ = Bundle(fc=layer).load_partial(layer.into_record())


def burn_item(model):
    return msgpack.unpackb(BurnRecorder().dumps(model.into_record()))["item"]


def test_layers_have_burns_fields(backend):
    def build():
        return Bundle(
            conv=nn.Conv2d(1, 1, 1, bias=False, backend=backend),
            lstm=nn.BiLstm(1, 1, backend=backend),
            gru=nn.Gru(1, 1, backend=backend),
            encoder=nn.TransformerEncoder(2, 1, 1, 1, backend=backend),
            decoder=nn.TransformerDecoder(2, 1, 1, 1, norm_first=True, backend=backend),
        )

    def fields(item):
        return " ".join(sorted(name for name, value in item.items() if value is not None))

    model = scrambled(build())
    item = burn_item(model)
    assert item["conv"]["bias"] is None and item["conv"]["stride"] == [None, None]
    assert fields(item["lstm"]) == "forward reverse"
    assert fields(item["lstm"]["forward"]) == (
        "cell_activation cell_gate forget_gate gate_activation hidden_activation input_gate "
        "output_gate"
    )
    assert fields(item["gru"]) == (
        "gate_activation hidden_activation new_gate reset_gate update_gate"
    )
    assert fields(item["gru"]["new_gate"]) == "hidden_transform input_transform"
    (encoder,), (decoder,) = item["encoder"]["layers"], item["decoder"]["layers"]
    assert fields(encoder) == "mha norm_1 norm_2 pwff"
    assert fields(encoder["mha"]) == "key output query value"
    assert fields(encoder["pwff"]) == "linear_inner linear_outer"
    assert fields(decoder) == "cross_attn norm_1 norm_2 norm_3 pwff self_attn"
    # With norm_first, Burn applies norm_3 before self-attention, and then norm_1 and norm_2.
    for ours, burns in ("13", "21", "32"):
        gamma = getattr(model.decoder.layers[0], f"norm_{ours}").gamma
        assert decoder[f"norm_{burns}"]["gamma"]["id"] == str(gamma.id)
    loaded = build().load_record(BurnRecorder().loads(BurnRecorder().dumps(model.into_record())))
    assert burn_item(loaded) == item
    x = Tensor(normal(1, 3, 1), backend)
    assert_close(loaded.lstm(x)[0], model.lstm(x)[0])


def test_a_model_written_by_burn_loads_with_its_ids_and_values(backend):
    if "RUDA_REFERENCE_DATA" not in os.environ:
        pytest.skip("set RUDA_REFERENCE_DATA to a folder that has burn_modern_lstm.mpk")
    path = Path(os.environ["RUDA_REFERENCE_DATA"], "burn_modern_lstm.mpk")

    def cell(d_input):
        sizes = {"norm_x": 128, "norm_h": 32, "norm_c": 32}
        return Bundle(
            weight_ih=nn.Linear(d_input, 128, backend=backend),
            weight_hh=nn.Linear(32, 128, backend=backend),
            dropout=nn.Dropout(0.1),
            **{name: nn.LayerNorm(size, backend=backend) for name, size in sizes.items()},
        )

    ways = {name: Bundle(layers=[cell(1), cell(32)]) for name in ("stacked_lstm", "reverse_lstm")}
    params = Bundle(fc=nn.Linear(64, 1, backend=backend), **ways).load_file(path).named_params()
    assert len(params) == 42
    root = msgpack.unpackb(path.read_bytes().rstrip(b"\n"))["item"]
    for name, param in params:
        item = root
        for key in name.split("."):
            item = item[int(key) if key.isdigit() else key]
        values = np.frombuffer(item["param"]["bytes"], "<f2").reshape(item["param"]["shape"])
        assert (str(param.id), param.value.tolist()) == (item["id"], values.tolist())
