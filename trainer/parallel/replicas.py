"""Data parallelism (DDP), with a whole model on each rank. Gradients are summed during the backward pass.

torch's DistributedDataParallel regroups its buckets after the first step. That changes the order of the
sums, so on three or more ranks a resumed run drifts from an undisturbed one. These buckets never change.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from keepstep.checkpoint.boxes import Box, row_share
from keepstep.world import World
from trainer.config import Config
from trainer.data.batches import Batch
from trainer.model.decoder import Decoder
from trainer.parallel import blocks, models
from trainer.parallel.meters import Meters
from trainer.parallel.param_shard import Copies, ParamShard
from trainer.parallel.whole_matrices import Owners


class Replicas:
    """The `native.Spread` for DDP. It avoids FSDP and the compiler, whose imports take a third of the start-up."""

    def __init__(self, config: Config, world: World) -> None:
        self._world = world
        self._autocast = torch.autocast(world.device.type, torch.bfloat16, enabled=config.precision.kind == "bf16")
        self._model = models.build(config)
        # Selective recomputation counts matmuls, so it needs them unfused.
        for block in self._model.blocks if isinstance(self._model, Decoder) else ():
            block.self_attn.fused = config.adapter.kind == "none" and config.train.recompute != "selective"
        blocks.tune(self._model, config, world.device)
        self.stages = [self._model]
        self.meters = Meters(self.stages, world.device)
        self.owners = Owners(None, world.rank, world.size, self._box_of)

    def allocate(self) -> None:
        model = self._model
        models.allocate(model, self._world.device)
        groups = [list(block.parameters()) for block in model.blocks]
        in_blocks = {parameter for group in groups for parameter in group}
        groups += ([p for p in child.parameters() if p not in in_blocks] for child in model.children())
        trained = ([p for p in group if p.requires_grad] for group in groups)
        self._buckets = [Bucket(group) for group in trained if group and self._world.size > 1]

    def _box_of(self, param: ParamShard, rank: int) -> Box:
        return row_share(param.parameter.shape, rank, self._world.size)

    def holdings(self) -> list[ParamShard]:
        """A replica owns the rows that FSDP would give it, so the two layouts write the same files."""
        copies = [Copies(self._world.rank, self._world.size, dist.all_reduce)] if self._world.size > 1 else []
        return [ParamShard(name, p, Box.whole(p.shape), copies) for name, p in self._model.weights().items()]

    def backward(self, batch: Batch) -> Tensor:
        total = torch.zeros((), device=self._world.device)
        for number, micro in enumerate(batch, 1):
            if number == len(batch):
                for bucket in self._buckets:
                    bucket.arm()
            with self._autocast:
                loss = self._model(*micro)
            (loss / batch.tokens).backward()
            total += loss.detach()
        with self.meters.stopwatch("communication"):
            for bucket in self._buckets:
                bucket.wait()
        return total

    def evaluate(self, batch: Batch) -> Tensor:
        with self._autocast:
            return torch.stack([self._model(*micro) for micro in batch]).sum()

    def clear(self) -> None:
        for bucket in self._buckets:
            bucket.gradients.zero_()
        if not self._buckets:
            for parameter in self._model.parameters():
                parameter.grad = None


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
        """Makes the next backward pass, the step's last, start the all-reduce."""
        self._awaited = len(self._parameters)

    def wait(self) -> None:
        assert self._reduction, "a parameter got no gradient"
        self._reduction.wait()
        self._reduction = None

    def _ready(self, _: Tensor) -> None:
        if self._awaited == 1:
            self._reduction = dist.all_reduce(self.gradients, async_op=True)
        self._awaited = max(0, self._awaited - 1)
