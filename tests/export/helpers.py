"""Exports a module, and compares onnxruntime's results with its own."""

import numpy as np
import onnx
import onnxruntime

from ruda import Module, Tensor, trees
from ruda.export import save_onnx


class Function(Module):
    """forward is `function(*layers, *inputs)`."""

    def __init__(self, function, *layers):
        self.function, self.layers = function, layers

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def tensors(arrays, backend):
    return trees.map_leaves(
        lambda x: Tensor(x, backend, x.dtype) if isinstance(x, np.ndarray) else x, tuple(arrays)
    )


class Exported:
    """The module's file, which has passed the checker. Inputs are given as arrays."""

    def __init__(self, folder, module, backend, example, dynamic_axes=None):
        self.module, self.backend, self.path = module, backend, folder / "model.onnx"
        save_onnx(module, tensors(example, backend), self.path, dynamic_axes)
        onnx.checker.check_model(self.path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(self.path, options)

    @property
    def graph(self):
        return onnx.load(self.path, load_external_data=False).graph

    @property
    def operators(self):
        return [node.op_type for node in self.graph.node]

    def run(self, *inputs):
        arrays = [x for x in trees.leaves(inputs) if isinstance(x, np.ndarray)]
        names = [x.name for x in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, arrays, strict=True)))

    def check(self, *inputs, tolerance=1e-4):
        """Returns the largest difference."""
        expected = trees.leaves(self.module.valid()(*tensors(inputs, self.backend)))
        largest = 0.0
        for actual, wanted in zip(self.run(*inputs), map(Tensor.numpy, expected), strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance)
            largest = np.abs(actual.astype(float) - wanted).max(initial=largest)
        return largest
