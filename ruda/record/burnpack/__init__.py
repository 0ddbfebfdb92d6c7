"""Burnpack, the format of Burn's `.bpk` files."""

from .recorder import BurnpackRecorder as BurnpackRecorder
