"""`Model`: a graph in ONNX's protocol buffers, and in its files."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..record import files
from ..record.errors import attempting
from ..record.paths import FilePath, expanded
from ..tensor import Tensor
from ..tensor.protocol import Array
from .formulas import Formula
from .general import General
from .graph import Graph, Node, Wire
from .operators import check_exportable, write
from .operators.table import OPSET
from .subject import Subject

MOST_BYTES = 2**31 - 2**26  # of weights in one file: protobuf's limit, less room for the nodes
SMALL_BYTES = 1024  # so small a tensor may be a shape, which must be at hand for checks
ALIGNMENT = 4096  # of external data, so that a runtime can map it


class Model:
    """`weights` are the large initializers, which are read only when they are needed."""

    def __init__(self, subject: Subject, general: General) -> None:
        program, self._name = general.program, type(subject.module).__name__
        check_exportable(program)
        self._graph = graph = Graph(subject.constants)
        inputs = [Wire(x.name, *form) for x, form in zip(subject.inputs, program.inputs)]
        self._axis_names: dict[object, str] = {
            wire.shape[axis]: name
            for x, wire in zip(subject.inputs, inputs)
            for axis, name in x.axes.items()
        }
        outputs = write(graph, program, list(map(graph.add_input, inputs)))
        for name, wire in zip(general.output_names, outputs):
            graph.add_output(name, wire)
            for axis, size in enumerate(wire.shape):
                if isinstance(size, Formula):
                    self._axis_names.setdefault(size, f"{name}_axis_{axis}")
        read = graph.needed()[1]
        used = {name: x for name, x in graph.initializers.items() if name in read}
        self.weights = {name: x for name, x in used.items() if _bytes(x) > SMALL_BYTES}
        self._small = {name: x for name, x in used.items() if name not in self.weights}

    def without_weights(self) -> onnx.ModelProto:
        """With all initializers but `weights`."""
        graph = self._graph_proto(self._graph, self._name)
        graph.initializer.extend(_tensor_proto(name, x) for name, x in self._small.items())
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph,
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="ruda",
        )

    def _graph_proto(self, graph: Graph, name: str) -> onnx.GraphProto:
        nodes = list(map(self._node_proto, graph.needed()[0]))
        return helper.make_graph(nodes, name, self._infos(graph.inputs), self._infos(graph.outputs))

    def _node_proto(self, node: Node) -> onnx.NodeProto:
        name, attrs = node.outputs[0], dict(node.attrs)
        for key, value in attrs.items():
            if isinstance(value, Graph):
                attrs[key] = self._graph_proto(value, f"{name}_{key}")
            elif isinstance(value, np.dtype):
                attrs[key] = helper.np_dtype_to_tensor_dtype(value)
        return helper.make_node(node.kind, node.inputs, node.outputs, name, **attrs)

    def _infos(self, wires: Sequence[Wire]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(
                x.name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [size if type(size) is int else self._axis_names.get(size) for size in x.shape],
            )
            for x in wires
        ]

    def save(self, path: FilePath) -> None:
        proto = self.without_weights()
        with attempting(f"save {os.fspath(path)!r}"), contextlib.ExitStack() as stack:
            temporary = stack.enter_context(files.replacing(path))
            if sum(map(_bytes, self.weights.values())) <= MOST_BYTES:
                _write_with_weights(proto, self.weights, temporary)
            else:  # both files are complete before either replaces an old one
                data = Path(f"{expanded(path)}.data")
                staged = stack.enter_context(files.replacing(data))
                proto.graph.initializer.extend(_write_external(self.weights, staged, data.name))
                temporary.write_bytes(proto.SerializeToString())


def _bytes(x: Tensor | Array) -> int:
    return x.size * x.dtype.itemsize


def _tensor_proto(name: str, x: Tensor | Array) -> onnx.TensorProto:
    return numpy_helper.from_array(np.asarray(x), name)


def _without_values(name: str, x: Tensor | Array) -> onnx.TensorProto:
    data_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    return onnx.TensorProto(name=name, dims=x.shape, data_type=data_type)


def _raw(x: Tensor | Array) -> Array:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _field_start(number: int, length: int) -> bytes:
    """What protobuf writes before a field of `length` bytes: its number and kind, and the length in
    groups of 7 bits."""
    start = bytearray([number << 3 | 2])
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])


def _write_with_weights(
    proto: onnx.ModelProto, weights: Mapping[str, Tensor | Array], path: Path
) -> None:
    """One weight at a time. Serializing a message that has them all would copy each thrice."""
    starts = []
    for name, weight in weights.items():
        tensor = _without_values(name, weight).SerializeToString()
        tensor += _field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, _bytes(weight))
        length = len(tensor) + _bytes(weight)
        starts.append(_field_start(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, length) + tensor)
    graph = proto.graph.SerializeToString()
    length = len(graph) + sum(map(len, starts)) + sum(map(_bytes, weights.values()))
    proto.ClearField("graph")
    with files.EagerWriter(path) as file:
        file.write(proto.SerializeToString())
        file.write(_field_start(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
        for start, weight in zip(starts, weights.values()):
            file.write(start)
            file.write(_raw(weight))


def _write_external(
    weights: Mapping[str, Tensor | Array], path: Path, location: str
) -> list[onnx.TensorProto]:
    """Write the values to `path`, and return tensors that point to them in the file `location`."""
    protos = []
    with files.EagerWriter(path) as file:
        for name, weight in weights.items():
            file.write(bytes(-file.tell() % ALIGNMENT))
            proto = _without_values(name, weight)
            proto.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": location, "offset": file.tell(), "length": _bytes(weight)}
            for key, value in place.items():
                proto.external_data.add(key=key, value=str(value))
            file.write(_raw(weight))
            protos.append(proto)
    return protos
