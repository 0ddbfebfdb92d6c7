"""Burn's named msgpack format."""

from .recorder import BurnRecorder as BurnRecorder
