"""The workloads in ruda, written as any user would write them."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import ruda
from ruda import Autodiff, Backend, Module, Tensor, nn
from ruda.optim import AdamW, GradientsParams

from .specs import EPSILON, LR, MOBILE_BLOCKS, WEIGHT_DECAY, Spec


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
    def __init__(self, width: int, heads: int, causal: bool, backend: Backend) -> None:
        self.heads, self.causal = heads, causal
        self.norm_1, self.norm_2 = (nn.LayerNorm(width, backend=backend) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, backend=backend)
        self.mix = nn.Linear(width, width, backend=backend)
        self.up = nn.Linear(width, 4 * width, backend=backend)
        self.down = nn.Linear(4 * width, width, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm_1(x)).split(3, -1)
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2) for part in parts)
        attended = nn.attention(q, k, v, causal=self.causal)
        x = x + self.mix(attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.down(nn.gelu(self.up(self.norm_2(x))))


class Transformer(Module):
    def __init__(self, *sizes: int, causal: bool, backend: Backend) -> None:
        blocks, width, heads, vocabulary, tokens = sizes[:5]
        self.tokens = nn.Embedding(vocabulary, width, backend=backend)
        self.places = nn.Embedding(tokens, width, backend=backend)
        self.blocks = [Block(width, heads, causal, backend) for _ in range(blocks)]
        self.norm, self.causal = nn.LayerNorm(width, backend=backend), causal
        self.head = nn.Linear(width, vocabulary if causal else sizes[-1], backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        x = self.tokens(x) + self.places(Tensor.arange(x.shape[1], x.backend))
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        return self.head(x).flatten(0, 1) if self.causal else self.head(x.mean(1))


class ConvNorm(Module):
    def __init__(
        self, c_in: int, c_out: int, size: int, stride: int, backend: Backend, groups: int = 1
    ) -> None:
        self.conv = nn.Conv2d(
            c_in, c_out, size, stride, size // 2, groups=groups, bias=False, backend=backend
        )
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
    """Three blocks, or with `deep` ResNet-18."""

    def __init__(self, side: int, width: int, classes: int, deep: bool, backend: Backend) -> None:
        widths = [n * width for n in ((1, 1, 1, 2, 2, 4, 4, 8, 8) if deep else (1, 1, 2, 4))]
        self.stem = ConvNorm(3, width, *((7, 2) if deep else (3, 1)), backend)
        self.pool = nn.MaxPool2d(3, 2, 1) if deep else None
        self.blocks = [Residual(*pair, backend) for pair in itertools.pairwise(widths)]
        self.head = nn.Linear(widths[-1], classes, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.relu(self.stem(x))
        x = self.pool(x) if self.pool else x
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))


class InvertedResidual(Module):
    def __init__(self, *sizes: int, backend: Backend) -> None:
        c_in, wide, c_out, size, stride = sizes
        self.expand = ConvNorm(c_in, wide, 1, 1, backend)
        self.depthwise = ConvNorm(wide, wide, size, stride, backend, groups=wide)
        self.project = ConvNorm(wide, c_out, 1, 1, backend)

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(nn.relu(self.depthwise(nn.relu(self.expand(x)))))
        return x + y if x.shape == y.shape else y


class Mobile(Module):
    def __init__(self, side: int, width: int, classes: int, backend: Backend) -> None:
        self.stem, blocks, c_in = ConvNorm(3, width, 3, 2, backend), [], width
        for expansion, factor, size, stride in MOBILE_BLOCKS:
            sizes = c_in, expansion * c_in, factor * width, size, stride
            c_in = factor * width
            blocks.append(InvertedResidual(*sizes, backend=backend))
        self.blocks, self.head = blocks, nn.Linear(c_in, classes, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.relu(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))


class Level(Module):
    def __init__(self, c_in: int, c_out: int, groups: int, backend: Backend) -> None:
        self.convs = [nn.Conv2d(c, c_out, 3, padding=1, backend=backend) for c in (c_in, c_out)]
        self.norms = [nn.GroupNorm(groups, c_out, backend=backend) for _ in range(2)]

    def forward(self, x: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms):
            x = nn.silu(norm(conv(x)))
        return x


class UNet(Module):
    def __init__(self, side: int, width: int, groups: int, backend: Backend) -> None:
        self.first = Level(3, width, groups, backend)
        self.down = nn.Conv2d(width, 2 * width, 3, 2, 1, backend=backend)
        self.middle = Level(2 * width, 2 * width, groups, backend)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2, backend=backend)
        self.last = Level(2 * width, width, groups, backend)
        self.head = nn.Conv2d(width, 3, 1, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.first(x)
        x = self.up(self.middle(self.down(skip)))
        return self.head(self.last(ruda.concat([x, skip], 1)))


class Recurrent(Module):
    def __init__(self, *sizes: int, layer: type[Module], backend: Backend) -> None:
        _, vocabulary, embedding, hidden = sizes
        self.tokens = nn.Embedding(vocabulary, embedding, backend=backend)
        self.cell = layer(embedding, hidden, backend=backend)
        self.head = nn.Linear(hidden, vocabulary, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.cell(self.tokens(x))[0]).flatten(0, 1)


class Table(Module):
    def __init__(self, ids: int, rows: int, width: int, classes: int, backend: Backend) -> None:
        self.tokens = nn.Embedding(rows, width, backend=backend)
        self.head = Mlp(ids * width, 2 * width, classes, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.tokens(x).flatten(1))


class FeedForward(Module):
    def __init__(self, width: int, hidden: int, backend: Backend) -> None:
        self.norm = nn.RmsNorm(width, backend=backend)
        self.up = nn.Linear(width, hidden, backend=backend)
        self.down = nn.Linear(hidden, width, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.silu(self.up(self.norm(x))))


class Decoder(Module):
    def __init__(self, width: int, hidden: int, blocks: int, backend: Backend) -> None:
        self.blocks = [FeedForward(width, hidden, backend) for _ in range(blocks)]

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


KINDS: dict[str, Callable[..., Module]] = {
    "mlp": Mlp,
    "policy": Mlp,
    "cnn": Cnn,
    "gpt": partial(Transformer, causal=True),
    "encoder": partial(Transformer, causal=False),
    "resnet": partial(ResNet, deep=False),
    "deep": partial(ResNet, deep=True),
    "mobile": Mobile,
    "unet": UNet,
    "lstm": partial(Recurrent, layer=nn.Lstm),
    "gru": partial(Recurrent, layer=nn.Gru),
    "table": Table,
    "decode": Decoder,
}
_GATES_IN_PYTORCH = {
    nn.Lstm: ("input_gate", "forget_gate", "cell_gate", "output_gate"),
    nn.Gru: ("reset_gate", "update_gate", "new_gate"),
}


def build(spec: Spec, backend: Backend) -> Module:
    """The model. A classifier returns logits of [rows, classes], for the flattened targets."""
    ruda.seed(0)
    return KINDS[spec.kind](*spec.sizes, backend=backend)


def pytorch_weights(model: Module) -> dict[str, np.ndarray]:
    """The model's values under the names and layouts of `torch_models`."""
    params = model.into_record().to_foreign_tree("pytorch")["params"]
    weights = {path: entry["value"] for path, entry in params.items()}
    if isinstance(model, Recurrent):
        gates = _GATES_IN_PYTORCH[type(model.cell)]
        for field, side in itertools.product(("weight", "bias"), ("input", "hidden")):
            parts = [weights.pop(f"cell.{gate}.{side}_transform.{field}") for gate in gates]
            weights[f"cell.{field}_{side[0]}h_l0"] = np.concatenate(parts)
    return weights


def train_step(model: Module, optim: Any, lr: float, x: Tensor, y: Tensor) -> tuple[Module, Tensor]:
    loss = (nn.mse_loss if y.dtype.kind == "f" else nn.cross_entropy)(model(x), y)
    return optim.step(lr, model, GradientsParams.from_grads(loss.backward(), model)), loss


def trainer(
    spec: Spec, weights: Any, device: str, compiled: bool, precision: str = "float32"
) -> Callable[..., float]:
    """`weights` came from `build`, which gives the same ones again."""
    base = ruda.CupyBackend(tf32=precision == "tf32") if device == "cuda" else ruda.NumpyBackend()
    if precision == "bfloat16":
        base = ruda.Autocast(base, precision)
    backend = base if spec.is_inference else Autodiff(base)
    model, optim = build(spec, backend), AdamW(epsilon=EPSILON, weight_decay=WEIGHT_DECAY).init()
    step = ruda.compile(train_step) if compiled else train_step
    forward = ruda.compile(lambda model, x: model(x)) if compiled else lambda model, x: model(x)

    def train(x: np.ndarray, y: np.ndarray) -> float:
        nonlocal model
        targets = Tensor(y if y.dtype.kind == "f" else y.ravel(), backend)
        model, loss = step(model, optim, LR, Tensor(x, backend), targets)
        return loss.item()

    def infer(x: np.ndarray, y: np.ndarray) -> float:
        return forward(model, Tensor(x, backend)).numpy().item(0)

    return infer if spec.is_inference else train
