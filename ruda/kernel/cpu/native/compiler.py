"""From a kernel's Python source to object code."""

from typing import Any

from .. import linker, machine
from . import intrinsics
from .translator import translate


def object_code(source: str, symbol: str) -> bytes:
    """Compile the function `kernel` of `source`, and export it as `symbol`."""
    namespace = {"__source__": source, **intrinsics.FOR_GENERATED_CODE}
    exec(source, namespace)
    kernel: Any = namespace["kernel"]
    llvm, target = machine.llvm(), machine.target_machine()
    module = llvm.parse_assembly(str(translate(kernel, symbol)))
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()  # LLVM ends the process at what is not valid
    # Kernels are vectorized and unrolled already, so the cheap passes are enough.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(module, passes)
    return exported(module, symbol, symbol)


def exported(module: Any, name: str, symbol: str) -> bytes:
    """The object code of an optimized module, in which only the function `name` can be found."""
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
