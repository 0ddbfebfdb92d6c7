"""What work costs on a GPU, in counts that need none. `python -m tests.gpu.costs` prints them.

Each case takes a backend, makes its inputs, and returns the function whose costs count.
"""

import numpy as np

import ruda
from benchmarks.harness import print_table
from ruda import Autodiff, Tensor, nn
from ruda.kernel.cuda import gpu
from tests.gpu import stand_in

random = np.random.default_rng


def normal(backend, *shape, dtype=None):
    return Tensor(random(0).standard_normal(shape), backend, dtype)


def long_sum(device):
    return normal(device, 1_000_003).sum


def column_sums(device):
    x = normal(device, 10_007, 32)
    return lambda: x.sum(0)


def attention(device):
    q, k, v = (
        normal(Autodiff(device), 1, 1024, 1, 16, dtype="bfloat16").swapaxes(1, 2).require_grad()
        for _ in range(3)
    )
    return lambda: nn.attention(q, k, v, causal=True).backward()


def depthwise(device):
    layer = nn.Conv2d(32, 32, 7, padding=3, groups=32, backend=Autodiff(device))
    x = normal(Autodiff(device), 2, 14, 14, 32).moveaxis(3, 1).require_grad()
    gradient = normal(device, 2, 14, 14, 32).moveaxis(3, 1)
    return lambda: layer(x).backward(gradient=gradient)


def embedding(device):
    layer = nn.Embedding(100, 16, backend=Autodiff(device))
    tokens = Tensor(np.zeros(16_384, "int64"), device)
    return lambda: layer(tokens).backward()


def sliced_copy(device):
    x = normal(device, 16, 64, 3, 64)
    return lambda: device._contiguous(x[:, :, 1].swapaxes(0, 1))


def transposed_copy(device):
    x = normal(device, 256, 384)
    return lambda: device._contiguous(x.T)


def top_k(device):
    x = normal(device, 2, 50_257)
    return lambda: x.topk(50)


CASES = {
    "sum of 1,000,003": long_sum,
    "column sums of [10,007, 32]": column_sums,
    "causal attention on 1,024 tokens in bfloat16, with gradients": attention,
    "depthwise 7x7 on [2, 32, 14, 14], with gradients": depthwise,
    "embedding of 16,384 equal tokens, with gradient": embedding,
    "copy of a slice of [16, 64, 3, 64]": sliced_copy,
    "copy of [256, 384], transposed": transposed_copy,
    "top 50 of [2, 50,257]": top_k,
}


def costs_of(case, device):
    work = case(device)
    with stand_in.metered() as costs:
        work()
    return costs


def main():
    gpu.library = lambda: stand_in.cupy
    columns, rows = ["launches", "most blocks", *stand_in.COSTS, "peak bytes"], []
    for name, case in CASES.items():
        costs = costs_of(case, ruda.CupyBackend())
        rows.append({"work": name} | {column: f"{costs[column]:,}" for column in columns})
    print_table(rows)


if __name__ == "__main__":
    main()
