"""What work costs on a GPU, in counts that need none. `python -m tests.gpu.costs` prints them.

Small cases run on the stand-in: each takes a backend, makes its inputs, and returns the function
whose costs count. Large cases are only planned.
"""

import math

import numpy as np

import ruda
from ruda import Autocast, Autodiff, Tensor, nn
from ruda.kernel.cuda import gpu
from ruda.kernel.cuda.kernels import CudaGraph
from ruda.kernel.fusion import Launch
from ruda.kernel.plan import Plan
from ruda.nn import functional
from ruda.tensor import dtypes
from ruda.tensor.decorator import on_base
from tests.gpu import stand_in


def normal(backend, *shape):
    return Tensor(np.random.default_rng(0).standard_normal(shape), backend)


def long_sum(device, size=1_000_003):
    return normal(device, size).sum


def column_sums(device):
    x = normal(device, 10_007, 32)
    return lambda: x.sum(0)


def embedding(device, count=16_384):
    layer = nn.Embedding(100, 16, backend=Autodiff(device))
    tokens = Tensor(np.zeros(count, "int64"), device)
    return lambda: layer(tokens).backward()


def small_depthwise(device):
    layer = nn.Conv2d(64, 64, 7, padding=3, groups=64, backend=device)
    x = normal(device, 1, 14, 14, 64).moveaxis(3, 1)
    return lambda: layer(x)


def sliced_copy(device):
    x = normal(device, 16, 64, 3, 64)
    return lambda: device._contiguous(x[:, :, 1].swapaxes(0, 1))


def transposed_copy(device):
    x = normal(device, 256, 384)
    return lambda: device._contiguous(x.T)


def top_k(device):
    x = normal(device, 2, 50_257)
    return lambda: x.topk(50)


def costs_of(work):
    with stand_in.metered() as costs:
        work()
    return costs


def planned(device, function, dtype, *shapes, autocast=False):
    """The costs of a compiled function and its gradient, for inputs in C order. A launch is taken
    to move each element that it uses once."""

    def with_gradients(*xs):
        backend = Autodiff(Autocast(xs[0].backend, dtype) if autocast else xs[0].backend)
        xs = [x.to_device(backend).require_grad() for x in xs]
        y = function(*xs)
        grads = y.backward(gradient=y.inner())
        return [on_base(x.grad(grads)) for x in xs]

    dtype = dtypes.resolve(dtype)
    forms = [(shape, dtype, gpu.byte_strides(shape, dtype.itemsize)) for shape in shapes]
    plan = Plan(CudaGraph(device.float_dtype, device._gpu, False), with_gradients, forms)
    used = [x.operands if isinstance(x, Launch) else [x, *x.inputs] for x in plan.steps]
    return {
        "launches": len(plan.steps),
        "bytes moved": sum(_bytes(x) for nodes in used for x in nodes if x.base.kind != "index"),
        "peak bytes": plan.arena_bytes + sum(map(_bytes, plan.results)),
    }


def _bytes(node):
    size = math.prod(size for size, stride in zip(node.shape, node.strides) if stride)
    return min(size, node.base.size) * node.dtype.itemsize


def attention(device, tokens=8192, causal=True, autocast=True):
    def function(*xs):
        return nn.attention(*(x.swapaxes(1, 2) for x in xs), causal=causal)

    return planned(device, function, "bfloat16", *[(4, tokens, 32, 128)] * 3, autocast=autocast)


def depthwise(device, size=7, stride=1, channels=256):
    geometry = functional.Geometry((stride,) * 2, ((size // 2,) * 2,) * 2, (1, 1), channels)

    def function(x, weight):
        return functional.conv(x.moveaxis(3, 1), weight, None, geometry)

    return planned(device, function, "float32", (64, 56, 56, channels), (channels, 1, size, size))


RUN = {
    "sum of 1,000,003": long_sum,
    "column sums of [10,007, 32]": column_sums,
    "embedding of 16,384 equal tokens, with its gradient": embedding,
    "depthwise 7x7 on [1, 64, 14, 14]": small_depthwise,
    "copy of a slice of [16, 64, 3, 64]": sliced_copy,
    "copy of [256, 384], transposed": transposed_copy,
    "top 50 of [2, 50,257]": top_k,
}
PLANNED = {
    "causal attention on [4, 32, 8192, 128] under `Autocast`": attention,
    "the same on 16,384 tokens": lambda device: attention(device, 16384),
    "on 8,192 tokens in bfloat16 without it": lambda device: attention(device, autocast=False),
    "depthwise 7x7 on [64, 256, 56, 56]": depthwise,
}


def main():
    from benchmarks.harness import print_table  # which Windows cannot import

    gpu.library = lambda: stand_in.cupy
    device, rows = ruda.CupyBackend(), []
    for name, case in RUN.items():
        costs, columns = costs_of(case(device)), ["launches", "most blocks", *stand_in.COSTS]
        rows.append({"run": name} | {column: f"{costs[column]:,}" for column in columns})
    print_table(rows)
    rows = []
    for name, case in PLANNED.items():
        launches, moved, peak = case(device).values()
        sizes = {"GB moved": f"{moved / 1e9:.1f}", "peak GB": f"{peak / 1e9:.1f}"}
        rows.append({"planned, with gradients": name, "launches": f"{launches:,}"} | sizes)
    print_table(rows)


if __name__ == "__main__":
    main()
