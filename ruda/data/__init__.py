"""Batches from arrays, data sets and streams, in an order that can be saved and resumed."""

from .collate import default_collate
from .loader import DataLoader
from .padding import pad_collate
from .samplers import LengthSampler, WeightedSampler

__all__ = ["DataLoader", "LengthSampler", "WeightedSampler", "default_collate", "pad_collate"]
