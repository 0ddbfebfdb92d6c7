"""The second tier of ops, by topic. Each is defined by its decomposition into other ops.

A backend may have a kernel for one. Where a tuple is returned, the first element is the result and
the others are saved for the backward op that follows it in its file.
"""

from . import (
    activations,
    attention,
    convolution,
    ctc,
    lookup,
    norms,
    quantized,
    reductions,
    scan,
    softmax,
)

__all__ = [
    "activations",
    "attention",
    "convolution",
    "ctc",
    "lookup",
    "norms",
    "quantized",
    "reductions",
    "scan",
    "softmax",
]
