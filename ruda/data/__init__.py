"""Batches from arrays and data sets, in an order that can be saved and resumed."""

from .collate import default_collate
from .loader import DataLoader

__all__ = ["DataLoader", "default_collate"]
