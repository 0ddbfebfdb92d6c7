"""Low-rank adaptation (Hu et al., 2021): train two thin matrices beside each frozen weight."""

from collections.abc import Sequence
from typing import Any, Self

from ..module import ForeignLayout, Module, ModuleMapper, Param, ParamId
from ..module.must_use import must_use
from ..module.param import linked
from ..module.visitors import transform
from ..module.walker import matches
from ..tensor import Backend, Distribution, Tensor, dtypes
from ..tensor.decorator import on_base
from ..tensor.dtypes import DType
from ..tensor.shapes import Shape
from . import checks, functional
from . import targets as choosing
from .linear import SPARSE, Embedding, Linear
from .quantized_weight import QuantizedWeight


class LoraLinear(Linear):
    """y = x @ weight + bias + dropout(x) @ lora_a @ lora_b · alpha / rank. `Lora` makes these.

    `lora_a` is [d_input, rank]. `lora_b` is [rank, d_output] and starts at 0, so at first the
    layer computes what `base` does. `alpha` defaults to the rank. Beside a weight in half precision
    both are float32, and the output has the dtype that `base` gives.
    """

    def __init__(
        self, base: Linear, rank: int, alpha: float | None = None, dropout: float = 0.0
    ) -> None:
        if type(base) is not Linear:
            raise TypeError(f"LoraLinear: expected a Linear, got {type(base).__name__}")
        self.rank, self.scale, self.dropout = _settings("LoraLinear", rank, alpha, dropout)
        self.weight, self.bias, self.training = base.weight, base.bias, base.training
        (d_input, d_output), like = _form(base.weight)
        spread = Distribution.uniform(-(d_input**-0.5), d_input**-0.5)
        self.lora_a = Param(Tensor.random((d_input, rank), spread, *like))
        self.lora_b = Param(Tensor.zeros((rank, d_output), *like))

    def forward(self, x: Tensor) -> Tensor:
        name, p = "LoraLinear", self.dropout if self.training else 0
        (x,) = checks.operands(name, x, is_product=True)
        y = functional.linear(name, x, self.weight, self.bias)
        x, a, b = checks.operands(name, x, self.lora_a, self.lora_b, is_product=True)
        thin = functional.linear(name, functional.dropout(x, p), a)
        return functional.linear(name, thin * self.scale, b, y).astype(y.dtype)

    def _recorded_settings(self) -> dict[str, dict[str, float]]:
        return _alpha_of(self)

    def foreign_layout(self, layout: str) -> ForeignLayout:
        if layout != "pytorch":
            return ForeignLayout()
        names = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}
        return ForeignLayout(names, transpose=["weight", *names])


class LoraEmbedding(Embedding):
    """The rows of base.weight + lora_a @ lora_b · alpha / rank. `Lora` makes these.

    `lora_a` is [n, rank] and starts at 0. `lora_b` is [rank, d] and starts standard normal. The
    attribute `weight` is that whole sum, so a head that is tied to it sees the adapter, before
    merging as after. Records and `named_params` have the base's weight under that name.
    """

    def __init__(self, base: Embedding, rank: int, alpha: float | None = None) -> None:
        if type(base) is not Embedding:
            raise TypeError(f"LoraEmbedding: expected an Embedding, got {type(base).__name__}")
        vars(self).update(vars(base))
        self.rank, self.scale, _ = _settings("LoraEmbedding", rank, alpha, 0)
        (n, d), like = _form(base.weight)
        self.lora_a = Param(Tensor.zeros((n, rank), *like))
        self.lora_b = Param(Tensor.random((rank, d), Distribution.normal(), *like))

    @property
    def weight(self) -> Param:  # type: ignore[override]
        """The base's weight with the adapter added, made anew on each call."""
        base: Param | QuantizedWeight = vars(self)["weight"]
        like = base if isinstance(base, Param) else base.scales
        whole = _with_adapter(base.value, self.lora_a.value, self.lora_b.value, self.scale)
        return linked(like.id, whole, like._mapper._replace(cut=None))

    @must_use
    def replace(self, **fields: Any) -> Self:
        """As for any module, except for `weight`."""
        if "weight" in fields:
            raise TypeError(
                "LoraEmbedding: its `weight` includes the adapter, which a new one would get a "
                "second time; replace it before you map Lora, or after MergeLora"
            )
        return super().replace(**fields)

    def forward(self, indices: Tensor) -> Tensor:
        y = self._looked_up(vars(self)["weight"], indices, SPARSE.of(self))
        thin = self._looked_up(self.lora_a, indices, sparse=False)
        return (y + functional.linear("Embedding", thin * self.scale, self.lora_b)).astype(y.dtype)

    def project(self, x: Tensor) -> Tensor:
        name = "Embedding.project"
        y = functional.linear_transposed(name, x, vars(self)["weight"])
        thin = functional.linear_transposed(name, x, self.lora_b)
        return functional.linear(name, thin * self.scale, self.lora_a.value.T, y).astype(y.dtype)

    def _recorded_settings(self) -> dict[str, dict[str, float]]:
        return _alpha_of(self)

    def foreign_layout(self, layout: str) -> ForeignLayout:
        names = {"lora_a": "lora_embedding_A", "lora_b": "lora_embedding_B"}
        return ForeignLayout(names, list(names)) if layout == "pytorch" else ForeignLayout()


def _settings(name: str, rank: int, alpha: float | None, p: float) -> tuple[int, float, float]:
    rank = checks.count(name, "rank", rank)
    scale = 1.0 if alpha is None else checks.number(name, "alpha", alpha) / rank
    return rank, scale, checks.number(name, "dropout", p, 0, 1)


def _form(weight: Param | QuantizedWeight) -> tuple[Shape, tuple[Backend, DType]]:
    """A weight's shape, and the backend and dtype of its adapter. In half precision, small updates
    would be rounded away."""
    like = (weight.scales if isinstance(weight, QuantizedWeight) else weight)._form
    shape = weight.shape if isinstance(weight, QuantizedWeight) else like.shape
    return shape, (like.backend, dtypes.working(like.dtype))


def _with_adapter(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return (weight + (a * scale) @ b).astype(weight.dtype)


def _alpha_of(layer: LoraLinear | LoraEmbedding) -> dict[str, dict[str, float]]:
    """Records keep `alpha` with the adapter, which means another function under another one."""
    return {name: {"alpha": float(layer.scale * layer.rank)} for name in ("lora_a", "lora_b")}


class Lora(ModuleMapper):
    """`model.map(Lora(rank))` freezes the model and turns its `Linear` layers into `LoraLinear`.

    `targets` are globs over the layers' paths, such as "*.query". One that matches no `Linear`,
    such as "tokens", turns the embeddings that it matches into `LoraEmbedding`, which has no
    dropout. Each must match a layer.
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
        self._targets = choosing.globs("Lora", targets)

    def map_float(self, param: Param) -> Param:
        return param.no_grad()

    def map_module(self, path: str, module: Module) -> Module:
        if isinstance(module, LoraLinear | LoraEmbedding):
            raise ValueError(f"Lora: {path!r} already has an adapter; map MergeLora() first")
        if type(module) is Linear and choosing.selects(self._targets, path):
            module = LoraLinear(module, *self._adapter)
        return module if path else self._with_embeddings(module)  # the whole model comes last

    def _with_embeddings(self, model: Module) -> Module:
        adapted = choosing.paths_of(model, LoraLinear)
        others = [glob for glob in self._targets if not matches(glob, adapted)]
        if others:
            model = transform(model, _AdaptEmbeddings(others, *self._adapter[:2]))
        for glob in others:
            if not matches(glob, choosing.paths_of(model, LoraEmbedding)):
                layers = choosing.paths_of(model, Linear, LoraLinear, Embedding, LoraEmbedding)
                raise ValueError(
                    f"{choosing.no_match('Lora', glob, layers)}. A subclass gets no adapter, and "
                    "a layer in several places goes by its first path"
                )
        return model


class _AdaptEmbeddings(ModuleMapper):
    def __init__(self, targets: Sequence[str], rank: int, alpha: float | None) -> None:
        self.targets, self.rank, self.alpha = targets, rank, alpha

    def map_module(self, path: str, module: Module) -> Module:
        if type(module) is Embedding and choosing.selects(self.targets, path):
            return LoraEmbedding(module, self.rank, self.alpha)
        return module


class MergeLora(ModuleMapper):
    """`model.map(MergeLora())` adds each adapter to its weight, and leaves plain layers.

    What was frozen stays frozen. A merged weight gets a fresh id, since it may have been tied, and
    is in floats if it was quantized.
    """

    def map_module(self, path: str, module: Module) -> Module:
        if not isinstance(module, LoraLinear | LoraEmbedding):
            return module
        base = vars(module)["weight"]
        a, b = on_base(module.lora_a.value), on_base(module.lora_b.value)  # where nothing is cast
        merged = _with_adapter(base.value, a, b, module.scale)
        # The constructors would draw from the random stream.
        layer = object.__new__(Linear if isinstance(module, LoraLinear) else Embedding)
        if isinstance(base, Param):
            layer.weight = base.map(lambda _: merged)._with_id(ParamId())
        else:
            layer.weight = Param(merged).no_grad()
        for name in ("bias",) if isinstance(layer, Linear) else ("sparse", "padding_idx"):
            setattr(layer, name, getattr(module, name))
        layer.training = module.training
        return layer._freeze()
