"""Bad settings and inputs get an error that names the layer and the values."""

import functools
import re

import pytest

from ruda import Tensor, nn

INPUTS = [
    ("Linear", (3, 2), (4, 5), "(..., 3)"),
    ("Linear", (3, 2), (), "(..., 3)"),
    ("Conv1d", (3, 2, 3), (3, 8), "(batch, 3, length)"),
    ("Conv2d", (3, 2, 3), (1, 8, 8, 3), "(batch, 3, height, width)"),
    ("Conv2d", (3, 2, 3), (1, 3, 8, 2), "(3, 3)"),
    ("ConvTranspose2d", (3, 2, 3), (1, 2, 8, 8), "(batch, 3, height, width)"),
    ("ConvTranspose1d", (3, 2, 1, 1, 2), (1, 3, 2), "(1, 2, -2)"),
    ("BatchNorm", (3,), (4, 2, 5), "(batch, 3, ...)"),
    ("BatchNorm", (3,), (1, 3), "more than one value"),
    ("LayerNorm", (3,), (3, 1), "(..., 3)"),
    ("RmsNorm", (3,), (), "(..., 3)"),
    ("GroupNorm", (2, 4), (4,), "(batch, 4, ...)"),
    ("InstanceNorm", (4,), (2, 4), "(batch, 4, length, ...)"),
    ("PRelu", (3,), (3, 2), "(batch, 3, ...)"),
    ("MultiHeadAttention", (4, 2), (3, 4), "(batch, seq, 4)"),
    ("TransformerEncoder", (4, 4, 2, 1), (1, 3, 5), "(batch, seq, 4)"),
    ("PositionWiseFeedForward", (4, 2), (3, 5), "(..., 4)"),
    ("SwiGlu", (4, 2), (3, 5), "(..., 4)"),
    ("Lstm", (4, 2), (3, 4), "(batch, seq, 4)"),
    ("BiGru", (4, 2), (1, 3, 2), "(batch, seq, 4)"),
    ("MaxPool2d", (2,), (3, 4, 4), "(batch, channels, height, width)"),
    ("AvgPool1d", (5,), (1, 1, 4), "(5,)"),
    ("AdaptiveAvgPool2d", (2,), (1, 1, 0, 3), "(2, 2)"),
    ("Upsample", ((2, 2),), (1, 1, 3), "(batch, channels, length, length)"),
    ("RotaryEncoding", (4,), (3, 2), "(..., seq, 4)"),
    ("Conv3d", (3, 2, 1), (3, 2, 2, 2), "(batch, 3, depth, height, width)"),
    ("Conv1d", (3, 2, 3, 2, "same"), (1, 3, 0), "too small"),
    ("Unfold", (3,), (1, 1, 4, 2), "(3, 3)"),
    ("ChannelDropout", (), (2, 4), "(batch, channels, length, ...)"),
    ("LocalResponseNorm", (3,), (2, 4), "(batch, channels, length, ...)"),
]


def constructor(name, backend):
    has_tensors = not re.search(
        "Pool|Upsample|Encoding|Dropout|Sequential|Lora|Unfold|Noise|Local", name
    )
    return functools.partial(getattr(nn, name), **{"backend": backend} if has_tensors else {})


@pytest.mark.parametrize(("name", "settings", "shape", "expected"), INPUTS)
def test_a_wrong_input_names_the_layer_and_both_shapes(backend, name, settings, shape, expected):
    layer, x = constructor(name, backend)(*settings), Tensor.zeros(shape, backend)
    with pytest.raises(ValueError, match=f"^{name}: ") as caught:
        layer(x)
    assert expected in str(caught.value) and str(shape) in str(caught.value)
    with pytest.raises(TypeError, match=f"^{name}: expected a Tensor, got ndarray"):
        layer(x.numpy())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Linear", (0, 2), "d_input must be at least 1, got 0"),
        ("Linear", (2, 2.5), "d_output must be an integer, got 2.5"),
        ("Embedding", (3, -1), "d must be at least 1"),
        ("Dropout", (1.5,), "p must be finite and in [0, 1], got 1.5"),
        ("Conv2d", (3, 4, (1, 2, 3)), "kernel_size must be one integer or 2"),
        ("Conv2d", (3, 4, 3, 1, 0, 1, 2), "groups = 2 must divide c_in = 3"),
        ("Conv2d", (3, 4, 3, 1, (1, 2, 3)), "for each of 2 axes, got (1, 2, 3)"),
        ("Conv2d", (3, 4, 3, 1, (1, (2, -1))), "padding must be at least 0, got -1"),
        ("ConvTranspose1d", (3, 4, 3, 2, "same", 1), "padding_out must be 0"),
        ("AvgPool1d", (3, 1, (3, 0)), "or all of it on one"),
        ("GaussianNoise", (-1,), "std must be finite"),
        ("ChannelDropout", (2,), "p must be finite and in [0, 1]"),
        ("LocalResponseNorm", (0,), "size must be at least 1"),
        ("Conv1d", (3, 4, 3, 1, "full"), "got 'full'"),
        ("ConvTranspose1d", (3, 4, 3, 2, 0, 2), "padding_out 2 must be below"),
        ("MaxPool2d", (2, 2, 2), "more than half the kernel"),
        ("GroupNorm", (3, 4), "groups = 3 must divide c = 4"),
        ("LayerNorm", (3, float("nan")), "epsilon must be finite"),
        ("MultiHeadAttention", (5, 2), "n_heads = 2 must divide d_model = 5"),
        ("RotaryEncoding", (3,), "must be even"),
        ("Upsample", (2, 2), "size or scale_factor"),
        ("Sequential", (nn.Relu,), "pass layers or functions"),
        ("Sequential", ([],), "pass layers or functions"),
        ("Lora", (0,), "rank must be at least 1"),
    ],
)
def test_bad_settings(backend, name, settings, message):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: .*{re.escape(message)}"):
        constructor(name, backend)(*settings)


@pytest.mark.parametrize("wrong", [5, -1])
@pytest.mark.parametrize("count", [1, 1100])
def test_an_index_out_of_range(backend, wrong, count):
    indices = Tensor([0] * count + [wrong], backend)
    with pytest.raises(IndexError, match=f"Embedding: index {wrong} is out of range for size 5"):
        nn.Embedding(5, 2, backend=backend)(indices).numpy()
    with pytest.raises(IndexError, match=f"cross_entropy: index {wrong} is out of range"):
        nn.cross_entropy(Tensor.zeros((count + 1, 5), backend), indices).item()


@pytest.mark.parametrize(
    "name", ["mse_loss", "l1_loss", "huber_loss", "kl_div_loss", "binary_cross_entropy_with_logits"]
)
def test_losses_never_broadcast(backend, name):
    column = Tensor.zeros((3, 1), backend)
    with pytest.raises(ValueError, match=rf"{name}: .*\(3, 1\).*\(3,\)"):
        getattr(nn, name)(column, column[:, 0])
    with pytest.raises(ValueError, match=f"{name}: reduction .*'average'"):
        getattr(nn, name)(column, column, reduction="average")


def test_bad_arguments_of_functions(backend):
    x, targets = Tensor.zeros((2, 3, 4, 5), backend), Tensor.zeros((2, 4, 5), backend, int)
    lstm = nn.Lstm(5, 2, backend=backend)
    calls = {
        r"cross_entropy: .*classes last.*\(2, 3, 4\).*\(2, 4, 5\)": lambda: nn.cross_entropy(
            x, targets
        ),
        r"cross_entropy: .*weights of shape \(5\), got \(2,\)": lambda: nn.cross_entropy(
            x, x, weights=[1, 2]
        ),
        "Embedding: indices must be integers": lambda: nn.Embedding(2, 2, backend=backend)(x),
        r"attention: q \(2, 3, 4, 5\), k \(2, 3, 4, 4\)": lambda: nn.attention(x, x[..., 1:], x),
        r"attention: a mask of shape \(2, 4\)": lambda: nn.attention(x, x, x, x[:, 0, :, 0]),
        "attention: a mask is bool": lambda: nn.attention(x, x, x, targets),
        r"Lstm: the state is \(hidden, cell\)": lambda: lstm(x[0], x),
        r"Lstm: expected a state of shape \(3, 2\)": lambda: lstm(x[0], (x, x)),
        "Lstm: the mask must be bool": lambda: lstm(x[0], mask=x[0, ..., 0]),
        "Lstm: cell_activation must be, say": lambda: nn.Lstm(
            1, 1, cell_activation=nn.Relu, backend=backend
        ),
        r"linear: .*weight of shape \(d_input, d_output\)": lambda: nn.linear(x, x),
        r"linear: .*bias of shape \(5\), got \(1,\)": lambda: nn.linear(x, x[0, 0], x[0, 0, 0, :1]),
        r"linear: .*\(\.\.\., 4\).*the weight has shape": lambda: nn.linear(x, x[0, 0]),
        r"conv1d: .*weight of shape \(c_out, c_in / groups, length\)": lambda: nn.conv1d(x[0], x),
        "conv2d: the weight is empty": lambda: nn.conv2d(x, x[:0]),
        "conv2d: groups = 3 must divide c_out = 2": lambda: nn.conv2d(x, x, groups=3),
        r"conv2d: .*input of shape \(batch, 6, ": lambda: nn.conv2d(x, x, groups=2),
        r"conv2d: .*bias of shape \(2\)": lambda: nn.conv2d(x, x, x[0, 0, 0]),
        "conv2d: stride must be at least 1": lambda: nn.conv2d(x, x, None, 0),
        "conv2d: expected a Tensor, got NoneType": lambda: nn.conv2d(x, None),
        r"conv_transpose2d: .*bias of shape \(3\)": lambda: nn.conv_transpose2d(
            x, x, x[:, 0, 0, 0]
        ),
        r"conv_transpose2d: .*input of shape \(batch, 2, ": lambda: nn.conv_transpose2d(x, x),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_an_input_on_another_device(backend, second_device):
    with pytest.raises(ValueError, match=r"Linear: tensors are on .* move one with to_device"):
        nn.Linear(2, 2, backend=backend)(Tensor.zeros(2, second_device))


def test_a_mask_of_three_axes_is_not_taken_for_one_mask_a_head(backend):
    x = Tensor.zeros((2, 4, 4), backend)
    with pytest.raises(ValueError, match="could be the batch or the heads"):
        nn.MultiHeadAttention(4, 2, backend=backend)(x, mask=x == 0)
