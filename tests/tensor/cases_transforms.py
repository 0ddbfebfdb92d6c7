"""The ops that transforms bring."""

import numpy as np

import ruda
from ruda.tensor.composites.scan import DETACH
from ruda.tensor.dispatch import apply
from tests.tensor.drawing import case, unary


@ruda.custom_gradient
def _sine(x):
    return ruda.on_host(np.sin, x.shape, x.dtype, x), lambda grad: grad * x.cos()


case(unary(_sine, lambda t, x: x.sin()), "on_host")
case(unary(lambda x: x * apply(DETACH, x).sign(), lambda t, x: x.abs()), "detach")
