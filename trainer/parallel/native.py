"""The engine on torch itself: replicas (`ddp`) or FSDP2 shards (`fsdp`)."""

from collections.abc import Iterator
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.checkpoint.boxes import row_share
from trainer.config import Config
from trainer.data.batches import Batch
from trainer.model.decoder import Decoder
from trainer.parallel.adamw import AdamW
from trainer.parallel.buckets import Bucket
from trainer.parallel.engine import WEIGHTS, Piece
from trainer.parallel.meters import Meters
from trainer.parallel.world import World


class NativeEngine:
    """See `Engine`. It starts with all state at zero."""

    def __init__(self, config: Config, world: World) -> None:
        self._world, self._clip = world, config.optim.grad_clip
        self._sharded = config.parallel.kind == "fsdp"
        bf16 = config.precision.kind == "bf16"
        self._autocast = torch.autocast(world.device.type, torch.bfloat16, enabled=bf16 and not self._sharded)
        with torch.device("meta"):
            self.model = Decoder(config.model)
        if config.train.compile or (config.train.compile is None and world.device.type == "cuda"):
            for block in self.model.layers:
                block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
        self.meters = Meters(self.model, world.device)
        if self._sharded:
            from trainer.parallel.fsdp import shard

            shard(self.model, world, bf16)
            self.model.to_empty(device=world.device)
        else:  # `to_empty` would import the compiler
            zeros = {name: torch.zeros(p.shape, device=world.device) for name, p in self.model.named_parameters()}
            self.model.load_state_dict(zeros, assign=True)
        # Kept, because FSDP swaps the module's own attributes while it computes.
        self._parameters = dict(self.model.named_parameters())
        self._buckets = _bucket(self.model) if world.size > 1 and not self._sharded else []
        self._addresses: list[int] = []
        self._pieces: list[Piece] = []
        self._optimizer = AdamW([_local(p).zero_() for p in self._parameters.values()], config.optim)

    def backward(self, batch: Batch) -> Tensor:
        total = torch.zeros((), device=self._world.device)
        for number, (inputs, targets) in enumerate(zip(batch.inputs, batch.targets, strict=True), 1):
            if number == len(batch.inputs):
                for bucket in self._buckets:
                    bucket.arm()
            with self._autocast:
                loss = self.model(inputs, targets)
            (loss / batch.tokens).backward()
            total += loss.detach()
        for bucket in self._buckets:
            bucket.wait()
        return total

    @torch.no_grad()
    def update(self, lr: float) -> Tensor:
        gradients, norm = self._gradients()
        if self._clip:
            torch._foreach_mul_(gradients, (self._clip / (norm + 1e-6)).clamp(max=1))
        self._optimizer.step([_local(p) for p in self._parameters.values()], gradients, lr)
        self._clear()
        return norm

    def discard(self) -> Tensor:
        _, norm = self._gradients()
        self._clear()
        return norm

    def _gradients(self) -> tuple[list[Tensor], Tensor]:
        gradients = [_local(cast(Tensor, p.grad)) for p in self._parameters.values()]
        square = nn.utils.get_total_norm(gradients).square()
        if self._sharded:
            dist.all_reduce(square)
        return gradients, square.sqrt()

    def _clear(self) -> None:
        for bucket in self._buckets:
            bucket.gradients.zero_()
        for parameter in () if self._buckets else self._parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        with self._autocast:
            losses = [self.model(*micro) for micro in zip(batch.inputs, batch.targets, strict=True)]
        return torch.stack(losses).sum()

    def state(self) -> list[Piece]:
        """Replicas each own the rows that FSDP would give them, so the two layouts write the same files."""
        addresses = [getattr(p, "_local_tensor", p).data_ptr() for p in self._parameters.values()]
        if addresses != self._addresses:  # making the views costs a third as much as a small model's snapshot
            self._addresses, self._pieces = addresses, []
            for name, shape, tensor in self._tensors():
                box = row_share(shape, self._world.rank, self._world.size)
                rows = tensor if self._sharded else tensor.narrow(0, box.offset[0], box.size[0])
                self._pieces.append(Piece(name, shape, box, rows))
        return self._pieces

    def restored(self, updates: int) -> None:
        self._optimizer.updates.fill_(updates)
        if self._buckets:
            # Other ranks' rows are still zero here, so a sum of the bit patterns hands each rank all rows.
            for _, _, tensor in self._tensors():
                dist.all_reduce(tensor.view(torch.int32))

    def _tensors(self) -> Iterator[tuple[str, tuple[int, ...], Tensor]]:
        """Each one's logical name and shape, and what this rank holds of it."""
        for number, (name, parameter) in enumerate(self._parameters.items()):
            yield WEIGHTS + name, tuple(parameter.shape), _local(parameter)
            for key, moments in self._optimizer.moments.items():
                yield f"{key}/{name}", tuple(parameter.shape), moments[number]


def _local(tensor: Tensor) -> Tensor:
    """A DTensor's shard, or a plain tensor."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def _bucket(model: Decoder) -> list[Bucket]:
    rest = [model.embed_tokens, model.norm, *([model.lm_head] if model.lm_head else [])]
    return [Bucket(module.parameters()) for module in (*model.layers, *rest)]
