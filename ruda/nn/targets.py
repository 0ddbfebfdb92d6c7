"""The globs with which a mapper chooses layers."""

from collections.abc import Sequence

from ..module import Module
from ..module.records import abridged
from ..module.visitors import named_modules
from ..module.walker import matches


def globs(name: str, targets: str | Sequence[str]) -> list[str]:
    patterns = [targets] if isinstance(targets, str) else list(targets)
    if not patterns:
        raise ValueError(f'{name}: targets is empty; give a glob such as "*.query"')
    if not all(isinstance(glob, str) for glob in patterns):
        raise TypeError(f'{name}: targets are globs such as "*.query", got {targets!r}')
    return patterns


def selects(patterns: Sequence[str], path: str) -> bool:
    return any(matches(glob, [path]) for glob in patterns)


def paths_of(model: Module, *kinds: type) -> list[str]:
    """Those of the layers of these very classes."""
    return [path for path, layer in named_modules(model) if type(layer) in kinds]


def no_match(name: str, glob: str, layers: Sequence[str]) -> ValueError:
    return ValueError(
        f"{name}: {glob!r} matches no Linear or Embedding; there are: {abridged(layers) or 'none'}"
    )
