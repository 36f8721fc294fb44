"""The engine on DeepSpeed's ZeRO-3. Set DS_ACCELERATOR before importing this module."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_modules
from torch import Tensor, nn

from keepstep import faults
from keepstep.checkpoint.shards import WEIGHTS, TensorShard
from keepstep.integrations import zero
from keepstep.trainer.config import Config
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.optim.adamw import MOMENTS
from keepstep.trainer.optim.groups import rates_of
from keepstep.trainer.parallel import blocks, models, precision
from keepstep.trainer.parallel.meters import Meters
from keepstep.trainer.parallel.routers import Routers
from keepstep.world import World

# Otherwise DeepSpeed compiles this op at start-up, and a kill during that leaves a lock that hangs the next start.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# DeepSpeed triggers this warning at each all-gather.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)


class Zero3Engine:
    """Implements `Engine`. All state starts at zero, to be initialized or restored."""

    def __init__(self, config: Config, world: World) -> None:
        self._world, self.model = world, models.build(config)
        block_parameters = max(sum(p.numel() for p in block.parameters()) for block in self.model.blocks)
        settings = _settings(config, world.size, block_parameters)
        os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), LOCAL_RANK=str(world.device.index or 0))
        deepspeed.init_distributed(torch.distributed.get_backend(), dist_init_required=False)
        # Host memory that is never written takes no room. DeepSpeed moves and shards one weight at a time.
        dtype = torch.float32 if config.precision.kind == "fp32" else torch.bfloat16
        models.allocate(self.model, torch.device("cpu"), dtype)
        models.move_buffers(self.model, world.device)
        deepspeed.zero.Init(module=self.model, config_dict_or_path=settings)
        precision.convert(self.model, config, world.device)
        blocks.tune(self.model, config, world.device)
        if isinstance(self.model, ExternalModel):
            self.model.give_all_weights_gradients()
        for block in self.model.blocks:
            block.forward = _without_saved_weights(block, block.forward)
        if config.adapter.kind != "none":  # DeepSpeed frees a block too soon if no input takes a gradient
            self.model.embedding.register_forward_hook(lambda _, __, out: out.requires_grad_())
        self.meters = Meters([self.model], world.device)
        set_z3_leaf_modules(self.model, list({type(block) for block in self.model.blocks}))  # one gather for a block
        for weight in self.model.used_outside_their_modules():
            deepspeed.zero.register_external_parameter(self.model, weight)

        self._parameters: dict[str, Any] = {n: p for n, p in self.model.weights().items() if p.requires_grad}
        s, members = config.optim, defaultdict(list)
        for name, parameter in self._parameters.items():
            members[rates_of(s, name, len(parameter.ds_shape))].append(parameter)
        groups = [{"params": params, **rates._asdict()} for rates, params in members.items()]
        self._adam = torch.optim.AdamW(groups, betas=(s.beta1, s.beta2), eps=s.eps, fused=True)
        self._engine, self._zero, *_ = deepspeed.initialize(model=self.model, optimizer=self._adam, config=settings)
        self.meters.time_the_gaps()
        # Adam creates its state lazily, and a restore needs it now.
        for flat in self._zero.fp32_partitioned_groups_flat:
            moments = {key: torch.zeros_like(flat) for key in MOMENTS}
            self._adam.state[flat] = {"step": torch.zeros((), device=flat.device), **moments}
            flat.detach().zero_()
        self._layout = zero.Layout(self._zero)
        self._shards = [shard for n, p in self._parameters.items() for shard in self._shards_of(n, p)]
        self.routers = Routers(self.model, config, world, self.meters)
        self._shards += self.routers.state()

    def backward(self, batch: Batch) -> Tensor:
        faults.point("backward", engine=self, batch=batch)
        self.routers.begin_step(batch, self.evaluate)
        models.seed_dropout(batch)
        total = torch.zeros((), device=self._world.device)
        for micro in batch:
            loss = self._engine(*micro)
            self._engine.backward(loss * (self._world.size / batch.tokens))  # DeepSpeed averages over the ranks
            total += loss.detach()
        self.meters.stopwatch.switch("compute")
        return total

    def update(self, lr: float) -> Tensor:
        self.routers.update_biases()
        return self._step(lr)

    def _step(self, lr: float) -> Tensor:
        for group in self._adam.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self._engine.step()
        norm = math.nan if self._zero.overflow else self._engine.get_global_grad_norm()
        return torch.as_tensor(norm).to(self._world.device, torch.float32).reshape(())

    def discard(self) -> Tensor:
        with mock.patch.object(self._adam, "step"):  # only a DeepSpeed step computes the norm and clears the gradients
            return self._step(0)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        self._engine.eval()
        total = torch.stack([self._engine(*micro) for micro in batch]).sum()
        self._engine.train()
        return total

    def state(self) -> list[TensorShard]:
        return self._shards

    def weights(self, of_experts: bool = False) -> list[Tensor]:
        return [] if of_experts else list(self._zero.fp32_partitioned_groups_flat)

    def frozen(self) -> list[TensorShard]:
        named: list[tuple[str, Any]] = [(n, p) for n, p in self.model.weights().items() if not p.requires_grad]
        return [shard for n, p in named for shard in zero.partition_of(p).shards(WEIGHTS + n)]

    def restored(self, updates: int) -> None:
        for flat in self._zero.fp32_partitioned_groups_flat:
            self._adam.state[flat]["step"].fill_(updates)
        self._layout.update_working_weights()
        self.routers.restored()

    def _shards_of(self, name: str, parameter: Any) -> list[TensorShard]:
        """Live views of this rank's part of a parameter and of its moments."""
        place = self._layout.places[parameter]
        flats = {WEIGHTS: place.flat, **{f"{key}/": self._adam.state[place.flat][key] for key in MOMENTS}}
        return [shard for prefix, flat in flats.items() for shard in place.within(flat).shards(prefix + name)]


def _settings(config: Config, ranks: int, block: int) -> dict[str, Any]:
    half = config.precision.kind != "fp32"
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": torch.cuda.is_initialized()}}
    return {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed uses this only in its reports
        "train_batch_size": ranks,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.optim.grad_clip,
        "bf16": {"enabled": half},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own Adam needs a compiler
        "zero_optimization": {
            "stage": 3,
            # DeepSpeed's linear layer adds the bias in place, overwriting matmul outputs that recomputation has saved.
            "memory_efficient_linear": False,
            # DeepSpeed's defaults keep a billion parameters gathered, which is all of a small model.
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": block,
            "reduce_bucket_size": min(block, 2**28),
            **(offload if config.parallel.offload_optimizer else {}),
        },
    }


def _without_saved_weights(block: nn.Module, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Autograd saves views of gathered weights, which would keep them all alive until the backward pass.
    This saves each view's position instead, and takes it from the weights as they are gathered again."""

    def unpack(saved: Any) -> Any:
        if isinstance(saved, Tensor):
            return saved
        weight, size, stride, offset = saved
        return weight.data.as_strided(size, stride, weight.storage_offset() + offset)

    def run(*args: Any, **kwargs: Any) -> Tensor:
        weights = list(block.parameters())

        def pack(tensor: Tensor) -> Any:
            for weight in weights if type(tensor) in (Tensor, nn.Parameter) else ():
                if 0 <= (offset := tensor.data_ptr() - weight.data_ptr()) < weight.nbytes:
                    return weight, tensor.size(), tensor.stride(), offset // weight.itemsize
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return forward(*args, **kwargs)

    return run
