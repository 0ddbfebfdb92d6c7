"""The fused step gives the bits of `rule.step`, whatever the user keeps or changes."""

import copy

import pytest

from ruda import Module, Param, Tensor
from ruda.optim import Adam, GradientClipping, GradientsParams


class Pair(Module):
    def __init__(self, backend):
        self.a, self.b = Param(Tensor([1.0, -2.0], backend)), Param(Tensor([3.0], backend))


def gradients(model):
    loss = (model.a.value**3).sum() + (model.b.value**2).sum()
    return GradientsParams.from_grads(loss.backward(), model)


def eventful_run(backend, rule):
    """Every model and gradient that a user could have kept, read at the very end."""
    model, optim, kept = Pair(backend), rule.init(), []
    for step in range(24):
        grads = gradients(model)
        if step == 3:
            kept.append(grads.get(model.a.id))
        elif step == 6:
            grads.remove(model.b.id)
        elif step == 8:
            grads.remove(model.a.id)
        elif step == 11:
            kept.append(copy.deepcopy(optim).step(0.5, model, gradients(model)).a.value)
            record = optim.to_record()
        elif step == 14:
            optim.load_record(record)
        elif step == 17:
            wrong = gradients(model)
            wrong.register(model.b.id, Tensor([1.0, 2.0], backend))
            with pytest.raises(ValueError, match="b has shape"):
                optim.step(0.1, model, wrong)
        elif step == 21:
            optim.with_grad_clipping(GradientClipping.value(0.1))
        model = optim.step(0.1 / (step + 1), model, grads)
        kept += [model.a.value, model.b.value]
    return [tensor.tolist() for tensor in kept]


def test_the_fused_step_gives_the_bits_of_the_rule_itself(backend):
    class Unfused(Adam):
        def step(self, *args):
            return super().step(*args)

    assert eventful_run(backend, Adam()) == eventful_run(backend, Unfused())
