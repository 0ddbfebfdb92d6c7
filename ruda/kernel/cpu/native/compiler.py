"""From a kernel's Python source to object code."""

from typing import Any

import numba

from .. import machine
from . import intrinsics


def object_code(source: str, symbol: str) -> bytes:
    """Compile the function `kernel` of `source`, and export it as `symbol`.

    It keeps numba's calling convention: two pointers, for a result and an error, come first.
    """
    namespace: dict[str, Any] = {"__name__": __name__, **intrinsics.FOR_GENERATED_CODE}
    exec(source, namespace)
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    signature = "void(int64, int64, int64)"
    kernel = numba.njit(signature, error_model="numpy", **options)(namespace["kernel"])
    module = machine.llvm().parse_assembly(kernel.inspect_llvm(kernel.signatures[0]))
    entry, *helpers = (function for function in module.functions if not function.is_declaration)
    entry.name = symbol
    for private in (*helpers, *(v for v in module.global_variables if not v.is_declaration)):
        private.linkage = "internal"
    code: bytes = machine.target_machine().emit_object(module)
    return code
