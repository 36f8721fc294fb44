"""Shards a decoder with FSDP2. A module of its own, since importing FSDP takes a quarter of the start-up."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from trainer.model.decoder import Decoder
from trainer.parallel.world import World


def shard(model: Decoder, world: World, bf16: bool) -> None:
    mesh = init_device_mesh(world.device.type, (world.size,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32, cast_forward_inputs=False)
    for module in (*model.layers, model):
        sharded: FSDPModule = fully_shard(module, mesh=mesh, mp_policy=policy)
        # The loss is already divided by the global count of tokens: add the gradients, do not average them.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
