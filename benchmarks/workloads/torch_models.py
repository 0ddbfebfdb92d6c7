"""The workloads in PyTorch, on its fused layers and its fused AdamW."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .specs import EPSILON, LR, WEIGHT_DECAY, Spec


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
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm_1, self.norm_2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm_1(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm_2(x))))


class Gpt(nn.Module):
    def __init__(self, blocks: int, width: int, heads: int, vocabulary: int, tokens: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(tokens, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(blocks)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, x: Tensor) -> Tensor:
        x = self.tokens(x) + self.places(torch.arange(x.shape[1], device=x.device))
        return self.head(self.norm(self.blocks(x))).flatten(0, 1)


class ConvNorm(nn.Sequential):
    def __init__(self, c_in: int, c_out: int, size: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, size, stride, size // 2, bias=False)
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
    def __init__(self, side: int, width: int, classes: int) -> None:
        super().__init__()
        pairs = itertools.pairwise([width, width, 2 * width, 4 * width])
        self.stem = ConvNorm(3, width, 3, 1)
        self.blocks = nn.Sequential(*(Residual(*pair) for pair in pairs))
        self.head = nn.Linear(4 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x).relu()).mean((2, 3)))


class Recurrent(nn.Module):
    def __init__(self, tokens: int, vocabulary: int, embedding: int, hidden: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, embedding)
        self.lstm = nn.LSTM(embedding, hidden, batch_first=True)
        self.head = nn.Linear(hidden, vocabulary)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(x))[0]).flatten(0, 1)


def build(spec: Spec, weights: Mapping[str, np.ndarray]) -> nn.Module:
    """The model, with the values of `ruda_models.pytorch_weights`."""
    kinds = {"mlp": Mlp, "cnn": Cnn, "gpt": Gpt, "resnet": ResNet, "lstm": Recurrent}
    model = kinds[spec.kind](*spec.sizes)
    model.load_state_dict({path: torch.tensor(weights[path]) for path in weights})
    return model


def trainer(
    spec: Spec, weights: Mapping[str, np.ndarray], device: str, compiled: bool
) -> Callable[..., float]:
    torch.backends.cudnn.allow_tf32 = False  # float32 on both sides
    model = build(spec, weights).to(device)
    optim = torch.optim.AdamW(
        model.parameters(), LR, eps=EPSILON, weight_decay=WEIGHT_DECAY, fused=True
    )

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(model(x), y)

    forward = torch.compile(loss_of) if compiled else loss_of

    def train(x: np.ndarray, y: np.ndarray) -> float:
        optim.zero_grad()
        loss = forward(torch.from_numpy(x).to(device), torch.from_numpy(y.ravel()).to(device))
        loss.backward()
        optim.step()
        return loss.item()

    return train
