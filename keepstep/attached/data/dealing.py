"""Tracks which samples an epoch has seen, and deals out the others when the ranks or the batch size have changed."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from keepstep.world import World


class Seen:
    """The samples that any rank has trained on in this epoch, as one bit each."""

    def __init__(self, samples: int, bits: np.ndarray | None = None) -> None:
        self.bits = np.zeros(samples // 8 + 1, np.uint8) if bits is None else bits.copy()
        self._samples = samples
        self.unshared: list[int] = []  # this rank's samples that `bits` lacks

    def mark(self, by_rank: list[list[int]]) -> None:
        """Takes each rank's `unshared` into `bits`."""
        indices = np.array(list(itertools.chain.from_iterable(by_rank)), np.int64)
        indices = indices[(indices >= 0) & (indices < self._samples)]
        np.bitwise_or.at(self.bits, indices // 8, (1 << indices % 8).astype(np.uint8))
        self.unshared = []


def positions(draw: Any) -> list[int]:
    """The positions in the data set that a sampler has drawn for one batch. Empty for keys of another kind."""
    indices = [_plain(index) for index in _plain(draw)] if _is_batch(draw) else [_plain(draw)]
    return indices if all(type(index) is int for index in indices) else []


def deal(draws: Sequence[Any], seen_bits: np.ndarray, world: World) -> list[Any] | None:
    """This rank's batches of those samples that the ranks' samplers draw and the epoch has not seen.

    All ranks must call it. Returns None unless they divide one data set among them, in batches of one size.
    """
    own = [positions(draw) for draw in draws]
    is_regular = all(own) and len({len(batch) for batch in own[:-1]}) <= 1
    by_rank = world.gather_json(own if is_regular else [])
    if not all(by_rank):
        return None
    size = len(by_rank[0][0])
    by_step = itertools.zip_longest(*by_rank, fillvalue=[])
    in_order = [index for batches in by_step for batch in batches for index in batch]
    distinct = list(dict.fromkeys(in_order))
    is_seen = np.unpackbits(seen_bits, bitorder="little")
    has_more_repeats_than_padding = len(in_order) - len(distinct) >= size * world.size
    if has_more_repeats_than_padding or max(distinct) >= len(is_seen):
        return None
    rest = [index for index in distinct if not is_seen[index]]
    # As DistributedSampler does, repeat a few samples so that all ranks have equally many.
    padding = list(itertools.islice(itertools.cycle(rest), -len(rest) % world.size))
    share = (rest + padding)[world.rank :: world.size]
    return [share[start : start + size] for start in range(0, len(share), size)] if _is_batch(draws[0]) else share


def _is_batch(draw: Any) -> bool:
    return isinstance(_plain(draw), list)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
