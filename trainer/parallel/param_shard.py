"""A rank's shard of a parameter, and the part of that shard that the rank owns among its replicas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from keepstep.checkpoint.boxes import Box


class Copies(NamedTuple):
    """A group of ranks that hold replicas of the same values."""

    rank: int
    size: int
    add: Callable[[Tensor], object]  # sums a tensor over the group, in place


@dataclass(frozen=True)
class ParamShard:
    name: str
    parameter: nn.Parameter  # kept, because FSDP swaps the module's own attributes while it computes
    shape: tuple[int, ...]  # of the whole weight
    box: Box
    copies: Sequence[Copies]
    working: Tensor | None = None  # the shard's persistent BF16 copy, if it has one (see `working`)

    @property
    def trains(self) -> bool:
        return self.parameter.requires_grad

    @property
    def weight(self) -> Tensor:
        return local(self.parameter)

    @property
    def gradient(self) -> Tensor:
        return local(cast(Tensor, self.parameter.grad))

    @cached_property
    def owned(self) -> Box:
        """The rows that this rank owns. Each value has one owner, which saves it and counts it in the norm."""
        box = self.box
        for copies in self.copies:
            box = box.share(copies.rank, copies.size)
        return box

    def own(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(0, self.owned.offset[0] - self.box.offset[0], self.owned.size[0])

    def share_with_replicas(self, tensor: Tensor) -> None:
        """Gives every replica all owners' rows, by summing bit patterns. Rows that a rank does not own must be zero."""
        for copies in self.copies:
            copies.add(tensor.view(torch.int32))


def local(tensor: Tensor) -> Tensor:
    """The plain tensor inside a DTensor, and inside torchao's wrapper of a weight."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return getattr(tensor, "_tensor", tensor).detach()
