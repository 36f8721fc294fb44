"""`keepstep.Partition`: how an object hands over its own part of a tensor that the ranks divide flat, as ZeRO does."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keepstep.checkpoint.boxes import stretch
from keepstep.checkpoint.shards import TensorShard


@dataclass(frozen=True, eq=False)
class Partition:
    """This rank's elements of a flattened tensor of this `shape`, from `start` on. Each element is on exactly one rank.

    `values` is a live view with one dimension, which a load fills in place. It may be empty, or padded at the end.
    """

    shape: tuple[int, ...]
    start: int
    values: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def numel(self) -> int:
        return math.prod(self.shape)

    def to_local(self) -> Tensor:
        """The values without padding."""
        return self.values.detach()[: max(0, self.numel() - self.start)]

    def shards(self, name: str) -> list[TensorShard]:
        values, shape = self.to_local(), tuple(self.shape) or (1,)
        boxes = stretch(shape, self.start, self.start + len(values))
        parts = values.split([box.volume for box in boxes]) if boxes else ()
        return [TensorShard(name, shape, box, part.view(box.size)) for box, part in zip(boxes, parts, strict=True)]
