"""The tensors that become initializers."""

import hashlib

from ..tensor import Tensor
from ..tensor.decorator import on_base
from ..tensor.protocol import Array
from .program import Constant

UNNAMED = "/constant_"


class Constants:
    """They are shared by all traces. A tensor without a path is named by its content, so that two
    traces agree on it only if its values do."""

    def __init__(self) -> None:
        self._values: dict[str, Tensor | Array] = {}
        self._by_id: dict[int, tuple[Tensor, Constant]] = {}  # which keeps the id in use

    def named(self, path: str, tensor: Tensor) -> Constant:
        self._values[path] = tensor
        return Constant(path)

    def of_array(self, array: Array) -> Constant:
        digest = hashlib.sha256(f"{array.shape}{array.dtype}".encode() + array.tobytes())
        name = UNNAMED + digest.hexdigest()[:16]
        self._values.setdefault(name, array)
        return Constant(name)

    def of_tensor(self, tensor: Tensor) -> Constant:
        tensor = on_base(tensor)
        if id(tensor) not in self._by_id:
            self._by_id[id(tensor)] = tensor, self.of_array(tensor.numpy())
        return self._by_id[id(tensor)][1]

    def __getitem__(self, constant: Constant) -> Tensor | Array:
        return self._values[constant.name]
