"""Functions that take a function of tensors."""

from .scan import scan as scan

__all__: list[str] = []  # `ruda` itself exports them
