"""Which tokens make sample number i. It depends on the seed and i alone, so nothing is ever replayed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray

from trainer.config import Config
from trainer.data.tokens import Tokens


@dataclass(frozen=True)
class Sequences:
    """Consecutive windows of a stretch of tokens. Each has one more token than `seq_len`: the last target."""

    tokens: Tokens
    start: int
    end: int
    seq_len: int

    def __len__(self) -> int:
        return max(0, (self.end - self.start - 1) // self.seq_len)

    def __getitem__(self, index: int) -> NDArray[Any]:
        return self.tokens.read(self.start + index * self.seq_len, self.seq_len + 1)


def split(config: Config) -> tuple[Sequences, Sequences]:
    """The sequences to train on, and those that are held out."""
    cache, data = Path(config.resolved.cache_dir), config.data
    tokens = Tokens(cache / config.resolved.data)
    if config.resolved.val_data:
        val = Tokens(cache / config.resolved.val_data)
        return Sequences(tokens, 0, tokens.count, data.seq_len), Sequences(val, 0, val.count, data.seq_len)
    held = max(round(tokens.count * data.val_fraction), data.seq_len + 1) if data.val_fraction else 0
    cut = tokens.count - held
    return Sequences(tokens, 0, cut, data.seq_len), Sequences(tokens, cut, tokens.count, data.seq_len)


def shuffled(sample: int, count: int, seed: int) -> int:
    """The sequence that is the run's sample number `sample`. Each epoch is a new permutation of `count`.

    A Feistel network permutes a range of 2^(2 * half) numbers; applying it until the result is below
    `count` permutes those. There is no table, so any sample is found in constant time and memory.
    """
    epoch, index = divmod(sample, count)
    half = ((count - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_ in range(6):
            mixed = xxhash.xxh3_64_intdigest(b"%d %d %d" % (epoch, round_, right), seed)
            left, right = right, left ^ (mixed & mask)
        index = left << half | right
        if index < count:
            return index
