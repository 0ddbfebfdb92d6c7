"""Every layer agrees with onnxruntime, at sizes other than the example's."""

from typing import Any, NamedTuple

import numpy as np
import pytest

from ruda import Module, Tensor, nn
from ruda.module import ModuleMapper
from ruda.module.visitors import named_modules
from tests.export.helpers import Exported, Function
from tests.oracles import normal

NOT_EXPORTABLE: set[str] = set()
SIZES = [
    {"batch": 2, "n": 8, "m": 6},  # the example's
    {"batch": 1, "n": 5, "m": 11},
    {"batch": 3, "n": 23, "m": 5},
]


class Floats(tuple):
    """A shape, with names for its dynamic axes."""

    def values(self, shape, seed):
        return normal(*shape, seed=seed)


class Ids(Floats):
    def values(self, shape, seed):
        return np.random.RandomState(seed).randint(10, size=shape)


class Mask(Floats):
    def values(self, shape, seed):
        return normal(*shape, seed=seed) > -0.3


class Case(NamedTuple):
    make: Any  # of the backend
    inputs: list
    operators: str  # some that the graph must have


CASES = {}


def case(name, make, *inputs, has=""):
    shapes = [x if isinstance(x, Floats) else Floats(x) for x in inputs]
    CASES[name] = Case(make, shapes, has)


def layer(name, *arguments, x, has="", **settings):
    """The case of the layer whose name is the first word of `name`."""
    kind = getattr(nn, name.split()[0])
    needs_backend = "backend" in (getattr(kind.__init__, "__annotations__", {}))
    case(
        name,
        lambda b: kind(*arguments, **settings, **({"backend": b} if needs_backend else {})),
        x,
        has=has,
    )


SEQUENCE = "batch", "n", 8
SPACES = {1: ("batch", 4, "n"), 2: ("batch", 4, "n", "m"), 3: ("batch", 4, 5, "n", 6)}

for rank, x in SPACES.items():
    layer(f"Conv{rank}d", 4, 6, 3, stride=2, padding=1, groups=2, x=x, has="Conv")
    layer(f"ConvTranspose{rank}d", 4, 6, 3, 2, 1, 1, x=x, has="ConvTranspose")
    layer(f"MaxPool{rank}d", 3, 2, 1, x=x, has="MaxPool")
    layer(f"AvgPool{rank}d", 3, 2, 1, x=x, has="AveragePool")
    layer(f"AdaptiveAvgPool{rank}d", 1, x=x)
    layer(f"AdaptiveMaxPool{rank}d", 1, x=x)
LINE, PLANE, FIXED_PLANE = SPACES[1], SPACES[2], ("batch", 4, 7, 5)
layer("Conv1d same", 4, 2, 5, stride=3, padding="same", x=LINE)
layer("Conv1d same with a long stride", 4, 2, 20, stride=16, padding="same", x=LINE)
layer("Conv1d causal", 4, 4, 3, padding="causal", dilation=2, groups=4, bias=False, x=LINE)
layer("ConvTranspose1d grouped", 4, 6, 2, 3, "same", groups=2, x=LINE)
layer("MaxPool1d ceil_mode", 3, 3, ceil_mode=True, x=LINE)
POOLS = *[nn.MaxPool2d(3, 2, ceil_mode=True)] * 2, nn.AvgPool2d(2, 2, "same", False)
layer("Sequential pools that pad some sizes", *POOLS, x=PLANE)
layer("MaxPool1d dilated", 2, 1, 1, 2, x=LINE)
layer("MaxPool2d indices", 3, 2, 1, return_indices=True, x=PLANE)
layer("AvgPool1d uncounted", 3, 2, 1, False, ceil_mode=True, x=LINE)
layer("AvgPool1d same", 2, 2, "same", x=LINE)
layer("AdaptiveAvgPool2d bins", (3, 2), x=FIXED_PLANE)
layer("AdaptiveMaxPool2d indices", (3, 2), return_indices=True, x=FIXED_PLANE)
layer("Unfold", 3, stride=2, padding=1, x=PLANE)
layer("Upsample", scale_factor=2, x=PLANE)
for mode in ("nearest", "bilinear", "bicubic"):
    layer(f"Upsample {mode}", size=(9, 4), mode=mode, x=FIXED_PLANE)

layer("BatchNorm", 4, x=PLANE)
layer("GroupNorm", 2, 4, x=PLANE, has="InstanceNormalization")
layer("GroupNorm of rows", 2, 4, x=("batch", 4))
layer("InstanceNorm", 4, affine=False, x=LINE, has="InstanceNormalization")
layer("LayerNorm", 8, x=SEQUENCE, has="LayerNormalization")
layer("RmsNorm", 8, x=SEQUENCE, has="RMSNormalization")
layer("LocalResponseNorm", 3, 0.5, x=PLANE)

layer("Linear", 8, 3, x=SEQUENCE, has="MatMul")
layer("Linear of rows", 8, 3, x=("batch", 8), has="Gemm")
layer("Embedding", 10, 4, x=Ids(("batch", "n")), has="Gather")
layer("Embedding sparse", 10, 4, sparse=True, padding_idx=0, x=Ids(("batch", "n")))
layer("Flatten", x=PLANE)
layer("Relu", x=SEQUENCE, has="Relu")
layer("Gelu", x=SEQUENCE, has="Gelu")
layer("Gelu approximate", True, x=SEQUENCE, has="Gelu")
layer("PRelu", 4, x=LINE)
layer("Dropout", x=SEQUENCE)
layer("ChannelDropout", x=LINE)
layer("GaussianNoise", 1.0, x=SEQUENCE)
layer("Sequential", nn.Relu(), nn.softmax, nn.log_softmax, x=SEQUENCE, has="Softmax LogSoftmax")
layer("PositionalEncoding", 8, x=SEQUENCE)
layer("RotaryEncoding", 8, x=SEQUENCE)
layer("RotaryEncoding halves", 8, interleaved=False, x=SEQUENCE)
layer("PositionWiseFeedForward", 8, 16, x=SEQUENCE)
layer("GatedFeedForward", 8, 16, x=SEQUENCE)
layer("SwiGlu", 8, 6, x=SEQUENCE)

for name in ("Rnn", "Lstm", "Gru", "BiRnn", "BiLstm", "BiGru"):
    layer(name, 8, 3, x=SEQUENCE, has="Scan")
case(
    "Lstm reversed, with a state and a mask",
    lambda b: Function(
        lambda lstm, x, hidden, cell, mask: lstm(x, (hidden, cell), mask=mask),
        nn.Lstm(8, 3, reverse=True, backend=b),
    ),
    *(SEQUENCE, ("batch", 3), ("batch", 3), Mask(("batch", "n"))),
)


def attending(name, call, *inputs, **settings):
    def make(b):
        return Function(call, nn.MultiHeadAttention(8, 4, backend=b, **settings))

    case(f"MultiHeadAttention {name}", make, SEQUENCE, *inputs)


MEMORY = "batch", "m", 8
layer("MultiHeadAttention", 8, 2, x=SEQUENCE, has="Attention")
attending("causal", lambda f, x: f(x, causal=True), n_kv_heads=2, rotary=nn.RotaryEncoding(2))
attending("causal across", lambda f, x, y: f(x, y, causal=True), MEMORY, n_kv_heads=1)
attending("padded", lambda f, x, mask: f(x, mask=mask[:, None, None]), Mask(("batch", "n")))
attending("masked", lambda f, x, mask: f(x, mask=mask, causal=True), Mask(("n", "n")))
attending("biased", lambda f, x, y, bias: f(x, y, mask=bias), MEMORY, (1, 4, "n", "m"))
attending("weights", lambda f, x: f(x, causal=True, return_weights=True))
layer("TransformerEncoder", 8, 16, 2, 2, x=SEQUENCE, has="Attention LayerNormalization")
case(
    "TransformerDecoder",
    lambda b: nn.TransformerDecoder(8, 16, 2, 1, backend=b),
    *(SEQUENCE, MEMORY),
    has="Attention",
)


def mapped(name, mapper, kind, *arguments, x):
    def make(b):
        model = nn.Sequential(kind(*arguments, backend=b)).map(mapper)
        assert name.split()[0] in [type(x).__name__ for _, x in named_modules(model)]
        return model

    case(name, make, x)


mapped("LoraLinear", nn.Lora(2), nn.Linear, 8, 3, x=SEQUENCE)
mapped("LoraEmbedding", nn.Lora(2, targets="0"), nn.Embedding, 10, 4, x=Ids(("batch", "n")))
for bits in (8, 4):
    quantize = nn.Quantize(bits, group_size=6)
    mapped(f"QuantizedWeight of {bits} bits", quantize, nn.Linear, 8, 3, x=SEQUENCE)
    mapped(f"QuantizedWeight rows of {bits} bits", quantize, nn.Embedding, 10, 8, x=Ids(("n",)))


class _Shaken(ModuleMapper):
    """So that no weight is all zeros or all ones."""

    def map_float(self, param):
        return param.map(lambda x: x + Tensor(normal(*x.shape), x.backend, x.dtype) * 0.2)

    def map_state(self, state):
        return state.map(lambda x: x + Tensor(normal(*x.shape), x.backend, x.dtype).abs())


@pytest.mark.parametrize("name", CASES)
def test_a_layer_agrees_at_other_sizes(name, backend, tmp_path):
    make, inputs, operators = CASES[name]
    examples = [
        [x.values([sizes.get(n, n) for n in x], seed) for seed, x in enumerate(inputs)]
        for sizes in SIZES
    ]
    axes = {i: {at: n for at, n in enumerate(x) if type(n) is str} for i, x in enumerate(inputs)}
    exported = Exported(tmp_path, make(backend).map(_Shaken()), backend.inner, examples[0], axes)
    assert set(operators.split()) <= set(exported.operators)
    for arrays in examples:
        exported.check(*arrays)


def test_every_layer_is_listed():
    kinds = (getattr(nn, name) for name in nn.__all__)
    layers = {x.__name__ for x in kinds if isinstance(x, type) and issubclass(x, Module)}
    assert layers - {name.split()[0] for name in CASES} == NOT_EXPORTABLE
