"""The case of `on_host`, with a backward of its own."""

import numpy as np

import ruda
from tests.tensor.drawing import case, unary


@ruda.custom_gradient
def _sine(x):
    return ruda.on_host(np.sin, x.shape, x.dtype, x), lambda grad: grad * x.cos()


case(unary(_sine, lambda t, x: x.sin()), "on_host")
