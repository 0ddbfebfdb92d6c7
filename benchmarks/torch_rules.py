"""Lion and Adan, which `torch.optim` lacks, on PyTorch's in-place multi-tensor ops."""

import math

import torch
from torch import Tensor


class _Rule:
    buffers: int

    def __init__(self, params: list[Tensor], lr: float, all_at_once: bool) -> None:
        self.lr, self.time = lr, 0
        self.groups = [params] if all_at_once else [[param] for param in params]
        self.states = [
            [[torch.zeros_like(param) for param in group] for _ in range(self.buffers)]
            for group in self.groups
        ]

    @torch.no_grad()
    def step(self) -> None:
        self.time += 1
        for params, state in zip(self.groups, self.states):
            self.update(params, [param.grad for param in params], *state)


class Lion(_Rule):
    buffers = 1

    def update(self, params: list[Tensor], grads: list[Tensor], moments: list[Tensor]) -> None:
        directions = torch._foreach_lerp(moments, grads, 0.1)
        torch._foreach_sign_(directions)
        torch._foreach_add_(params, directions, alpha=-self.lr)
        torch._foreach_lerp_(moments, grads, 0.01)


class Adan(_Rule):
    buffers = 4

    def update(self, params: list[Tensor], grads: list[Tensor], *state: list[Tensor]) -> None:
        means, differences, squares, work = state  # between steps `work` holds the last gradient
        if self.time == 1:
            torch._foreach_copy_(work, grads)
        torch._foreach_neg_(work)
        torch._foreach_add_(work, grads)
        torch._foreach_lerp_(means, grads, 0.02)
        torch._foreach_lerp_(differences, work, 0.08)
        torch._foreach_mul_(work, 0.92)
        torch._foreach_add_(work, grads)
        torch._foreach_mul_(squares, 0.99)
        torch._foreach_addcmul_(squares, work, work, 0.01)
        spreads = torch._foreach_sqrt(squares)
        torch._foreach_div_(spreads, math.sqrt(1 - 0.99**self.time))
        torch._foreach_add_(spreads, 1e-8)
        torch._foreach_addcdiv_(params, means, spreads, -self.lr / (1 - 0.98**self.time))
        torch._foreach_addcdiv_(
            params, differences, spreads, -self.lr * 0.92 / (1 - 0.92**self.time)
        )
        torch._foreach_copy_(work, grads)
