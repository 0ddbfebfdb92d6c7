"""Low-rank adaptation (Hu et al., 2021): train two thin matrices beside each frozen weight."""

from collections.abc import Sequence

from ..module import ForeignLayout, Module, ModuleMapper, Param, ParamId
from ..module.records import abridged
from ..module.visitors import named_modules
from ..module.walker import matches
from ..tensor import Distribution, Tensor
from ..tensor.decorator import on_base
from . import checks, functional
from .linear import Linear


class LoraLinear(Linear):
    """y = x @ weight + bias + dropout(x) @ lora_a @ lora_b · alpha / rank. `Lora` makes these.

    `lora_a` is [d_input, rank]. `lora_b` is [rank, d_output] and starts at 0, so at first the
    layer computes what `base` does. `alpha` defaults to the rank.
    """

    def __init__(
        self, base: Linear, rank: int, alpha: float | None = None, dropout: float = 0.0
    ) -> None:
        if type(base) is not Linear:
            raise TypeError(f"LoraLinear: expected a Linear, got {type(base).__name__}")
        self.rank, self.scale, self.dropout = _settings("LoraLinear", rank, alpha, dropout)
        self.weight, self.bias, self.training = base.weight, base.bias, base.training
        weight = base.weight.value
        (d_input, d_output), like = weight.shape, (weight.backend, weight.dtype)
        spread = Distribution.uniform(-(d_input**-0.5), d_input**-0.5)
        self.lora_a = Param(Tensor.random((d_input, rank), spread, *like))
        self.lora_b = Param(Tensor.zeros((rank, d_output), *like))

    def forward(self, x: Tensor) -> Tensor:
        name, p = "LoraLinear", self.dropout if self.training else 0
        params = self.weight, self.bias, self.lora_a, self.lora_b
        x, *base, a, b = checks.operands(name, x, *params, is_product=True)
        y = functional.linear(name, x, *base)
        thin = functional.linear(name, functional.dropout(x, p), a)
        return functional.linear(name, thin * self.scale, b, y)

    def _recorded_settings(self) -> dict[str, dict[str, float]]:
        """Records keep `alpha` with the adapter, which means another function under another one."""
        return {name: {"alpha": float(self.scale * self.rank)} for name in ("lora_a", "lora_b")}

    def foreign_layout(self, layout: str) -> ForeignLayout:
        if layout != "pytorch":
            return ForeignLayout()
        names = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}
        return ForeignLayout(names, transpose=["weight", *names])


def _settings(name: str, rank: int, alpha: float | None, p: float) -> tuple[int, float, float]:
    rank = checks.count(name, "rank", rank)
    scale = 1.0 if alpha is None else checks.number(name, "alpha", alpha) / rank
    return rank, scale, checks.number(name, "dropout", p, 0, 1)


class Lora(ModuleMapper):
    """`model.map(Lora(rank))` freezes the model and turns its `Linear` layers into `LoraLinear`.

    `targets` are globs over the layers' paths, such as "*.query". Each must match a layer.
    """

    def __init__(
        self,
        rank: int,
        alpha: float | None = None,
        dropout: float = 0.0,
        *,
        targets: str | Sequence[str] = "*",
    ) -> None:
        _settings("Lora", rank, alpha, dropout)
        self._adapter = rank, alpha, dropout
        self._targets = [targets] if isinstance(targets, str) else list(targets)
        if not self._targets:
            raise ValueError('Lora: targets is empty; give a glob such as "*.query"')

    def map_float(self, param: Param) -> Param:
        return param.no_grad()

    def map_module(self, path: str, module: Module) -> Module:
        if isinstance(module, LoraLinear):
            raise ValueError(f"Lora: {path!r} already has an adapter; map MergeLora() first")
        if type(module) is Linear and any(matches(glob, [path]) for glob in self._targets):
            module = LoraLinear(module, *self._adapter)
        if not path:  # the whole model comes last
            self._check_targets(module)
        return module

    def _check_targets(self, model: Module) -> None:
        kinds = {path: type(layer) for path, layer in named_modules(model)}
        for glob in self._targets:
            if not matches(glob, [path for path in kinds if kinds[path] is LoraLinear]):
                layers = abridged([path for path in kinds if kinds[path] in (Linear, LoraLinear)])
                raise ValueError(f"Lora: {glob!r} matches no Linear; there are: {layers or 'none'}")


class MergeLora(ModuleMapper):
    """`model.map(MergeLora())` adds each adapter to its weight, and leaves plain `Linear` layers.

    What was frozen stays frozen. A merged weight gets a fresh id, since it may have been tied.
    """

    def map_module(self, path: str, module: Module) -> Module:
        if not isinstance(module, LoraLinear):
            return module
        weight = module.weight.value
        a, b = on_base(module.lora_a.value), on_base(module.lora_b.value)  # where nothing is cast
        merged = (weight + (a * module.scale) @ b).astype(weight.dtype)
        layer = object.__new__(Linear)  # the constructor would draw from the random stream
        layer.weight = module.weight.map(lambda _: merged)._with_id(ParamId())
        layer.bias, layer.training = module.bias, module.training
        return layer._freeze()
