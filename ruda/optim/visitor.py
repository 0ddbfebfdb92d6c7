"""The visitors that gather a module's gradients, and that move them."""

from ..autodiff import Gradients
from ..module import Module, ModuleVisitor, Param, ParamId
from ..tensor import Backend, Tensor
from ..tensor.decorator import on_base
from ..tensor.partial import Gradient


def visit_all(module: Module, visitor: ModuleVisitor) -> None:
    """`module.visit`, and then what an override of it may have left out.

    Each visitor here ignores a parameter that it has seen.
    """
    module.visit(visitor)
    if type(module).visit is not Module.visit:
        Module.visit(module, visitor)


class GradientsParamsConverter(ModuleVisitor):
    """Takes each parameter's gradient out of `grads`, and files it in `by_id`."""

    def __init__(self, grads: Gradients, only: set[ParamId] | None) -> None:
        self.grads, self.only = grads, only
        self.by_id: dict[ParamId, Gradient] = {}

    def visit_float(self, param: Param) -> None:
        if self.only is not None and param.id not in self.only:
            return
        grad = self.grads._take(param._stored)
        if isinstance(grad, Tensor):
            cut = param._mapper.cut
            self.by_id[param.id] = on_base(grad) if cut is None else cut.holding(on_base(grad))
        elif grad is not None:
            self.by_id[param.id] = grad.map_tensors(on_base)


class GradientsParamsChangeDevice(ModuleVisitor):
    """Puts each parameter's gradient, on `backend`, in `moved`."""

    def __init__(self, backend: Backend, grads: dict[ParamId, Gradient]) -> None:
        self.backend, self.grads = backend, grads
        self.moved: dict[ParamId, Gradient] = {}

    def visit_float(self, param: Param) -> None:
        if param.id in self.grads and param.id not in self.moved:
            grad = self.grads[param.id]  # which keeps any tape that `ruda.grad` left it on
            self.moved[param.id] = grad.to_device(grad.backend._on_device(lambda _: self.backend))
