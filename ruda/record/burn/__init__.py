"""Burn's named msgpack format, and the parts of its records that burnpack has too."""

from .recorder import BurnRecorder as BurnRecorder
