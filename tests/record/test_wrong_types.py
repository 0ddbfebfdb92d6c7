"""A record with an array, or another wrong value, in any place gives only a RecorderError."""

import numpy as np
import pytest

from ruda.optim import LBFGS, ExponentialMovingAverage, GradientsAccumulator, LossScaler
from ruda.record import BurnpackRecorder, BurnRecorder, RecorderError, SafetensorsRecorder
from tests.format_v1.test_format_v1 import CPU, Scalar, Tied, adam, loader, plateau, read
from tests.record.test_fuzz import with_each_node_replaced

VALUES = [np.arange(2), np.zeros(0), None, "text", [1], {"a": 1}]


READERS = {
    "module": ("module", lambda tree: Tied(CPU).load_record(tree)),
    "module to Burn": ("module", BurnRecorder().dumps),
    "module to burnpack": ("module", BurnpackRecorder().dumps),
    "module to safetensors": ("module", SafetensorsRecorder().dumps),
    "optimizer": ("optimizer", lambda x: adam(m := Scalar(0.9, CPU)).load_record(x, m)),
    "optimizer to Burn": ("optimizer_master", BurnRecorder().dumps),
    "optimizer to burnpack": ("optimizer_master", BurnpackRecorder().dumps),
    "accumulator": ("accumulator", lambda tree: GradientsAccumulator().load_record(tree, CPU)),
    "average": ("average", lambda x: ExponentialMovingAverage(Scalar(0.0, CPU)).load_record(x)),
    "loss scaler": ("loss_scaler", lambda tree: LossScaler().load_record(tree)),
    "schedule": ("schedule", lambda tree: plateau().load_record(tree)),
    "L-BFGS": ("lbfgs", lambda tree: LBFGS().init().load_record(tree, Scalar(2.25, CPU))),
    "loader": ("loader", lambda tree: loader().load_record(tree)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", READERS)
def test_nothing_else_is_raised(name):
    (file, load), refused = READERS[name], 0
    for tree in with_each_node_replaced(read(file), VALUES):
        try:
            load(tree)
        except RecorderError:
            refused += 1
    assert refused > len(VALUES)
