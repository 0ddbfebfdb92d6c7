"""One save in each format. Apart from the tests, so that a child process starts quickly."""

import numpy as np

from ruda.record import BurnpackRecorder, BurnRecorder, MsgpackRecorder, SafetensorsRecorder
from tests.record.helpers import module_tree

OLD = {"a": np.arange(3.0), "b": np.arange(4.0)}
NEW = {"a": np.ones(3), "b": np.random.default_rng(0).random(50_000)}
RECORDERS = {
    "model.ruda": MsgpackRecorder(),
    "model.mpk": BurnRecorder(),
    "model.mpk.gz": BurnRecorder(),
    "model.bpk": BurnpackRecorder(),
    "model.safetensors": SafetensorsRecorder(),
    "model.safetensors.index.json": SafetensorsRecorder(max_shard_bytes=24),
}


def save(values, path):
    RECORDERS[path.name].save(module_tree(values), path)
