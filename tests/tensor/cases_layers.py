"""The functions of `ruda.nn` that layers with weights call, and the layers without weights."""

import math

from ruda import concat, nn
from ruda.tensor.composites.quantized import QUANTIZED_PRODUCT
from ruda.tensor.dispatch import apply
from tests.oracles import normal
from tests.tensor.drawing import Call, case, shape_of


def draw_padding(draw, size):
    """For each axis a number, a pair or a word, which leaves no window wholly in the padding."""
    padding = []
    for k in size:
        before = draw.integer(0, k - 1)
        pair = before, draw.integer(0, min(k - before, k - 1))
        padding.append(draw.pick(draw.integer(0, k // 2), pair, "same", "causal"))
    return padding


def padded(t, x, size, stride, padding, dilation, value=0.0):
    """PyTorch's `x` with a padding that its layers do not have."""
    widths = []
    for n, k, step, ends, gap in zip(x.shape[2:], size, stride, padding, dilation):
        total = max((math.ceil(n / step) - 1) * step + gap * (k - 1) + 1 - n, 0)
        words = {"same": (total // 2, total - total // 2), "causal": (gap * (k - 1), 0)}
        widths[:0] = words.get(ends, (ends, ends) if type(ends) is int else ends)
    return t.nn.functional.pad(x, widths, value=value)


def draw_window(draw, rank):
    """The size, stride, padding and dilation, and a space with room for them."""
    size, stride, dilation = (draw.integers(1, most, rank) for most in (5 - max(rank, 2), 3, 2))
    space = [gap * (k - 1) + draw.integer(1, 4 - rank) for k, gap in zip(size, dilation)]
    return (size, stride, draw_padding(draw, size), dilation), space


@case
def linear(draw):
    d_input, d_output = draw.integers(1, 4, 2)
    shapes = [(*shape_of(draw, max_dims=2), d_input), (d_input, d_output), (d_output,)]
    return Call(
        nn.linear,
        lambda t, x, weight, bias=None: t.nn.functional.linear(x, weight.T, bias),
        [normal(*shape, seed=at) for at, shape in enumerate(shapes[: draw.integer(2, 3)])],
    )


@case
def quantized_product(draw):
    (rows, groups, run), bits, by_rows = draw.integers(1, 3, 3), draw.pick(4, 8), draw.flag()
    width = draw.integer(1, groups * run * 8 // bits)

    def theirs(t, x, codes, scales, offsets):
        levels = codes if bits == 8 else t.cat([codes % 16, codes // 16], -1)
        matrix = (levels * scales[..., None] + offsets[..., None]).flatten(1)[:, :width]
        return x @ (matrix.T if by_rows else matrix)

    return Call(
        lambda *inputs: apply(QUANTIZED_PRODUCT, *inputs, bits=bits, width=width, by_rows=by_rows),
        theirs,
        [
            normal(*shape_of(draw, max_dims=2), width if by_rows else rows),
            (abs(normal(rows, groups, run)) * 1000 % 256).astype("uint8"),
            normal(rows, groups, seed=1) / 2**bits,
            normal(rows, groups, seed=2),
        ],
    )


@case
def conv_function(draw):
    rank, groups, c_in, c_out = draw.integer(1, 3), *draw.integers(1, 2, 3)
    window, space = draw_window(draw, rank)
    size, stride, _, dilation = window
    shapes = [(1, c_in * groups, *space), (c_out * groups, c_in, *size), (c_out * groups,)]

    def ours(x, weight, bias=None):
        return getattr(nn, f"conv{rank}d")(x, weight, bias, *window[1:], groups)

    def theirs(t, x, weight, bias=None):
        function = getattr(t.nn.functional, f"conv{rank}d")
        return function(padded(t, x, *window), weight, bias, stride, 0, dilation, groups)

    arrays = [normal(*shape, seed=at) / 2 for at, shape in enumerate(shapes)]
    return Call(ours, theirs, arrays[: draw.integer(2, 3)])


@case
def conv_transpose_function(draw):
    rank, groups, c_in, c_out = draw.integer(1, 3), *draw.integers(1, 2, 3)
    size, stride, dilation = (draw.integers(1, 5 - max(rank, 2), rank) for _ in range(3))
    padding = [(draw.integer(0, k - 1), draw.integer(0, 1)) for k in size]
    extras = [draw.integer(0, step - 1) for step in stride]
    options = {"dilation": dilation, "groups": groups}
    shapes = [(1, c_in * groups, *[2] * rank), (c_in * groups, c_out, *size), (c_out * groups,)]

    def ours(x, weight, bias=None):
        function = getattr(nn, f"conv_transpose{rank}d")
        return function(x, weight, bias, stride, padding, extras, **options)

    def theirs(t, x, weight, bias=None):
        function = getattr(t.nn.functional, f"conv_transpose{rank}d")
        y = function(x, weight, bias, stride, 0, extras, **options)
        return y[(..., *(slice(before, -after or None) for before, after in padding))]

    arrays = [normal(*shape, seed=at) / 2 for at, shape in enumerate(shapes)]
    return Call(ours, theirs, arrays[: draw.integer(2, 3)])


@case
def unfold_layer(draw):
    window, space = draw_window(draw, 2)
    size, stride, padding, dilation = window
    return Call(
        nn.Unfold(size, stride=stride, padding=padding, dilation=dilation),
        lambda t, x: t.nn.functional.unfold(padded(t, x, *window), size, dilation, 0, stride),
        [normal(*draw.integers(1, 2, 2), *space)],
    )


@case
def attention_with_weights(draw):
    shared, group, queries, keys = draw.integers(1, 2, 4)
    causal, mask = draw.flag(), normal(queries, keys, seed=draw.integer(0, 9))
    mask = draw.pick(mask, mask > -0.5)

    def theirs(t, q, k, v, mask):
        seen = t.ones(queries, keys, dtype=bool).tril(keys - queries if causal else keys)
        mask = mask & seen if mask.dtype == t.bool else mask.masked_fill(~seen, -math.inf)
        values = t.cat([v, t.eye(keys).expand(1, shared, -1, -1)], 3)  # which give the weights
        return t.nn.functional.scaled_dot_product_attention(q, k, values, mask, enable_gqa=True)

    q, k = normal(1, shared * group, queries, 2), normal(1, shared, keys, 2, seed=1)
    return Call(
        lambda *inputs: concat(nn.attention(*inputs, causal, return_weights=True), 3),
        theirs,
        [q, k, normal(1, shared, keys, 3, seed=2), mask],
    )
