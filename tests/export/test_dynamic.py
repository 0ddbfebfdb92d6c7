"""Python that computes with a dynamic size gives a graph that is right at all sizes, or none."""

import functools
import math
import types

import numpy as np
import pytest

import ruda
from ruda import Module, Tensor, nn, signal
from ruda.export import ExportError
from tests.export.helpers import Exported, Function
from tests.oracles import normal

BOTH = {0: {0: "batch", 1: "seq"}}
LIMIT, MODES = 300, ("reflect", "edge", "wrap")


def arange(size, x):
    return Tensor.arange(size, x.backend)


def padded_to_multiple(x):
    return x.pad([(0, 0), (0, -x.shape[1] % 8), (0, 0)]).reshape(len(x), -1, 8, 4).sum(2)


def sliding_window(x):
    n, scores = x.shape[1], x @ x.mT
    if n > 6:  # a shortcut, with the same result
        scores = ruda.where((arange(n, x)[:, None] - arange(n, x)).abs() < 6, scores, -math.inf)
    return nn.softmax(scores)


def without_rows(x):
    if x.shape[1] == 2:
        raise ValueError("seq must not be 2")
    return x / (x.shape[1] - 2)


def nested_scans(x):
    def row(total, line):
        last, sums = ruda.scan(lambda c, v: (c + v / len(line), c), total, line, reverse=True)
        return last.tanh(), sums

    return ruda.scan(row, x[0, 0], x)


def ratio_of_early_sizes(x):
    """As between the levels of a U-Net, with many other sizes before and after them."""
    parts = [x[:, ::step] for step in range(1, 16)]
    return sum(part.sum(1) for part in parts) * (parts[4].shape[1] / parts[5].shape[1])


FOLLOWED = {
    "a ratio of early sizes": ratio_of_early_sizes,
    "len": lambda x: x.reshape(len(x) * x.shape[1], -1) / len(x),
    "roots": lambda x: x / math.sqrt(x.shape[1]) + x * (len(x) * x.shape[1] * 4) ** -0.5,
    "logarithm": lambda x: x * math.log(x.shape[1]) - 1 / (x.shape[1] + 0.5),
    "ratios": lambda x: x * (x.shape[1] / (x.shape[1] + 1)) + len(x) / x.shape[1],
    "statistics": lambda x: (x.mean((0, 1)), x.var(1), x.std((0, 1, 2), ddof=1), x.std(1, ddof=1)),
    "size as a tensor": lambda x: x * (Tensor(len(x), x.backend) / x.shape[1]).cos(),
    "positions": lambda x: x + (arange(x.shape[1], x) / x.shape[1])[:, None],
    "triangle": lambda x: (x @ x.mT).tril(-1) + Tensor.eye(x.shape[1], x.backend),
    "ends": lambda x: (x[:, -1], x[0], x[:, 1:], x[:, :-1], x[:, ::-1], x[:, -2::-3]),
    "clamped slices": lambda x: (x[:, :5].flatten(1), x[:, -LIMIT:], x[:, 3:].sum(1)),
    "fractions": lambda x: (x[:, : x.shape[1] // 2], x[:, x.shape[1] * 2 // 3 :], x[:, 1::2]),
    "a large divisor": lambda x: x[:, : x.shape[1] // (len("frame") * 13)].sum(1),
    "a remainder of a clamped size": lambda x: (y := x[:, -70:])[:, y.shape[1] % 33 :],
    "a fraction of a fraction": lambda x: (y := x[:, ::6])[:, : y.shape[1] * 4 // 7 + 1],
    "a multiple": padded_to_multiple,
    "concat": lambda x: ruda.concat([x, x[:, :1], x * 2], 1).flip(1).flatten(0, 1),
    "lesser axis": lambda x: x[:, : len(x)],
    "order": lambda x: (x.sort(1), x.argmax(1), x.gather(x.argsort(0), 0), x.topk(1, 1)),
    "running": lambda x: (x.tanh().cumsum(1) / 10, x.tanh().cumprod(1), x.tanh().prod(1)),
    "update": lambda x: x.at[:, -1].set(0.0).at[::2].add(1.0),
    "products": lambda x: (x[:1] @ x.mT, ruda.einsum("bnd,cnd->bc", x / 10, x / 10)),
    "spectrum": lambda x: signal.rfft(x, axis=1, norm="forward"),
    "a spectrum of fixed size": lambda x: signal.rfft(x, n=16, axis=1),
    "padding": lambda x: [x.pad([(0, 0), (3, 2), (0, 0)], mode=mode) for mode in MODES],
    "roll": lambda x: ruda.array_api.roll(x, 5, axis=1),
    "a shortcut": sliding_window,
    "a size that is ruled out": without_rows,
    "nested scans": nested_scans,
    "vmap": ruda.vmap(lambda x: nn.softmax(x @ x.T).mean(0)),
    "grad": ruda.grad(lambda x: (nn.gelu(x[:, ::2]).mean(1) ** 2).sum()),
    "compile": ruda.compile(lambda x: x.mean(1).exp()),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_sizes_are_followed(name, device, tmp_path):
    exported = Exported(tmp_path, Function(FOLLOWED[name]), device, [normal(2, 7, 4)], BOTH)
    for shape in [(1, 1, 4), (3, 4, 4), (5, 22, 4), (1, 129, 4), (2, LIMIT + 9, 4)]:
        exported.check(normal(*shape))


@pytest.mark.parametrize("example", [(1, 1, 4), (4, 4, 4), (1, 4, 4), (16, 1, 4)], ids=str)
def test_sizes_of_the_example_that_coincide_do_not_mislead(example, device, tmp_path):
    def function(layer, x):
        y = layer(x, causal=True).reshape(len(x), -1, 2, 2)
        return y[:, :4].mean(1) / 4, y.flatten(1)

    module = Function(function, nn.MultiHeadAttention(4, 2, backend=device))
    exported = Exported(tmp_path, module, device, [normal(*example)], BOTH)
    for shape in [(1, 1, 4), (2, 3, 4), (7, 9, 4)]:
        exported.check(normal(*shape))


def test_a_module_that_takes_only_some_sizes(device, tmp_path):
    table = Tensor(normal(6, 32), device)

    def patches(table, x):
        x = x.reshape(len(x), -1, 32)
        return x + table[: x.shape[1]]

    exported = Exported(tmp_path, Function(patches, table), device, [normal(1, 64)], BOTH)
    for shape in [(2, 32), (3, 128), (1, 192)]:
        exported.check(normal(*shape))


def test_a_spectrogram_of_any_length(device, tmp_path):
    def function(x):
        spectrum = signal.stft(x, 64, 24, window=signal.hann_window(64, x.backend))
        return spectrum, signal.istft(*spectrum, 64, 24, window=signal.hann_window(64, x.backend))

    exported = Exported(tmp_path, Function(function), device, [normal(1, 200)], BOTH)
    for shape in [(2, 33), (1, 1001)]:
        exported.check(normal(*shape))


def test_a_decoding_step_with_its_cache(device, tmp_path):
    model = nn.TransformerEncoder(8, 16, 2, 1, backend=device)
    module = Function(lambda model, x, cache: model.forward_cached(x, cache), model)

    def arrays(batch, capacity):
        return ruda.trees.map_leaves(Tensor.numpy, model.new_cache(batch, capacity))

    axes = {0: {0: "batch", 1: "seq"}, 1: {0: "batch", 1: "capacity"}}
    exported = Exported(tmp_path, module, device, [normal(1, 1, 8), arrays(1, 4)], axes)
    cache = arrays(2, 9)
    for length in (5, 1, 2):
        exported.check(normal(2, length, 8), cache)
        cache = ruda.trees.with_leaves(cache, exported.run(normal(2, length, 8), cache)[1:])


def test_the_integers_of_ruda_itself_cost_no_traces(device, tmp_path):
    """The first weights are still undrawn at the first export, which also makes kernels."""
    model, sizes = nn.Linear(300, 300, backend=device).map(nn.Quantize()), set()

    def function(model, x):
        sizes.add(len(x))
        return model(x)

    def tried():
        sizes.clear()
        Exported(tmp_path, Function(function, model), device, [normal(2, 300)], {0: {0: "batch"}})
        return sorted(sizes)

    first = tried()
    assert len(first) < 50 and first == tried()


@pytest.mark.parametrize("to", [2, 1.5, 0.5, "size", "other input"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "corners"])
def test_upsampling_of_any_size(mode, to, device, tmp_path):
    def function(x, other):
        sizes = {"size": 12, "other input": other.shape[2]}
        target = {"size": sizes[to]} if to in sizes else {"scale_factor": to}
        if mode == "corners":
            return nn.Upsample(**target, mode="linear", align_corners=True)(x)
        return nn.Upsample(**target, mode=mode)(x)

    example, axes = [normal(1, 2, 4), normal(1, 1, 8)], {0: {2: "old"}, 1: {2: "new"}}
    exported = Exported(tmp_path, Function(function), device, example, axes)
    for old, new in [(2, 1), (3, 123), (12, 12), (37, 75), (301, 29)]:
        exported.check(normal(1, 2, old), normal(1, 1, new))


class Windowed(Module):
    def __init__(self):
        self.window = 143

    def forward(self, x):
        return -x if x.shape[1] == 2 * self.window + 1 else x


CONFIG, TABLE = types.SimpleNamespace(text=types.SimpleNamespace(limit=777)), {"limit": 555}
OTHER_OPS, LOOP = "applies other ops than at larger sizes", "as a Python loop"
REFUSED = {
    "threshold": (lambda x: x.exp() if x.shape[1] > LIMIT else x, OTHER_OPS),
    "paths that agree on short inputs": (
        lambda x: x[:, :200].sum(1) if x.shape[1] > LIMIT else x.sum(1),
        "seq = 300",
    ),
    "far threshold": (lambda x: x.exp() if x.size > 10**6 else x, OTHER_OPS),
    "one size": (lambda x: -x if x.shape[1] == 77 else x, "seq = 77"),
    "half of one size": (lambda x: -x if x[:, ::2].shape[1] == 50 else x, "seq = 100"),
    "a setting": (Windowed(), "seq = 287"),
    "a global object": (lambda x: -x if x.shape[1] == CONFIG.text.limit else x, "seq = 777"),
    "a global dict": (lambda x: -x if x.shape[1] == TABLE["limit"] else x, "seq = 555"),
    "one shape": (lambda x: -x if x.shape == (48, 70, 4) else x, "batch = 48, seq = 70"),
    "one square": (lambda x: -x if len(x) == x.shape[1] == 53 else x, "batch = 53, seq = 53"),
    "a square's area": (lambda x: -x if len(x) ** 2 == x.shape[1] ** 2 == 529 else x, "seq = 23"),
    "size 1": (lambda x: x * (2.0 if len(x) == 1 else 1.5), "no formula.*batch = 1"),
    "equal axes": (lambda x: -x if len(x) == x.shape[1] else x, OTHER_OPS),
    "a corner": (lambda x: -x if len(x) == 1 and x.shape[1] > 10**5 else x, "too large to check"),
    "odd sizes": (lambda x: -x if x.shape[1] % 2 else x, OTHER_OPS),
    "a number that jumps": (lambda x: x * (2.0 if x.shape[1] > 40 else 0.5), "no formula"),
    "another function": (lambda x: x * math.sin(x.shape[1]), "no formula"),
    "squeeze": (lambda x: x.squeeze(), "has shape"),
    "loop": (lambda x: ruda.stack([x[:, at] for at in range(x.shape[1])]), LOOP),
    "iteration": (lambda x: sum(x), LOOP),
    "chunks": (lambda x: sum(x[:, at : at + 50].sum(1) for at in range(0, x.shape[1], 50)), LOOP),
    "array": (lambda x: x + Tensor(np.arange(x.shape[1]), x.backend)[:, None], "Tensor.arange"),
    "fixed size": (lambda x: x.reshape(len(x), 28), "'seq' cannot change.*reshape"),
    "adaptive bins": (lambda x: nn.AdaptiveMaxPool1d(2)(x.mT), OTHER_OPS),
    "stride": (lambda x: nn.conv1d(x.mT, x[:1, :1].mT, stride=x.shape[1]), "fixed in ONNX"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_graph_cannot_follow_is_refused(name, device, tmp_path):
    function, cause = REFUSED[name]
    zeros = np.zeros((2, 7, 4), "float32")  # on which many paths agree
    with pytest.raises(ExportError, match=f"save_onnx: .*{cause}.*dynamic_axes"):
        Exported(tmp_path, Function(function), device, [zeros], BOTH)
    assert list(tmp_path.iterdir()) == []
    Exported(tmp_path, Function(function), device, [zeros]).check(normal(2, 7, 4))


def test_axes_that_must_be_equal_need_one_name(device, tmp_path):
    module, x = Function(lambda x, y: x + y), normal(3, 2)
    for axes in ({0: {0: "rows"}}, {0: {0: "rows"}, 1: {0: "others"}}):
        with pytest.raises(ExportError, match=r"'rows' cannot change.*the same name"):
            Exported(tmp_path, module, device, [x, x], axes)
    exported = Exported(tmp_path, module, device, [x, x], {0: {0: "rows"}, 1: {-2: "rows"}})
    exported.check(normal(5, 2), normal(5, 2, seed=1))


def test_a_refusal_names_the_line(device, tmp_path):
    def function(x):
        return x * math.cos(len(x))

    line = f"test_dynamic.py:{function.__code__.co_firstlineno + 1}"
    with pytest.raises(ExportError, match=line):
        Exported(tmp_path, Function(function), device, [normal(2, 3)], BOTH)


def test_a_tensor_in_a_cache_is_refused(device, tmp_path):
    ones = functools.cache(lambda size: Tensor.ones(size, device))
    with pytest.raises(ExportError, match="kept a tensor from one call for the next"):
        Exported(tmp_path, Function(lambda x: x + ones(len(x))), device, [normal(3)])
