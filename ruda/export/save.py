"""`save_onnx`."""

import os
from collections.abc import Sequence

from ..module import Module
from ..record.paths import FilePath
from .general import generalized
from .probes import Probes
from .subject import DynamicAxes, Subject


def save_onnx(
    module: Module,
    inputs: Sequence[object],
    path: FilePath,
    dynamic_axes: DynamicAxes | None = None,
) -> None:
    """Write what `module.valid()(*inputs)` computes as an ONNX model of opset 23.

    The file is written whole or not at all. Weights that pass 2 GiB go into a second file, whose
    name is that of the first with ".data" added.

    Args:
        inputs: a tuple with an example of each argument of `forward`. The tensors in it become the
            graph's inputs, under the names of the arguments. Anything else is fixed.
        dynamic_axes: `{input position: {axis: name}}`, for the axes that may have any size from 1.
            Axes with the same name have the same size.

    Raises:
        ExportError: if the module uses an op that ONNX lacks, reads a tensor's values in Python,
            or depends on a dynamic size in a way that a graph cannot follow.
    """
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise ImportError("save_onnx: this needs onnx; pip install 'ruda[onnx]'") from error
    from .checking import check_other_paths
    from .model import Model

    if not isinstance(path, str | os.PathLike):  # before the work, which may take minutes
        raise TypeError(f"save_onnx: path must be the path of a file, got {type(path).__name__}")
    subject = Subject(module, inputs, dynamic_axes)
    probes = Probes(subject)
    probes.explore()
    general = generalized(subject, probes)
    model = Model(subject, general)
    check_other_paths(subject, model, general.program, general.others)
    model.save(path)
