"""Compiles the optimizer's kernels with numba, to which the intrinsics are new functions."""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, compiler_lock, registry
from numba.extending import intrinsic, models, register_model

from .. import machine
from .calls import Intrinsic
from .compiler import exported
from .intrinsics import FOR_GENERATED_CODE
from .vectors import I64, Vector, vector_type

# For a function that only machine code calls, and that cannot raise.
_OPTIONS = {
    "nopython": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
    "error_model": "numpy",
}


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"vector_{element}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, vector_type(kind.element))


def _emit(function: Intrinsic, builder: Any, kinds: Any, values: Any) -> Any:
    args = [
        Vector(builder, value, kind.element) if isinstance(kind, VectorType) else value
        for kind, value in zip(kinds, values)
    ]
    return function.emit(builder, *args)


@functools.cache
def _result_type(function: Intrinsic, kinds: tuple[Any, ...]) -> Any:
    """Found by writing the call into a function that is thrown away."""
    scalars = {types.int64: I64, types.float64: ir.DoubleType(), types.boolean: ir.IntType(1)}
    signature = [scalars[x] if x in scalars else vector_type(x.element) for x in kinds]
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), signature), "scratch")
    result = _emit(function, ir.IRBuilder(scratch.append_basic_block()), kinds, scratch.args)
    if isinstance(result, Vector):
        return VectorType(result.dtype)
    return types.none if result is None else types.int64 if result.type == I64 else types.float64


@functools.cache
def _for_numba(function: Intrinsic) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (kinds,), (packed,) = signature.args, values
        unpacked = [builder.extract_value(packed, at) for at in range(len(kinds))]
        result = _emit(function, builder, kinds, unpacked)
        result = context.get_dummy_value() if result is None else result
        return result.value if isinstance(result, Vector) else result

    def typed(context: Any, *kinds: Any) -> Any:
        kinds = tuple(types.int64 if isinstance(x, types.Integer) else x for x in kinds)
        return _result_type(function, kinds)(types.StarArgTuple(kinds)), generate

    return intrinsic(typed)


class _Unloaded(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Optimized code that numba does not load. A missing name would end the process if it did."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


def object_code(source: str, symbol: str) -> bytes:
    """Compile the function `kernel` of `source` as `numba.njit` would, under a new name."""
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(source, namespace)
    for name in FOR_GENERATED_CODE.keys() & namespace["kernel"].__code__.co_names:
        value = FOR_GENERATED_CODE[name]
        namespace[name] = _for_numba(value) if isinstance(value, Intrinsic) else value
    target, flags = registry.cpu_target, compiler.Flags()
    target.options.parse_as_flags(flags, _OPTIONS)
    flags.no_compile = True
    library = _Unloaded(target.target_context.codegen(), "kernel")
    contexts, signature = (target.typing_context, target.target_context), (types.int64,) * 3
    with compiler_lock.global_compiler_lock:
        result = compiler.compile_extra(
            *contexts, namespace["kernel"], signature, types.none, flags, {}, library
        )
        library._ensure_finalized()
    module = machine.llvm().parse_assembly(library.get_llvm_str())
    return exported(module, result.fndesc.llvm_func_name, symbol)
