"""Random initial weights. They depend on the seed, and never on the parallel layout."""

import math

import torch
import xxhash

from keepstep.checkpoint.boxes import Box
from keepstep.checkpoint.shards import TensorShard

_BLOCK = 2**18  # values drawn from one seed: a rank draws only the blocks that its shard overlaps


def initialize(piece: TensorShard, seed: int, n_layers: int, std: float = 0.02) -> None:
    if len(piece.shape) == 1:
        piece.tensor.fill_(0 if piece.name.endswith("bias") else 1)
        return
    if piece.name.endswith(("lora_B", "_rows.delta")):  # an adapter starts by changing nothing
        piece.tensor.zero_()
        return
    if piece.name.endswith(("o_proj.weight", "down_proj.weight")):  # they add to the residual stream
        std /= math.sqrt(2 * n_layers)
    columns = piece.shape[1]
    if piece.name.endswith("lora_A"):
        std = 1 / math.sqrt(3 * columns)  # the standard deviation that PEFT gives it
    rows = min(piece.shape[0], max(1, _BLOCK // columns))
    first = piece.box.offset[0]
    for start in range(first - first % rows, first + piece.box.size[0], rows):
        block = Box((start, 0), (rows, columns))
        if shared := block.overlap(piece.box):
            key = xxhash.xxh3_64_intdigest(f"{piece.name} {start}".encode(), seed)
            values = torch.empty(block.size).normal_(0, std, generator=torch.Generator().manual_seed(key))
            piece.tensor[shared.within(piece.box)] = values[shared.within(block)]
