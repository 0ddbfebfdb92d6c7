"""Products of half precision reach cuBLAS as they are, and so run on tensor cores."""

import pytest

import ruda
from ruda import Autocast, Autodiff, Tensor, nn

LAYERS = {
    "linear": lambda on: (nn.Linear(6, 5, backend=on), (3, 6)),
    "convolution": lambda on: (nn.Conv2d(6, 5, 3, padding=1, backend=on), (2, 6, 5, 5)),
    "strided": lambda on: (nn.Conv2d(6, 5, 3, stride=2, backend=on), (2, 6, 7, 7)),
    "patches": lambda on: (nn.Conv2d(6, 5, 2, stride=2, backend=on), (2, 6, 4, 4)),
    "overlapping": lambda on: (nn.Conv1d(6, 5, 20, stride=17, backend=on), (2, 6, 60)),
    "transposed": lambda on: (nn.ConvTranspose2d(6, 5, 4, 2, 1, backend=on), (2, 6, 3, 3)),
    "groups": lambda on: (nn.Conv2d(20, 20, 3, groups=2, backend=on), (2, 20, 5, 5)),
    "transformer": lambda on: (nn.TransformerEncoder(16, 24, 2, 1, backend=on), (2, 7, 16)),
    "lstm": lambda on: (nn.Lstm(6, 5, backend=on), (2, 4, 6)),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("way", ["bfloat16", "float16 weights"])
@pytest.mark.parametrize("name", LAYERS)
def test_only_half_precision_reaches_cublas(gpu, make_gpu, counts, name, way, compiled):
    backend = Autodiff(Autocast(gpu, way) if way == "bfloat16" else make_gpu(0, "float16"))
    model, shape = LAYERS[name](backend)

    @ruda.compile(enabled=compiled)
    def step(model, x):
        y = model(x := x.require_grad())
        grads = nn.gelu(y[0] if name == "lstm" else y).sum().backward()
        return x.grad(grads), [param.value.grad(grads) for _, param in model.named_params()]

    step(model, Tensor.ones(shape, backend))
    narrow = counts[f"{way.split()[0]} products"]
    # Without `Autocast`, attention is computed in float32 and rounded once. It has seven products.
    in_attention = 7 if (name, way) == ("transformer", "float16 weights") else 0
    assert 3 <= narrow >= counts["products"] - in_attention
