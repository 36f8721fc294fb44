"""Applies a function to whole matrices in any layout, computing each on one rank only. Muon needs this.

The work goes in rounds. In each, a rank gathers one matrix from the ranks that own its parts, applies the function, and
sends those ranks their parts of the result.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from keepstep.checkpoint.boxes import Box
from keepstep.trainer.parallel.param_shard import ParamShard
from keepstep.utils.stopwatch import Stopwatch


class Owners(NamedTuple):
    """The ranks among which the blocks' parameters are divided: all, or those of a pipeline's stage."""

    group: dist.ProcessGroup | None  # None: all ranks
    rank: int
    size: int
    box_of: Callable[[ParamShard, int], Box]  # the part of a parameter that a given rank owns


class WholeMatrices:
    def __init__(self, params: Mapping[int, ParamShard], owners: Owners, stopwatch: Stopwatch) -> None:
        self._params, self._owners, self._stopwatch = params, owners, stopwatch
        self._in_place = [number for number, param in params.items() if self._has_whole_experts(param)]
        # Similar sizes balance each round.
        by_size = sorted(
            (n for n in params if n not in self._in_place), key=lambda number: -math.prod(params[number].shape)
        )
        self._rounds = [by_size[first : first + owners.size] for first in range(0, len(by_size), owners.size)]
        mine = by_size[owners.rank :: owners.size]
        self._boxes = {n: [owners.box_of(params[n], rank) for rank in range(owners.size)] for n in mine}

    def map(
        self, function: Callable[[Tensor], Tensor], shard_of: Callable[[int], Tensor]
    ) -> Iterator[tuple[int, Tensor]]:
        """Yields each parameter's number, and this rank's shard of `function(whole)`. It is collective."""
        if self._owners.size == 1:
            yield from ((number, function(shard_of(number))) for number in self._params)
            return
        for number in self._in_place:
            param = self._params[number]
            yield number, self._with_other_owners(param, function(param.own(shard_of(number))))
        for numbers in self._rounds:
            params = [self._params[number] for number in numbers]
            owned = [param.own(shard_of(number)) for number, param in zip(numbers, params, strict=True)]
            mine = numbers[self._owners.rank] if self._owners.rank < len(numbers) else None
            boxes = [] if mine is None else self._boxes[mine]
            parts = self._exchange(owned, boxes, owned[0])
            if mine is not None:
                parts = _on_whole(function, parts, boxes, Box.whole(self._params[mine].shape))
            results = self._exchange(parts, [param.owned for param in params], owned[0])
            for number, param, result in zip(numbers, params, results, strict=True):
                yield number, self._with_other_owners(param, result)

    def _has_whole_experts(self, param: ParamShard) -> bool:
        """Whether it is a stack of experts, of which every rank owns some whole. Those need not travel."""
        shape, ranks = param.shape, range(self._owners.size)
        boxes = (self._owners.box_of(param, rank) for rank in ranks)
        return len(shape) == 3 and all(box.volume and box.size[1:] == shape[1:] for box in boxes)

    def _exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Box], like: Tensor) -> list[Tensor]:
        """An all-to-all: sends `outgoing[i]` to rank i, and receives the values of the box `incoming[i]` from it.

        Either list may be shorter than the number of ranks.
        """
        sent = torch.cat([like.new_empty(0), *(tensor.flatten() for tensor in outgoing)])
        sizes = [box.volume for box in incoming]
        received = like.new_empty(sum(sizes))
        splits = self._for_all_ranks(sizes), self._for_all_ranks([tensor.numel() for tensor in outgoing])
        with self._stopwatch("communication"):
            dist.all_to_all_single(received, sent, *splits, group=self._owners.group)
        return [part.view(box.size) for part, box in zip(received.split(sizes), incoming, strict=True)] if sizes else []

    def _for_all_ranks(self, sizes: list[int]) -> list[int]:
        return sizes + [0] * (self._owners.size - len(sizes))

    def _with_other_owners(self, param: ParamShard, owned: Tensor) -> Tensor:
        if not param.copies:
            return owned
        shard = owned.new_zeros(param.box.size)
        param.own(shard).copy_(owned)
        with self._stopwatch("communication"):
            for copies in param.copies:
                copies.add(shard)  # exact, since each value has one term that is not zero
        return shard


def _on_whole(function: Callable[[Tensor], Tensor], parts: list[Tensor], boxes: list[Box], outer: Box) -> list[Tensor]:
    whole = parts[0].new_empty(outer.size)
    for part, box in zip(parts, boxes, strict=True):
        whole[box.within(outer)] = part
    result = function(whole)
    return [result[box.within(outer)] for box in boxes]
