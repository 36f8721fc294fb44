"""Sums gradients over replicas, overlapped with the backward pass.

torch's DistributedDataParallel regroups its buckets after the first step. That changes the order of the
sums, so on three or more ranks a resumed run drifts from an undisturbed one. These buckets never change.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Bucket:
    """Parameters whose gradients are views of one buffer, reduced as soon as the last of them is ready."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        sizes = [p.numel() for p in self._parameters]
        self.gradients = torch.zeros(sum(sizes), device=self._parameters[0].device)
        self._awaited = 0
        self._reduction: dist.Work | None = None
        for parameter, view in zip(self._parameters, self.gradients.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
            parameter.register_post_accumulate_grad_hook(self._ready)

    def arm(self) -> None:
        """The next backward pass is the step's last."""
        self._awaited = len(self._parameters)

    def wait(self) -> None:
        assert self._reduction, "a parameter got no gradient"
        self._reduction.wait()
        self._reduction = None

    def _ready(self, _: Tensor) -> None:
        if self._awaited == 1:
            self._reduction = dist.all_reduce(self.gradients, async_op=True)
        self._awaited = max(0, self._awaited - 1)
