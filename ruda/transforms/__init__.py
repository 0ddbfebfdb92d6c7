"""Functions that take a function of tensors."""

from .scan import scan

__all__ = ["scan"]
