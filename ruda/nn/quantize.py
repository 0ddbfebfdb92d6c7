"""The mappers that quantize a model's weights, and turn them back into floats."""

from collections.abc import Mapping, Sequence

from ..module import Module, ModuleMapper, Param
from ..module.visitors import named_modules, transform
from ..module.walker import matches
from ..tensor.functions import in_c_order
from . import targets as choosing
from .linear import Embedding, Linear
from .quantized_weight import QuantizedWeight, checked_settings


class Quantize(ModuleMapper):
    """`model.map(Quantize())` gives each `Linear` and `Embedding` a `QuantizedWeight`.

    Args:
        bits: 8 or 4.
        group_size: how many inputs of a `Linear`, or features of an `Embedding`, share a scale.
        targets: globs over the layers' paths, such as "*.pwff". Each must match a layer.
    """

    def __init__(
        self, bits: int = 8, group_size: int = 64, targets: str | Sequence[str] = "*"
    ) -> None:
        self._settings = checked_settings("Quantize", bits, group_size)
        self._targets = choosing.globs("Quantize", targets)

    def map_module(self, path: str, module: Module) -> Module:
        if path:  # the whole model comes last, and only it shows the ties
            return module
        layers = {path: layer for path, layer in named_modules(module) if _weight_of(layer)}
        for glob in self._targets:
            if not matches(glob, layers):
                raise choosing.no_match("Quantize", glob, list(layers))
        made: dict[tuple[int, int], QuantizedWeight] = {}
        weights, first_paths = {}, {id(layer): place for place, layer in reversed(layers.items())}
        for place, layer in layers.items():
            if choosing.selects(self._targets, place):
                weight, axis = vars(layer)["weight"], 0 if isinstance(layer, Linear) else 1
                if (key := (id(weight), axis)) not in made:
                    made[key] = self._quantized(place, weight, axis)
                weights[first_paths[id(layer)]] = made[key]  # where a shared layer is mapped
        return _with_weights(module, weights)

    def _quantized(self, path: str, weight: Param | QuantizedWeight, axis: int) -> QuantizedWeight:
        if isinstance(weight, Param):
            try:
                return QuantizedWeight(weight, *self._settings, axis)
            except ValueError as error:
                raise ValueError(f"Quantize: the weight of {path!r}: {error}") from None
        if (weight.bits, weight.group_size) != self._settings:
            raise ValueError(
                f"Quantize: {path!r} already has {weight.bits} bits in groups of "
                f"{weight.group_size}; leave it out of targets, or start from the floats"
            )
        return weight


class Dequantize(ModuleMapper):
    """`model.map(Dequantize())` turns each `QuantizedWeight` into a frozen `Param`."""

    def map_module(self, path: str, module: Module) -> Module:
        if path:
            return module
        made: dict[int, Param] = {}
        weights = {}
        for place, layer in named_modules(module):
            if isinstance(weight := _weight_of(layer), QuantizedWeight):
                if id(weight) not in made:
                    made[id(weight)] = Param(in_c_order(weight.value)).no_grad()
                weights[place] = made[id(weight)]
        return _with_weights(module, weights)


def _weight_of(layer: Module) -> Param | QuantizedWeight | None:
    """The field itself. The attribute of an embedding with an adapter includes that."""
    weight = vars(layer).get("weight") if isinstance(layer, Linear | Embedding) else None
    return weight if isinstance(weight, Param | QuantizedWeight) else None


def _with_weights(model: Module, by_path: Mapping[str, Param | QuantizedWeight]) -> Module:
    result: Module = transform(model, _SetWeights(by_path))
    return result


class _SetWeights(ModuleMapper):
    def __init__(self, by_path: Mapping[str, Param | QuantizedWeight]) -> None:
        self.by_path = by_path

    def map_module(self, path: str, module: Module) -> Module:
        if path not in self.by_path:
            return module
        return Module.replace(module, weight=self.by_path[path])  # which LoraEmbedding's refuses
