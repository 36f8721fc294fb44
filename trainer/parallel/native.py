"""The engine on torch itself: replicas (`ddp`) or FSDP2 shards (`fsdp`)."""

from collections.abc import Iterator
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainer.checkpoint.boxes import row_share
from trainer.config import Config
from trainer.data.batches import Batch
from trainer.model.decoder import Decoder
from trainer.parallel.buckets import Bucket
from trainer.parallel.engine import WEIGHTS, Piece
from trainer.parallel.meters import Meters
from trainer.parallel.world import World

_MOMENTS = ("exp_avg", "exp_avg_sq")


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
            _shard(self.model, world, bf16)
        self.model.to_empty(device=world.device)
        # Kept, because FSDP swaps the module's own attributes while it computes.
        self._parameters = dict(self.model.named_parameters())
        self._buckets = _bucket(self.model) if world.size > 1 and not self._sharded else []
        self._addresses: list[int] = []
        self._pieces: list[Piece] = []
        self._optimizer = _adamw(list(self._parameters.values()), config)
        for parameter in self._parameters.values():
            _local(parameter).zero_()
            self._optimizer.state[parameter] = {key: torch.zeros_like(parameter) for key in _MOMENTS}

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
        gradients = [_local(cast(Tensor, p.grad)) for p in self._parameters.values()]
        square = nn.utils.get_total_norm(gradients).square()
        if self._sharded:
            dist.all_reduce(square)
        norm = square.sqrt()
        if self._clip:
            torch._foreach_mul_(gradients, (self._clip / (norm + 1e-6)).clamp(max=1))
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self.discard()
        return norm

    def discard(self) -> None:
        self._optimizer.zero_grad(set_to_none=not self._buckets)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        with self._autocast:
            losses = [self.model(*micro) for micro in zip(batch.inputs, batch.targets, strict=True)]
        return torch.stack(losses).sum()

    def state(self) -> list[Piece]:
        """Replicas each own the rows that FSDP would give them, so the two layouts write the same files."""
        tensors = dict(self._tensors())
        addresses = [getattr(tensor, "_local_tensor", tensor).data_ptr() for tensor in tensors.values()]
        if addresses != self._addresses:  # making the views costs a third as much as a small model's snapshot
            self._addresses, self._pieces = addresses, []
            for name, tensor in tensors.items():
                box = row_share(shape := tuple(tensor.shape), self._world.rank, self._world.size)
                rows = _local(tensor) if self._sharded else _local(tensor).narrow(0, box.offset[0], box.size[0])
                self._pieces.append(Piece(name, shape, box, rows))
        return self._pieces

    def restored(self, updates: int) -> None:
        for state in self._optimizer.state.values():
            state["step"] = torch.tensor(float(updates), device=self._world.device)
        if self._buckets:
            # Other ranks' rows are still zero here, so a sum of the bit patterns hands each rank all rows.
            for _, tensor in self._tensors():
                dist.all_reduce(tensor.detach().view(torch.int32))

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._parameters.items():
            yield WEIGHTS + name, parameter
            for key in _MOMENTS:
                yield f"{key}/{name}", self._optimizer.state[parameter][key]


def _local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def _shard(model: Decoder, world: World, bf16: bool) -> None:
    mesh = init_device_mesh(world.device.type, (world.size,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32, cast_forward_inputs=False)
    for module in (*model.layers, model):
        sharded: FSDPModule = fully_shard(module, mesh=mesh, mp_policy=policy)
        # The loss is already divided by the global count of tokens: add the gradients, do not average them.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _bucket(model: Decoder) -> list[Bucket]:
    rest = [model.embed_tokens, model.norm, *([model.lm_head] if model.lm_head else [])]
    return [Bucket(module.parameters()) for module in (*model.layers, *rest)]


def _adamw(parameters: list[nn.Parameter], config: Config) -> torch.optim.AdamW:
    optim = config.optim
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(optim.beta1, optim.beta2), eps=optim.eps, fused=True)
