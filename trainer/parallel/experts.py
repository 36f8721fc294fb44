"""Expert parallelism. Each rank of an *expert group* holds a part of every layer's experts.

A token's rows travel to its experts and back by all-to-all, and none is dropped. The host must know how many rows
arrive, which takes one host sync for each layer and micro-batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from keepstep.trainer.external.experts import Experts, reordered
from keepstep.trainer.parallel.meters import Meters


class Plan(NamedTuple):
    """How one pass's rows travel."""

    sent: list[int]  # the number of rows, for each rank of the group
    received: list[int]
    order: Tensor  # sorts the received rows by expert
    inverse: Tensor
    ends: Tensor  # where the rows of each of this rank's experts end


class ExpertParallel:
    """Divides one layer's experts, with their biases and adapters, among the ranks of `group`."""

    def __init__(
        self, experts: Experts, group: dist.ProcessGroup, meters: Meters, divide: Callable[[Tensor], Tensor]
    ) -> None:
        """`divide` gives this rank's part of a stack, in the form that the engine needs."""
        self._experts, self._group, self._meters = experts, group, meters
        self.shift = 0  # that of the present batch
        for module in experts.module.modules():
            for name, stack in list(module.named_parameters(recurse=False)):
                module.register_parameter(name, nn.Parameter(divide(stack.detach()), stack.requires_grad))
        experts.run = self._run
        meters.expert_modules.append(experts.module)

    def _run(self, rows: Tensor, ends: Tensor) -> Tensor:
        meters, stopwatch = self._meters, self._meters.stopwatch
        activity = stopwatch.activity
        if not ModuleTracker().is_bw:  # a recomputation takes the plan of its forward pass
            self._plan = self._make_plan(ends)
        plan = self._plan
        meters.note_result(rows)
        own_rows = reordered(self._exchange(rows, plan.sent, plan.received), plan.order, plan.inverse)
        # The experts' time follows their load, so it is left out of "forward", by which slow nodes are found.
        results = self._experts.run_own(own_rows, plan.ends)
        meters.note_result(results, of_experts=True)
        returned = self._exchange(reordered(results, plan.inverse, plan.order), plan.received, plan.sent)
        stopwatch.switch(activity)
        if own_rows.requires_grad:
            own_rows.register_hook(lambda gradient: meters.note_result(gradient, of_experts=True))
        if returned.requires_grad:
            returned.register_hook(meters.note_result)
        return returned

    def _make_plan(self, ends: Tensor) -> Plan:
        ranks = self._group.size()
        sent = ends.diff(prepend=ends.new_zeros(1)).view(ranks, -1)  # by rank, and by that rank's expert
        self._meters.note_result(sent)
        received = torch.empty_like(sent)
        with self._meters.stopwatch("communication"):
            dist.all_to_all_single(received, sent, group=self._group)
            sent_rows, received_rows = read_sizes(torch.stack([sent.sum(1), received.sum(1)]))
        places = torch.arange(sum(received_rows), device=ends.device)
        cells = torch.searchsorted(received.flatten().cumsum(0), places, right=True)
        sources, experts = cells // sent.shape[1], cells % sent.shape[1]
        # An expert's rows are in the order of the batch's shares, so a replay that moves the shares has the same bits.
        order = (experts * ranks + (sources + self.shift) % ranks).argsort(stable=True)
        return Plan(sent_rows, received_rows, order, order.argsort(), received.sum(0).cumsum(0))

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived: Tensor = _AllToAll.apply(rows, sent, received, self._group, self._meters)  # type: ignore[no-untyped-call]
        return arrived


def read_sizes(sizes: Tensor) -> list[list[int]]:
    """The layer's host sync."""
    return sizes.tolist()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup, meters: Meters
    ) -> Tensor:
        ctx.way_back = received, sent, group, meters
        arrived = rows.new_empty(sum(received), rows.shape[1])
        with meters.stopwatch("communication"):
            dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        meters.note_received(arrived)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None, None  # type: ignore[no-untyped-call]
