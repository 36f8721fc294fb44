"""Data parallelism (DDP), with a whole model on each rank. Gradients are summed during the backward pass.

torch's DistributedDataParallel regroups its buckets after the first step. That changes the order of the
sums, so on three or more ranks a resumed run drifts from an undisturbed one. These buckets never change.
"""

from collections import deque
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from keepstep.checkpoint.boxes import Box, row_share
from keepstep.trainer.config import Config
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.parallel import blocks, models, precision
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

    def allocate(self) -> None:
        models.allocate(self._model, self._world.device)
        config = self._config
        self._working = WorkingWeights(self._model, config.model, config.train, config.precision, self._note_gradient)
        self._buckets = [Bucket(group) for group in _in_backward_order(self._model)]
        self._bucket_of: dict[Tensor, Bucket] = {
            parameter: bucket for bucket in self._buckets for parameter in bucket.parameters
        }
        for parameter in self._bucket_of:
            parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def _box_of(self, param: ParamShard, rank: int) -> Box:
        return row_share(param.parameter.shape, rank, self._world.size)

    def holdings(self) -> list[ParamShard]:
        """A replica owns the rows that FSDP would give it, so the two layouts write the same files."""
        copies = [Copies(self._world.rank, self._world.size, dist.all_reduce)] if self._world.size > 1 else []
        return [
            ParamShard(name, weight, Box.whole(weight.shape), copies, self._working.copies.get(weight))
            for name, weight in self._model.weights().items()
        ]

    def backward(self, batch: Batch) -> Tensor:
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

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        self.awaited: set[Tensor] = set()
        sizes = [parameter.numel() for parameter in self.parameters]
        self.gradients = torch.zeros(sum(sizes), device=self.parameters[0].device)
        self._reduction: dist.Work | None = None
        for parameter, view in zip(self.parameters, self.gradients.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)

    def arm(self) -> None:
        self.awaited = set(self.parameters)

    def reduce(self) -> None:
        self._reduction = dist.all_reduce(self.gradients, async_op=True)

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
