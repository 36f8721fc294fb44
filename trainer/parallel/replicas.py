"""Data parallelism (DDP), with a whole model on each rank. Gradients are summed during the backward pass.

Under expert parallelism a rank has only some experts, whose gradients are summed over the ranks that have the same.

torch's DistributedDataParallel regroups its buckets after the first step. That changes the order of the
sums, so on three or more ranks a resumed run drifts from an undisturbed one. These buckets never change.
"""

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from keepstep.checkpoint.boxes import Box, row_share
from keepstep.trainer.config import Config
from keepstep.trainer.config.dims import ParallelDims
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.parallel import blocks, models, precision
from keepstep.trainer.parallel.experts import ExpertParallel
from keepstep.trainer.parallel.meters import Meters
from keepstep.trainer.parallel.param_shard import Copies, ParamShard
from keepstep.trainer.parallel.whole_matrices import Owners
from keepstep.trainer.parallel.working import WorkingWeights
from keepstep.world import World


class Replicas:
    """The `ParallelModel` for DDP. It avoids FSDP and the compiler, whose imports take a third of the start-up."""

    keeps_gradients = True

    def __init__(self, config: Config, world: World) -> None:
        self._config, self._world = config, world
        self._autocast = torch.autocast(world.device.type, torch.bfloat16, enabled=config.precision.kind != "fp32")
        self._model = models.build(config)
        precision.convert(self._model, config, world.device)
        blocks.tune(self._model, config, world.device)
        self.stages = [self._model]
        self.meters = Meters(self.stages, world.device)
        self.owners = Owners(None, world.rank, world.size, self._box_of)
        self._unreduced = deque[Bucket]()  # the buckets not yet reduced, during a step's last backward pass
        self._shapes = {name: tuple(weight.shape) for name, weight in self._model.weights().items()}
        self._ep, self._experts = ParallelDims.of(config, world.size).ep, list[ExpertParallel]()
        self._expert_replicas: dist.ProcessGroup | None = None
        if self._ep > 1:
            self._divide_experts(cast(ExternalModel, self._model))

    def _divide_experts(self, model: ExternalModel) -> None:
        ep, ranks = self._ep, self._world.size
        group, _ = dist.new_subgroups(ep)
        self._expert_replicas, _ = dist.new_subgroups_by_enumeration([[*range(n, ranks, ep)] for n in range(ep)])
        for layer in model.experts:
            self._experts.append(ExpertParallel(layer, group, self.meters, lambda stack: stack[: len(stack) // ep]))

    def allocate(self) -> None:
        models.allocate(self._model, self._world.device)
        config = self._config
        self._working = WorkingWeights(self._model, config.model, config.train, config.precision, self._note_gradient)
        self._stacks, self._buckets = self.meters.expert_weights(), list[Bucket]()
        for group in _in_backward_order(self._model):
            if stacks := [weight for weight in group if weight in self._stacks]:
                self._buckets.append(Bucket(stacks, self._expert_replicas))
            if others := [weight for weight in group if weight not in self._stacks]:
                self._buckets.append(Bucket(others))
        self._bucket_of: dict[Tensor, Bucket] = {
            parameter: bucket for bucket in self._buckets for parameter in bucket.parameters
        }
        for parameter in self._bucket_of:
            parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def _box_of(self, param: ParamShard, rank: int) -> Box:
        parts = self._ep if param.parameter in self._stacks else 1
        return row_share(param.shape, rank % parts, parts).share(rank // parts, self._world.size // parts)

    def holdings(self) -> list[ParamShard]:
        """A replica owns the rows that FSDP would give it, so the two layouts write the same files."""
        rank, ranks, found = self._world.rank, self._world.size, []
        for name, weight in self._model.weights().items():
            parts, group = (self._ep, self._expert_replicas) if weight in self._stacks else (1, None)
            copies = (
                [Copies(rank // parts, ranks // parts, partial(dist.all_reduce, group=group))] if ranks > parts else []
            )
            shape, working = self._shapes[name], self._working.copies.get(weight)
            found.append(ParamShard(name, weight, shape, row_share(shape, rank % parts, parts), copies, working))
        return found

    def backward(self, batch: Batch) -> Tensor:
        for layer in self._experts:
            layer.shift = batch.shift
        total = torch.zeros((), device=self._world.device)
        with self._working.swapped_in():
            for number, micro in enumerate(batch, 1):
                if number == len(batch) and self._world.size > 1:
                    self._begin_last_pass()
                with self._autocast:
                    loss = self._model(*micro)
                (loss / batch.tokens).backward()
                total += loss.detach()
        with self.meters.stopwatch("communication"):
            while self._unreduced:  # a bucket is left if a parameter got no gradient, such as an unused expert
                self._unreduced.popleft().reduce()
            for bucket in self._buckets:
                bucket.wait()
        return total

    def evaluate(self, batch: Batch) -> Tensor:
        with self._working.swapped_in(), self._autocast:
            return torch.stack([self._model(*micro) for micro in batch]).sum()

    def clear(self) -> None:
        for bucket in self._buckets:
            bucket.gradients.zero_()

    def refresh(self) -> None:
        self._working.refresh()

    def _begin_last_pass(self) -> None:
        self._unreduced = deque(self._buckets)
        for bucket in self._buckets:
            bucket.arm()

    def _note_gradient(self, parameter: Tensor) -> None:
        """Starts the reductions that have become possible. All ranks start them in the same order."""
        self._bucket_of[parameter].awaited.discard(parameter)
        while self._unreduced and not self._unreduced[0].awaited:
            self._unreduced.popleft().reduce()


class Bucket:
    """Parameters whose gradients are views of one fp32 buffer, which is reduced as a whole."""

    def __init__(self, parameters: Iterable[nn.Parameter], group: dist.ProcessGroup | None = None) -> None:
        self.parameters, self._group = list(parameters), group
        self.awaited: set[Tensor] = set()
        sizes = [parameter.numel() for parameter in self.parameters]
        self.gradients = torch.zeros(sum(sizes), device=self.parameters[0].device)
        self._reduction: dist.Work | None = None
        for parameter, view in zip(self.parameters, self.gradients.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)

    def arm(self) -> None:
        self.awaited = set(self.parameters)

    def reduce(self) -> None:
        if dist.get_world_size(self._group) > 1:
            self._reduction = dist.all_reduce(self.gradients, group=self._group, async_op=True)

    def wait(self) -> None:
        if self._reduction:
            self._reduction.wait()
        self._reduction = None


def _in_backward_order(model: models.LanguageModel) -> list[list[nn.Parameter]]:
    """The trained parameters of each block, and of each of the model's other children, from the last to the first."""
    groups = [list(block.parameters()) for block in model.blocks]
    in_blocks = {parameter for group in groups for parameter in group}
    groups += ([p for p in child.parameters() if p not in in_blocks] for child in model.children())
    trained = filter(None, ([p for p in group if p.requires_grad] for group in groups))
    places = {parameter: place for place, parameter in enumerate(model.parameters())}
    return sorted(trained, key=lambda group: places[group[0]], reverse=True)
