"""Single ops of decoding, beside PyTorch: `python -m benchmarks.ops --help`."""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .harness import Worker, alternate, machine, milliseconds, print_table, serve

WIDTH, HEADS, SHARED_HEADS, HIDDEN = 576, 9, 3, 1536  # as in SmolLM2-135M
WEIGHTS = 24  # that take turns, so that they come from memory and not from a cache
CASES = {
    **{
        f"{rows} x {WIDTH} times a weight of {layout}": ("product", rows, layout == "[out, in]")
        for rows, layout in itertools.product((1, 4), ("[in, out]", "[out, in]"))
    },
    "top 50 of 64 x 50,000": ("topk", 50, 50_000),
    **{
        f"a token after {length:,}, capacity {capacity:,}": ("token", length, capacity)
        for length, capacity in ((40, 48), (40, 2048), (40, 65536), (2000, 2048))
    },
}


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def product(tensor: Callable[..., Any], rows: int, is_transposed: bool) -> Callable[[], Any]:
    weight = _normal(HIDDEN, WIDTH) if is_transposed else _normal(WIDTH, HIDDEN)
    x, weights = tensor(_normal(rows, WIDTH)), [tensor(weight) for _ in range(WEIGHTS)]
    turns = itertools.cycle([w.T for w in weights] if is_transposed else weights)
    return lambda: x @ next(turns)


def topk(tensor: Callable[..., Any], k: int, length: int) -> Callable[[], Any]:
    x = tensor(_normal(64, length))
    return lambda: x.topk(k)[1]


def token_in_ruda(length: int, capacity: int) -> Callable[[], Any]:
    import ruda

    backend = ruda.NumpyBackend()
    layer = ruda.nn.MultiHeadAttention(
        WIDTH, HEADS, bias=False, n_kv_heads=SHARED_HEADS, backend=backend
    )
    prompt, x = (ruda.Tensor(_normal(1, count, WIDTH), backend) for count in (length, 1))
    cache = layer.forward_cached(prompt, layer.new_cache(1, capacity))[1]
    step = ruda.compile(lambda layer, x, cache: layer.forward_cached(x, cache))
    return lambda: step(layer, x, cache)[0]


def token_in_torch(length: int, capacity: int) -> Callable[[], Any]:
    """It writes into its cache, which keeps no older one."""
    import torch

    dim, x = WIDTH // HEADS, torch.tensor(_normal(1, 1, WIDTH))
    widths = WIDTH, SHARED_HEADS * dim, SHARED_HEADS * dim, WIDTH
    *projections, output = (torch.nn.Linear(WIDTH, width, bias=False) for width in widths)
    keys, values = torch.tensor(_normal(2, 1, SHARED_HEADS, capacity, dim))

    @torch.inference_mode()
    def step() -> Any:
        q, k, v = (layer(x).view(1, -1, 1, dim) for layer in projections)
        keys[:, :, length : length + 1], values[:, :, length : length + 1] = k, v
        used = keys[:, :, : length + 1], values[:, :, : length + 1]
        mixed = torch.nn.functional.scaled_dot_product_attention(q, *used, enable_gqa=True)
        return output(mixed.view(x.shape))

    return step


def work(library: str, case: str) -> None:
    kind, *sizes = CASES[case]
    if kind == "token":
        function = (token_in_ruda if library == "ruda" else token_in_torch)(*sizes)
    else:
        function = {"product": product, "topk": topk}[kind](_tensor_maker(library), *sizes)

    def timed() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    serve(timed, None if kind == "token" else function().numpy().tolist())


def _tensor_maker(library: str) -> Callable[..., Any]:
    if library == "PyTorch":
        import torch

        return torch.tensor
    import ruda

    return lambda array: ruda.Tensor(array, ruda.NumpyBackend())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, rows = parser.parse_args().rounds, []
    for case in CASES:
        workers = {name: Worker(__spec__.name, [name, case]) for name in ("ruda", "PyTorch")}
        if workers["ruda"].ready is not None:
            np.testing.assert_allclose(*(worker.ready for worker in workers.values()), atol=1e-3)
        times = alternate(workers, rounds)
        row = {"ms": case} | {name: milliseconds(seconds) for name, seconds in times.items()}
        rows.append(row | {"ratio": f"{times['ruda'] / times['PyTorch']:.2f}"})
        for worker in workers.values():
            worker.close()
    print(machine("cpu") + "\n")
    print_table(rows)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
