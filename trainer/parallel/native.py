"""The engine on plain torch: gradient clipping, the optimizer and checkpoint state, over `Replicas` or a `Mesh`."""

from collections.abc import Iterator
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from keepstep import faults
from keepstep.checkpoint.shards import WEIGHTS, TensorShard
from keepstep.trainer.config import Config
from keepstep.trainer.config.dims import ParallelDims
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.optim.adamw import AdamW
from keepstep.trainer.optim.custom import Custom, check_sharding
from keepstep.trainer.optim.groups import rates_of
from keepstep.trainer.optim.muon import Muon
from keepstep.trainer.optim.one_pass import OnePassAdamW
from keepstep.trainer.parallel.meters import Meters
from keepstep.trainer.parallel.models import LanguageModel, seed_dropout
from keepstep.trainer.parallel.param_shard import ParamShard
from keepstep.trainer.parallel.replicas import Replicas
from keepstep.trainer.parallel.routers import Routers
from keepstep.trainer.parallel.whole_matrices import Owners, WholeMatrices
from keepstep.world import World


class ParallelModel(Protocol):
    """A rank's part of the model. After `backward`, all copies of a gradient hold its global sum."""

    stages: list[LanguageModel]
    meters: Meters
    owners: Owners
    keeps_gradients: bool  # if true, `clear` only zeroes the gradients, and `refresh` only fills the working copies

    def allocate(self) -> None: ...

    def holdings(self) -> list[ParamShard]: ...

    def backward(self, batch: Batch) -> Tensor: ...

    def evaluate(self, batch: Batch) -> Tensor: ...

    def clear(self) -> None:
        """Drops the gradients, or zeroes them."""

    def refresh(self) -> None:
        """Recomputes what derives from the weights: working copies, or FP8's scales."""


def needs_mesh(config: Config) -> bool:
    return not config.parallel.is_plain_ddp or config.precision.is_block_scaled


class NativeEngine:
    """Implements `Engine`. All state starts at zero, to be initialized or restored."""

    def __init__(self, config: Config, world: World) -> None:
        self._world, self._clip = world, config.optim.grad_clip
        if needs_mesh(config):
            from keepstep.trainer.parallel.mesh import Mesh

            self._spread: ParallelModel = Mesh(config, world)
        else:
            self._spread = Replicas(config, world)
        self._spread.allocate()
        self.model, self.meters = self._spread.stages[-1], self._spread.meters
        self.routers = Routers(self.model, config, world, self.meters)
        self._params = [param for param in self._spread.holdings() if param.trains]
        self._addresses: list[int] = []
        self._shards: list[TensorShard] = []
        self._optimizer = self._build_optimizer(config)

    def _build_optimizer(self, config: Config) -> AdamW | Muon | Custom:
        weights, settings = [param.weight.zero_() for param in self._params], config.optim
        rates = [rates_of(settings, param.name, param.weight.ndim) for param in self._params]
        if settings.custom:
            check_sharding(settings, ParallelDims.of(config, self._world.size), self._world.device)
            return Custom(weights, settings, rates)
        on_gpu = self._world.device.type == "cuda"
        if settings.kind == "adamw" and on_gpu and config.train.compiles(on_gpu):
            return OnePassAdamW(weights, settings, rates, clears=self._spread.keeps_gradients)
        if settings.kind == "adamw":
            return AdamW(weights, settings, rates)
        names = {name for stage in self._spread.stages for name in stage.hidden_matrices()}
        hidden = {number: param for number, param in enumerate(self._params) if param.name in names}
        whole = WholeMatrices(hidden, self._spread.owners, self.meters.stopwatch)
        shapes = {number: param.shape for number, param in hidden.items()}
        return Muon(weights, settings, rates, shapes, whole.map)

    def backward(self, batch: Batch) -> Tensor:
        faults.point("backward", engine=self, batch=batch)
        self.routers.begin_step(batch, self.evaluate)
        seed_dropout(batch)
        with self.meters.stopwatch("compute" if isinstance(self._spread, Replicas) else "communication"):
            return self._spread.backward(batch)

    @torch.no_grad()
    def update(self, lr: float) -> Tensor:
        gradients, norm = self._gradients()
        self.routers.update_biases()
        weights = [param.weight for param in self._params]
        clip_factor = (self._clip / (norm + 1e-6)).clamp(max=1) if self._clip else torch.ones_like(norm)
        if isinstance(self._optimizer, OnePassAdamW):
            self._optimizer.update(weights, gradients, [param.working for param in self._params], clip_factor, lr)
            # The update has already cleared the gradients and filled the working copies.
            if self._spread.keeps_gradients:
                return norm
        else:
            if self._clip:
                torch._foreach_mul_(gradients, clip_factor)
            self._optimizer.step(weights, gradients, lr)
        self._spread.clear()
        self._spread.refresh()
        return norm

    def discard(self) -> Tensor:
        _, norm = self._gradients()
        self._spread.clear()
        return norm

    def _gradients(self) -> tuple[list[Tensor], Tensor]:
        gradients = [param.gradient for param in self._params]
        square = nn.utils.get_total_norm(map(ParamShard.own, self._params, gradients)).square()
        if self._world.size > 1:
            with self.meters.stopwatch("communication"):
                dist.all_reduce(square)
        return gradients, square.sqrt()

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        return self._spread.evaluate(batch)

    def state(self) -> list[TensorShard]:
        addresses = [param.weight.data_ptr() for param in self._params]
        # Cached, since rebuilding the views takes a third as long as a small model's snapshot.
        if addresses != self._addresses:
            self._addresses = addresses
            self._shards = [TensorShard(n, p.shape, p.owned, p.own(t)) for n, p, t in self._tensors()]
            self._shards += self.routers.state()
        return self._shards

    def weights(self, of_experts: bool = False) -> list[Tensor]:
        divided = self.meters.expert_weights()
        return [param.weight for param in self._params if (param.parameter in divided) == of_experts]

    def frozen(self) -> list[TensorShard]:
        held = (param for param in self._spread.holdings() if not param.trains)
        return [TensorShard(WEIGHTS + p.name, p.shape, p.box, p.weight) for p in held]

    def restored(self, updates: int) -> None:
        self._optimizer.updates.fill_(updates)
        self.routers.restored()
        for _, param, tensor in self._tensors():
            param.share_with_replicas(tensor)
        self._spread.clear()
        self._spread.refresh()

    def _tensors(self) -> Iterator[tuple[str, ParamShard, Tensor]]:
        """Each weight and moment: its name in a checkpoint, its parameter, and this rank's local tensor."""
        for number, param in enumerate(self._params):
            yield WEIGHTS + param.name, param, param.weight
            for key, moment in self._optimizer.moments_of(number).items():
                yield f"{key}/{param.name}", param, moment
