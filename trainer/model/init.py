"""Random initial weights. They depend on the seed, and never on the parallel layout."""

import math

import torch
import xxhash

from keepstep.checkpoint.boxes import Box
from keepstep.checkpoint.shards import TensorShard

_BLOCK = 2**18  # values drawn from one seed: a rank draws only the blocks that its shard overlaps


def initialize(shard: TensorShard, seed: int, n_layers: int, std: float = 0.02) -> None:
    if len(shard.shape) == 1:
        shard.tensor.fill_(0 if shard.name.endswith("bias") else 1)
        return
    if shard.name.endswith(("lora_B", "_rows.delta")):  # an adapter starts by changing nothing
        shard.tensor.zero_()
        return
    if len(shard.shape) == 3:  # the adapters of a stack of experts
        box = Box(shard.box.offset[1:], shard.box.size[1:])
        for expert, matrix in enumerate(shard.tensor, shard.box.offset[0]):
            initialize(TensorShard(f"{expert} {shard.name}", shard.shape[1:], box, matrix), seed, n_layers, std)
        return
    if shard.name.endswith(("o_proj.weight", "down_proj.weight")):  # they add to the residual stream
        std /= math.sqrt(2 * n_layers)
    columns = shard.shape[1]
    if shard.name.endswith("lora_A"):
        std = 1 / math.sqrt(3 * columns)  # the standard deviation that PEFT gives it
    rows = min(shard.shape[0], max(1, _BLOCK // columns))
    first = shard.box.offset[0]
    for start in range(first - first % rows, first + shard.box.size[0], rows):
        block = Box((start, 0), (rows, columns))
        if shared := block.overlap(shard.box):
            key = xxhash.xxh3_64_intdigest(f"{shard.name} {start}".encode(), seed)
            values = torch.empty(block.size).normal_(0, std, generator=torch.Generator().manual_seed(key))
            shard.tensor[shared.within(shard.box)] = values[shared.within(block)]
