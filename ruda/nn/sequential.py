"""`Sequential`, and `Flatten` for use inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ..module import Module
from ..tensor import Tensor
from . import checks

Layer: TypeAlias = Callable[..., Any]


class Sequential(Module):
    """Applies layers, or plain functions such as `relu`, one after another.

    They are the fields "0", "1", ..., so a parameter's path is "0.weight", as in PyTorch.
    """

    def __init__(self, *layers: Layer) -> None:
        for at, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(
                    f"Sequential: argument {at} is {layer!r}; pass layers or functions, "
                    "such as Sequential(Relu(), *layers)"
                )
            setattr(self, str(at), layer)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __iter__(self) -> Iterator[Layer]:
        return (layer for field, layer in vars(self).items() if field.isdigit())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        layers = list(self)
        if isinstance(index, slice):
            return Sequential(*layers[index])
        if not -len(layers) <= index < len(layers):
            raise IndexError(f"Sequential: index {index} is out of range for {len(layers)} layers")
        return layers[index]


class Flatten(Module):
    """Merges the axes from `start` to `end`: by default all but the batch."""

    def __init__(self, start: int = 1, end: int = -1) -> None:
        self.start, self.end = start, end

    def forward(self, x: Tensor) -> Tensor:
        return checks.tensor("Flatten", x).flatten(self.start, self.end)
