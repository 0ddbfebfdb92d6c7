"""Burn's enum `Activation`, whose variant is in a record as one part of a path."""

import functools
from collections.abc import Iterable

from ruda import trees
from ruda.record.errors import RecorderError, brief
from ruda.tensor import Tensor

# Each variant of Burn 0.21, and the function or layer of `ruda.nn` that computes it.
VARIANTS = {
    "Celu": "celu",
    "Elu": "elu",
    "Gelu": "gelu",
    "HardShrink": "hard_shrink",
    "HardSigmoid": "hard_sigmoid",
    "HardSwish": "hard_swish",
    "LeakyRelu": "leaky_relu",
    "PRelu": "PRelu",
    "Relu": "relu",
    "Selu": "selu",
    "Shrink": "shrink",
    "Sigmoid": "sigmoid",
    "SoftShrink": "soft_shrink",
    "Softplus": "softplus",
    "Softsign": "softsign",
    "SwiGlu": "SwiGlu",
    "Tanh": "tanh",
    "ThresholdedRelu": "thresholded_relu",
}
WITH_PARAMS = ("PRelu", "SwiGlu")
# A layer such as `nn.Relu` has the name of its variant.
_VARIANT_NAMED = {name: variant for variant, own in VARIANTS.items() for name in (variant, own)}


def origin(activation: object) -> tuple[str, str]:
    """The Python module that defines a function or a layer, and its name there."""
    function = activation.func if type(activation) is functools.partial else activation
    scope = getattr(function, "__globals__", {})  # since `wraps` copies `__module__`
    home = scope.get("__name__", type(function).__module__)
    # The methods that `Tensor` makes from ops have their own name only in `__qualname__`.
    return home, getattr(function, "__qualname__", type(function).__name__).rpartition(".")[2]


def is_own(activation: object) -> bool:
    """Whether it is one of ruda's activations or a method of `Tensor`, which are made of ops."""
    return origin(activation)[0] in ("ruda.nn.activations", Tensor.__module__)


def variant_of(activation: object) -> str | None:
    """Burn's name for an activation, or None if Burn has none or it is a user's."""
    home, name = origin(activation)
    return _VARIANT_NAMED.get(name) if home.startswith("ruda.") else None


def check_activations(module: object, paths: Iterable[str]) -> None:
    """Raise if the paths of a record in Burn's layout name another activation than the module's.

    Nothing is known of a user's own function, so it may stand for any.
    """
    for path in paths:
        names = path.split(".")
        for depth, saved in enumerate(names):
            if saved not in VARIANTS:
                continue
            activation = functools.reduce(_field, names[:depth], module)
            variant = variant_of(activation)
            if variant != saved and (variant is not None or is_own(activation)):
                raise RecorderError(
                    f"{brief('.'.join(names[:depth]))} is {saved} in the record, but "
                    f"{origin(activation)[1]} in the module, so its outputs would differ; "
                    f"build the layer with nn.{VARIANTS[saved]} there"
                )


def _field(node: object, burn_name: str) -> object:
    """What a module or a container holds under a name of Burn's, or None."""
    foreign_layout = getattr(type(node), "foreign_layout", None)
    if foreign_layout is None:
        items = trees.children(node) or {}
        return next((item for key, item in items.items() if str(key) == burn_name), None)
    own_names = {foreign: own for own, foreign in foreign_layout(node, "burn").rename.items()}
    return getattr(node, own_names.get(burn_name, burn_name), None)
