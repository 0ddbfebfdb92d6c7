"""The workloads in ruda, written as any user would write them."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import ruda
from ruda import Autodiff, Backend, Module, Tensor, nn
from ruda.optim import AdamW, GradientsParams

from .specs import EPSILON, LR, WEIGHT_DECAY, Spec


class Mlp(Module):
    def __init__(self, *widths: int, backend: Backend) -> None:
        self.layers = [nn.Linear(*pair, backend=backend) for pair in itertools.pairwise(widths)]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = nn.relu(layer(x))
        return self.layers[-1](x)


class Cnn(Module):
    def __init__(self, side: int, first: int, second: int, *widths: int, backend: Backend) -> None:
        pairs = (1, first), (first, second)
        self.convs = [nn.Conv2d(*pair, 3, padding=1, backend=backend) for pair in pairs]
        self.pool = nn.MaxPool2d(2)
        self.head = Mlp((side // 4) ** 2 * second, *widths, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = self.pool(nn.relu(conv(x)))
        return self.head(x.flatten(1))


class Block(Module):
    def __init__(self, width: int, heads: int, backend: Backend) -> None:
        self.heads = heads
        self.norm_1, self.norm_2 = (nn.LayerNorm(width, backend=backend) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, backend=backend)
        self.mix = nn.Linear(width, width, backend=backend)
        self.up = nn.Linear(width, 4 * width, backend=backend)
        self.down = nn.Linear(4 * width, width, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm_1(x)).split(3, -1)
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2) for part in parts)
        x = x + self.mix(nn.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape))
        return x + self.down(nn.gelu(self.up(self.norm_2(x))))


class Gpt(Module):
    def __init__(self, *sizes: int, backend: Backend) -> None:
        blocks, width, heads, vocabulary, tokens = sizes
        self.tokens = nn.Embedding(vocabulary, width, backend=backend)
        self.places = nn.Embedding(tokens, width, backend=backend)
        self.blocks = [Block(width, heads, backend) for _ in range(blocks)]
        self.norm = nn.LayerNorm(width, backend=backend)
        self.head = nn.Linear(width, vocabulary, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        x = self.tokens(x) + self.places(Tensor.arange(x.shape[1], x.backend))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)).flatten(0, 1)


class ConvNorm(Module):
    def __init__(self, c_in: int, c_out: int, size: int, stride: int, backend: Backend) -> None:
        self.conv = nn.Conv2d(c_in, c_out, size, stride, size // 2, bias=False, backend=backend)
        self.norm = nn.BatchNorm(c_out, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Residual(Module):
    def __init__(self, c_in: int, c_out: int, backend: Backend) -> None:
        self.first = ConvNorm(c_in, c_out, 3, c_out // c_in, backend)
        self.second = ConvNorm(c_out, c_out, 3, 1, backend)
        self.skip = None if c_in == c_out else ConvNorm(c_in, c_out, 1, 2, backend)

    def forward(self, x: Tensor) -> Tensor:
        return nn.relu(self.second(nn.relu(self.first(x))) + (self.skip(x) if self.skip else x))


class ResNet(Module):
    def __init__(self, side: int, width: int, classes: int, backend: Backend) -> None:
        pairs = itertools.pairwise([width, width, 2 * width, 4 * width])
        self.stem = ConvNorm(3, width, 3, 1, backend)
        self.blocks = [Residual(*pair, backend) for pair in pairs]
        self.head = nn.Linear(4 * width, classes, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.relu(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))


class Recurrent(Module):
    def __init__(self, *sizes: int, backend: Backend) -> None:
        _, vocabulary, embedding, hidden = sizes
        self.tokens = nn.Embedding(vocabulary, embedding, backend=backend)
        self.lstm = nn.Lstm(embedding, hidden, backend=backend)
        self.head = nn.Linear(hidden, vocabulary, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(x))[0]).flatten(0, 1)


def build(spec: Spec, backend: Backend) -> Module:
    """The model. It returns logits of [rows, classes], for the flattened targets."""
    ruda.seed(0)
    kinds = {"mlp": Mlp, "cnn": Cnn, "gpt": Gpt, "resnet": ResNet, "lstm": Recurrent}
    return kinds[spec.kind](*spec.sizes, backend=backend)


def pytorch_weights(model: Module) -> dict[str, np.ndarray]:
    """The model's values under the names and layouts of `torch_models`."""
    params = model.into_record().to_foreign_tree("pytorch")["params"]
    weights = {path: entry["value"] for path, entry in params.items()}
    if isinstance(model, Recurrent):
        gates = ("input_gate", "forget_gate", "cell_gate", "output_gate")
        for field, side in itertools.product(("weight", "bias"), ("input", "hidden")):
            parts = [weights.pop(f"lstm.{gate}.{side}_transform.{field}") for gate in gates]
            weights[f"lstm.{field}_{side[0]}h_l0"] = np.concatenate(parts)
    return weights


def train_step(model: Module, optim: Any, lr: float, x: Tensor, y: Tensor) -> tuple[Module, Tensor]:
    loss = nn.cross_entropy(model(x), y)
    return optim.step(lr, model, GradientsParams.from_grads(loss.backward(), model)), loss


def trainer(spec: Spec, weights: Any, device: str, compiled: bool) -> Callable[..., float]:
    """`weights` came from `build`, which gives the same ones again."""
    backend = Autodiff(ruda.CupyBackend() if device == "cuda" else ruda.NumpyBackend())
    model, optim = build(spec, backend), AdamW(epsilon=EPSILON, weight_decay=WEIGHT_DECAY).init()
    step = ruda.compile(train_step) if compiled else train_step

    def train(x: np.ndarray, y: np.ndarray) -> float:
        nonlocal model
        model, loss = step(model, optim, LR, Tensor(x, backend), Tensor(y.ravel(), backend))
        return loss.item()

    return train
