"""The workloads in PyTorch, on its fused layers and its fused AdamW."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .specs import EPSILON, LR, MOBILE_BLOCKS, WEIGHT_DECAY, Spec


class Mlp(nn.Module):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            x = layer(x).relu()
        return last(x)


class Cnn(nn.Module):
    def __init__(self, side: int, first: int, second: int, *widths: int) -> None:
        super().__init__()
        pairs = (1, first), (first, second)
        self.convs = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairs)
        self.head = Mlp((side // 4) ** 2 * second, *widths)

    def forward(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = functional.max_pool2d(conv(x).relu(), 2)
        return self.head(x.flatten(1))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm_1, self.norm_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm_1(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm_2(x))))


class Transformer(nn.Module):
    def __init__(self, *sizes: int, causal: bool) -> None:
        super().__init__()
        blocks, width, heads, vocabulary, tokens = sizes[:5]
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(tokens, width)
        self.blocks = nn.Sequential(*(Block(width, heads, causal) for _ in range(blocks)))
        self.norm, self.causal = nn.LayerNorm(width), causal
        self.head = nn.Linear(width, vocabulary if causal else sizes[-1])

    def forward(self, x: Tensor) -> Tensor:
        x = self.tokens(x) + self.places(torch.arange(x.shape[1], device=x.device))
        x = self.norm(self.blocks(x))
        return self.head(x).flatten(0, 1) if self.causal else self.head(x.mean(1))


class ConvNorm(nn.Sequential):
    def __init__(self, c_in: int, c_out: int, size: int, stride: int, groups: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, size, stride, size // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(c_out)


class Residual(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.first = ConvNorm(c_in, c_out, 3, c_out // c_in)
        self.second = ConvNorm(c_out, c_out, 3, 1)
        self.skip = nn.Identity() if c_in == c_out else ConvNorm(c_in, c_out, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


class ResNet(nn.Module):
    def __init__(self, side: int, width: int, classes: int, deep: bool) -> None:
        super().__init__()
        widths = [n * width for n in ((1, 1, 1, 2, 2, 4, 4, 8, 8) if deep else (1, 1, 2, 4))]
        self.stem = ConvNorm(3, width, *((7, 2) if deep else (3, 1)))
        self.pool = nn.MaxPool2d(3, 2, 1) if deep else nn.Identity()
        self.blocks = nn.Sequential(*(Residual(*pair) for pair in itertools.pairwise(widths)))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.pool(self.stem(x).relu())).mean((2, 3)))


class InvertedResidual(nn.Module):
    def __init__(self, c_in: int, wide: int, c_out: int, size: int, stride: int) -> None:
        super().__init__()
        self.expand = ConvNorm(c_in, wide, 1, 1)
        self.depthwise = ConvNorm(wide, wide, size, stride, groups=wide)
        self.project = ConvNorm(wide, c_out, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(self.depthwise(self.expand(x).relu()).relu())
        return x + y if x.shape == y.shape else y


class Mobile(nn.Module):
    def __init__(self, side: int, width: int, classes: int) -> None:
        super().__init__()
        self.stem, self.blocks, c_in = ConvNorm(3, width, 3, 2), nn.Sequential(), width
        for expansion, factor, size, stride in MOBILE_BLOCKS:
            sizes = c_in, expansion * c_in, factor * width, size, stride
            c_in = factor * width
            self.blocks.append(InvertedResidual(*sizes))
        self.head = nn.Linear(c_in, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x).relu()).mean((2, 3)))


class Level(nn.Module):
    def __init__(self, c_in: int, c_out: int, groups: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(c, c_out, 3, padding=1) for c in (c_in, c_out))
        self.norms = nn.ModuleList(nn.GroupNorm(groups, c_out) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms):
            x = functional.silu(norm(conv(x)))
        return x


class UNet(nn.Module):
    def __init__(self, side: int, width: int, groups: int) -> None:
        super().__init__()
        self.first, self.down = Level(3, width, groups), nn.Conv2d(width, 2 * width, 3, 2, 1)
        self.middle = Level(2 * width, 2 * width, groups)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.last, self.head = Level(2 * width, width, groups), nn.Conv2d(width, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.first(x)
        x = self.up(self.middle(self.down(skip)))
        return self.head(self.last(torch.cat([x, skip], 1)))


class Recurrent(nn.Module):
    def __init__(self, *sizes: int, layer: type[nn.RNNBase]) -> None:
        super().__init__()
        _, vocabulary, embedding, hidden = sizes
        self.tokens = nn.Embedding(vocabulary, embedding)
        self.cell = layer(embedding, hidden, batch_first=True)
        self.head = nn.Linear(hidden, vocabulary)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.cell(self.tokens(x))[0]).flatten(0, 1)


class Table(nn.Module):
    def __init__(self, ids: int, rows: int, width: int, classes: int) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(rows, width), Mlp(ids * width, 2 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.tokens(x).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, 1e-5)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(functional.silu(self.up(self.norm(x))))


class Decoder(nn.Module):
    def __init__(self, width: int, hidden: int, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(FeedForward(width, hidden) for _ in range(blocks)))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x)


KINDS: dict[str, Callable[..., nn.Module]] = {
    "mlp": Mlp,
    "policy": Mlp,
    "cnn": Cnn,
    "gpt": partial(Transformer, causal=True),
    "encoder": partial(Transformer, causal=False),
    "resnet": partial(ResNet, deep=False),
    "deep": partial(ResNet, deep=True),
    "mobile": Mobile,
    "unet": UNet,
    "lstm": partial(Recurrent, layer=nn.LSTM),
    "gru": partial(Recurrent, layer=nn.GRU),
    "table": Table,
    "decode": Decoder,
}


def build(spec: Spec, weights: Mapping[str, np.ndarray]) -> nn.Module:
    """The model, with the values of `ruda_models.pytorch_weights`."""
    model = KINDS[spec.kind](*spec.sizes)
    model.load_state_dict({path: torch.from_numpy(weights[path].copy()) for path in weights})
    return model


def trainer(
    spec: Spec,
    weights: Mapping[str, np.ndarray],
    device: str,
    compiled: bool,
    precision: str = "float32",
) -> Callable[..., float]:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    model = build(spec, weights).to(device, memory_format=torch.channels_last)
    optim = torch.optim.AdamW(
        model.parameters(), LR, eps=EPSILON, weight_decay=WEIGHT_DECAY, fused=True
    )

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        if y.is_floating_point():
            return functional.mse_loss(model(x), y)
        return functional.cross_entropy(model(x), y.ravel())

    function = model if spec.is_inference else loss_of
    forward = torch.compile(function) if compiled else function
    if precision == "bfloat16":
        forward = torch.autocast(device, torch.bfloat16)(forward)

    def tensor(array: np.ndarray) -> Tensor:
        layout = torch.channels_last if array.ndim == 4 else torch.preserve_format
        return torch.from_numpy(array).to(device, memory_format=layout)

    def train(x: np.ndarray, y: np.ndarray) -> float:
        optim.zero_grad()
        loss = forward(tensor(x), tensor(y))
        loss.backward()
        optim.step()
        return loss.item()

    def infer(x: np.ndarray, y: np.ndarray) -> float:
        with torch.inference_mode():
            if (device, precision) == ("cpu", "float32"):
                return forward(torch.from_numpy(x)).numpy().item(0)
            return forward(tensor(x)).float().cpu().numpy().item(0)

    return infer if spec.is_inference else train


def flops(spec: Spec) -> float:
    """The matrix arithmetic that a step needs, on average. Masked scores do not count."""
    total = 0.0

    def count(layer: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        nonlocal total
        passes = 1 if spec.is_inference else 2 + inputs[0].requires_grad
        total += 2 * passes * _multiply_adds(layer, inputs[0], y)

    model = KINDS[spec.kind](*spec.sizes)
    for layer in model.modules():
        layer.register_forward_hook(count)
    seeds = range(64 if spec.is_ragged else 1)
    for seed in seeds:
        model(torch.from_numpy(spec.data(seed)[0]))
    return total / len(seeds)


def _multiply_adds(layer: nn.Module, x: Tensor, y: Tensor) -> int:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        return y.numel() * layer.weight[0].numel()
    if isinstance(layer, nn.ConvTranspose2d):
        return x.numel() * layer.weight[0].numel()
    if isinstance(layer, nn.RNNBase):
        return x[..., 0].numel() * (layer.weight_ih_l0.numel() + layer.weight_hh_l0.numel())
    if isinstance(layer, Block):
        return x.numel() * x.shape[1] * (1 if layer.causal else 2)
    return 0
