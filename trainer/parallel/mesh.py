"""A model over a mesh of pipeline, replica, shard and tensor dimensions. FSDP2 reduces all its gradients.

Divided experts have a second mesh over the same ranks, in which the expert group takes the place of the tensor group.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from keepstep.checkpoint.boxes import Box
from keepstep.trainer.config import Config
from keepstep.trainer.config.dims import ParallelDims, passes, stage_layers
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.model.decoder import Decoder
from keepstep.trainer.parallel import blocks, context, models, precision, tensor, tensor_plan
from keepstep.trainer.parallel.experts import ExpertParallel
from keepstep.trainer.parallel.meters import Meters
from keepstep.trainer.parallel.param_shard import Copies, ParamShard
from keepstep.trainer.parallel.whole_matrices import Owners
from keepstep.world import World

# With tied embeddings, the first and last stage both hold these.
_TIED = ("embed_tokens.weight", "embed_tokens_rows.delta")


class Placement(NamedTuple):
    """How a weight lies on a mesh."""

    dims: ParallelDims
    mesh: DeviceMesh
    split_dim: int | None  # the weight's dimension that the mesh's "tp" divides
    shard_dim: int  # and the one that FSDP shards

    def held_by(self, shape: Sequence[int], stage_rank: int) -> Box:
        dims, box = self.dims, Box.whole(shape)
        if self.split_dim is not None:
            box = box.share(stage_rank % dims.tp, dims.tp, self.split_dim)
        return box.share(stage_rank // dims.tp % dims.shards, dims.shards, self.shard_dim)

    def owned_by(self, shape: Sequence[int], stage_rank: int) -> Box:
        """The part of a block's parameter that the rank `stage_rank` of its stage owns. See `ParamShard.owned`."""
        dims = self.dims
        box = self.held_by(shape, stage_rank).share(stage_rank // (dims.tp * dims.shards), dims.replicas)
        return box.share(stage_rank % dims.tp, dims.tp) if self.split_dim is None else box

    def copies(self) -> list[Copies]:
        replicated_over = ["replicas"] if self.dims.replicas > 1 else []
        if self.dims.tp > 1 and self.split_dim is None:
            replicated_over.append("tp")
        groups = map(self.mesh.get_group, replicated_over)
        return [Copies(group.rank(), group.size(), partial(dist.all_reduce, group=group)) for group in groups]


class Mesh:
    """The `native.ParallelModel` for every layout but plain DDP. It is on the meta device until `allocate`."""

    keeps_gradients = False

    def __init__(self, config: Config, world: World) -> None:
        self._config, self._device = config, world.device
        self._dims = dims = ParallelDims.of(config, world.size)
        self._mesh = _mesh_of(dims, world.device)
        layers = stage_layers(config.model.n_layers, config.parallel.stages)
        self._stage_numbers = range(self._mesh.get_local_rank("pp"), len(layers), dims.pp)
        self.stages = [models.build(config, layers[number]) for number in self._stage_numbers]
        self._partial: list[str] = []  # replicated weights whose gradients must be summed over the tensor group
        context_group = context.group(dims, world) if dims.cp > 1 else None
        for stage in self.stages:
            precision.convert(stage, config, world.device, dims.shards)
            if dims.tp > 1 and isinstance(stage, Decoder):
                self._partial += tensor.split(stage, self._mesh["tp"])
            elif dims.tp > 1 and not isinstance(stage, Decoder):
                self._partial = tensor_plan.split(stage, self._mesh["tp"])
            if context_group:
                context.split(cast(Decoder, stage), context_group)
            blocks.tune(stage, config, world.device)
            if not isinstance(stage, Decoder):
                stage.give_all_weights_gradients()
        self.meters = Meters(self.stages, world.device)
        weights = {name: weight for stage in self.stages for name, weight in stage.weights().items()}
        self._placements = {name: Placement(dims, self._mesh, _split_dim(w), 0) for name, w in weights.items()}
        self._experts: list[ExpertParallel] = []
        if dims.ep > 1:
            self._divide_experts(cast(ExternalModel, self.stages[0]))
        for stage in self.stages:
            for module in (*stage.blocks, stage):
                self._shard(module, self._mesh)
        self._prefetch_experts()
        self.meters.time_the_gaps()
        self._stage_size = world.size // dims.pp
        self._stage_rank = world.rank % self._stage_size
        self.owners = Owners(self._stage_group(), self._stage_rank, self._stage_size, self._owned_by)

    def holdings(self) -> list[ParamShard]:
        weights, rank = (named for stage in self.stages for named in stage.weights().items()), self._stage_rank
        return [
            ParamShard(name, w, tuple(w.shape), self._placements[name].held_by(w.shape, rank), self._copies(name))
            for name, w in weights
        ]

    def allocate(self) -> None:
        for stage in self.stages:
            models.allocate_sharded(stage, self._device)
        self._params = {param.name: param for param in self.holdings()}
        assert all(param.box.size == param.weight.shape for param in self._params.values())
        if self._dims.pp > 1:
            from keepstep.trainer.parallel.pipeline import Pipeline

            stages, count = (
                dict(zip(self._stage_numbers, cast(list[Decoder], self.stages), strict=True)),
                passes(self._config, self._dims.data),
            )
            self._pipeline = Pipeline(stages, self._config, count, self._mesh.get_group("pp"), self._device)

    def backward(self, batch: Batch) -> Tensor:
        for layer in self._experts:
            layer.shift = batch.shift
        if self._dims.pp > 1:
            total = self._pipeline.backward(batch)
            self._sum_partial_gradients()
            for name in _TIED if self._config.model.tie_embeddings else ():
                if (tied := self._params.get(name)) and tied.trains:
                    tied.copies[-1].add(tied.gradient)
            return self._count_once(total)
        (model,), total = self.stages, torch.zeros((), device=self._device)
        for number, micro in enumerate(batch, 1):
            cast(FSDPModule, model).set_requires_all_reduce(number == len(batch))
            loss = model(*micro)
            (loss / batch.tokens).backward()
            total += loss.detach()
        self._sum_partial_gradients()
        return self._count_once(total)

    def evaluate(self, batch: Batch) -> Tensor:
        if self._dims.pp > 1:
            total = self._pipeline.evaluate(batch)
        else:
            total = torch.stack([self.stages[0](*micro) for micro in batch]).sum()
        for module in (module for stage in self.stages for module in (stage, *stage.blocks)):
            cast(FSDPModule, module).reshard()
        return self._count_once(total)

    def clear(self) -> None:
        for param in self._params.values():
            param.parameter.grad = None

    def refresh(self) -> None:
        if self._config.precision.kind == "fp8":
            from keepstep.trainer.parallel import fp8

            for stage in self.stages:
                fp8.rescale(stage)

    def _sum_partial_gradients(self) -> None:
        for param in (self._params[name] for name in self._partial):
            if param.trains:
                dist.all_reduce(param.gradient, group=self._mesh.get_group("tp"))

    def _count_once(self, loss: Tensor) -> Tensor:
        """Zeroes the loss on all but the first rank of a tensor group, since they all computed the same one."""
        return loss.zero_() if self._mesh.get_local_rank("tp") else loss

    def _divide_experts(self, model: ExternalModel) -> None:
        dims = self._dims.of_experts
        mesh = _mesh_of(dims, self._device)
        divide = partial(distribute_tensor, device_mesh=mesh["tp"], placements=[Shard(0)], src_data_rank=None)
        for layer in model.experts:
            self._experts.append(ExpertParallel(layer, mesh.get_group("tp"), self.meters, divide))
            self._shard(layer.module, mesh, shard_placement_fn=lambda stack: Shard(_expert_shard_dim(stack, dims)))
            if self._config.train.recompute == "selective":
                blocks.hide_from_policy(layer.module)
        stacks = self.meters.expert_weights()
        for name, weight in model.weights().items():
            if weight in stacks:
                self._placements[name] = Placement(dims, mesh, 0, _expert_shard_dim(weight, dims))

    def _prefetch_experts(self) -> None:
        """Gathers a block's experts during its attention. By itself FSDP does so only if the host runs ahead."""
        divided = set(self.meters.expert_modules)
        for block in self.stages[0].blocks:
            if experts := [module for module in block.modules() if module in divided]:
                cast(FSDPModule, block).set_modules_to_forward_prefetch(cast(list[FSDPModule], experts))

    def _shard(self, module: nn.Module, mesh: DeviceMesh, **options: Any) -> None:
        dtype = None if self._config.precision.kind == "fp32" else torch.bfloat16
        options["mp_policy"] = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        if self._dims.pp > 1:  # else each micro-batch would gather the weights again
            options["reshard_after_forward"] = False
        data_mesh = mesh["replicas", "shards"] if mesh["replicas"].size() > 1 else mesh["shards"]
        sharded: FSDPModule = fully_shard(module, mesh=data_mesh, **options)
        # The loss is already divided by the global count of tokens: add the gradients, do not average them.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    def _stage_group(self) -> dist.ProcessGroup | None:
        """The process group of this pipeline stage, which Muon needs. None without both Muon and a pipeline."""
        if self._dims.pp == 1 or self._config.optim.kind != "muon":
            return None
        return init_device_mesh(self._device.type, (self._dims.pp, self._stage_size)).get_group(1)

    def _owned_by(self, param: ParamShard, stage_rank: int) -> Box:
        return self._placements[param.name].owned_by(param.shape, stage_rank)

    def _copies(self, name: str) -> list[Copies]:
        mesh, dims, copies = self._mesh, self._dims, self._placements[name].copies()
        if name in _TIED and dims.pp > 1 and self._config.model.tie_embeddings:
            from keepstep.trainer.parallel.pipeline import add_ends

            copies.append(Copies(min(1, mesh.get_local_rank("pp")), 2, partial(add_ends, mesh.get_group("pp"))))
        return copies


def _mesh_of(dims: ParallelDims, device: torch.device) -> DeviceMesh:
    sizes = {"pp": dims.pp, "replicas": dims.replicas, "shards": dims.shards, "tp": dims.tp}
    return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _expert_shard_dim(stack: Tensor, dims: ParallelDims) -> int:
    """FSDP shards a rank's experts whole if that is even, and else their rows."""
    return int(len(stack) // dims.tp % dims.shards > 0 and stack.shape[1] % dims.shards == 0)


def _split_dim(weight: Tensor) -> int | None:
    """The dimension that tensor parallelism divides. Call it before FSDP shards the weight."""
    return next((placement.dim for placement in getattr(weight, "placements", ()) if placement.is_shard()), None)
