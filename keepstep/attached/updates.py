"""Follows the steps of a script's optimizers. It leaves out the update of a step that is to be skipped."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from keepstep.attached.optimizers import parameters_of
from keepstep.attached.sharding import local_part


class Updates:
    def __init__(
        self, optimizers: Sequence[Optimizer], objects: Collection[Any], skipped: Collection[int], checks: bool
    ) -> None:
        """With `checks`, gradients are checked too, so that a bad one is found in its own step."""
        self._optimizers, self._skipped, self._checks = optimizers, skipped, checks
        self._accumulating = [obj for obj in objects if hasattr(obj, "has_pending_gradients")]
        self._modules = [obj for obj in objects if isinstance(obj, nn.Module)]
        self.is_skipping = self.has_updated = False
        self._norms: list[Tensor] = []
        self._buffers: list[tuple[Tensor, Tensor]] = []
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(lambda optimizer, *_: self._before_update(optimizer))

    def begin_step(self, step: int) -> None:
        self.is_skipping, self.has_updated, self._norms = step in self._skipped, False, []
        if self.is_skipping:  # its forward pass may put NaN into running statistics
            self._buffers = [(buffer, buffer.clone()) for module in self._modules for buffer in module.buffers()]

    def end_step(self) -> bool:
        """Returns whether the step's gradients were finite, as far as they were checked."""
        for buffer, before in self._buffers:
            buffer.detach().copy_(before)
        self._buffers = []
        return all(norm.isfinite() for norm in self._norms)

    def has_pending_gradients(self) -> bool:
        """Whether this step has computed gradients for a later one. A scaler's skipped update leaves infinite ones."""
        if self._accumulating:
            return any(obj.has_pending_gradients() for obj in self._accumulating)
        if self.has_updated:
            return False
        norm = _norm([weight for optimizer in self._optimizers for weight in parameters_of(optimizer)])
        return bool(norm.isfinite() and norm > 0)

    def _before_update(self, optimizer: Optimizer) -> None:
        self.has_updated = True
        if self.is_skipping:
            for weight in parameters_of(optimizer):
                weight.grad = None
        elif self._checks and not hasattr(optimizer, "found_inf"):  # with that, a scaler has it skip bad updates itself
            self._norms.append(_norm(parameters_of(optimizer)))


def _norm(weights: list[Tensor]) -> Tensor:
    gradients = [local_part(weight.grad) for weight in weights if weight.grad is not None]
    return torch.nn.utils.get_total_norm([each.coalesce().values() if each.is_sparse else each for each in gradients])
