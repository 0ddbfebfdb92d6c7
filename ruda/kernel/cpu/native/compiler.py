"""From a kernel's Python source to object code."""

from typing import Any

from numba import types
from numba.core import codegen, compiler, compiler_lock, registry

from .. import linker, machine
from . import intrinsics

_OPTIONS = {**intrinsics.BARE, "nopython": True}


class _Unloaded(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Optimized code that numba does not load. A missing name would end the process if it did."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


def object_code(source: str, symbol: str) -> bytes:
    """Compile the function `kernel` of `source`, and export it as `symbol`.

    It keeps numba's calling convention: two pointers, for a result and an error, come first.
    """
    namespace: dict[str, Any] = {"__name__": __name__, **intrinsics.FOR_GENERATED_CODE}
    exec(source, namespace)
    text, name = _optimized(namespace["kernel"])
    module = machine.llvm().parse_assembly(text)
    for value in (*module.functions, *module.global_variables):
        if value.name == name:
            value.name = symbol
        elif value.name.startswith("llvm."):
            continue
        elif value.is_declaration:
            value.name = linker.C_PREFIX + value.name
        else:
            value.linkage = "internal"
    code: bytes = machine.target_machine().emit_object(module)
    return code


def _optimized(function: Any) -> tuple[str, str]:
    """The LLVM module that `numba.njit` would make of `function`, and its name there."""
    target, flags = registry.cpu_target, compiler.Flags()
    target.options.parse_as_flags(flags, _OPTIONS)
    flags.no_compile = True
    library = _Unloaded(target.target_context.codegen(), "kernel")
    contexts, signature = (target.typing_context, target.target_context), (types.int64,) * 3
    with compiler_lock.global_compiler_lock:
        result = compiler.compile_extra(
            *contexts, function, signature, types.none, flags, {}, library
        )
        library._ensure_finalized()
    return library.get_llvm_str(), result.fndesc.llvm_func_name
