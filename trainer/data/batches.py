"""A rank's share of each global batch, read ahead of the step that needs it."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.config import Config
from trainer.data import samples
from trainer.model.loss import IGNORE
from trainer.parallel.world import World

_AUTO_MICRO_TOKENS = 8192


@dataclass(frozen=True)
class Batch:
    """Inputs and targets have the shape (micro-batches, sequences, tokens), the same on every rank."""

    inputs: Tensor
    targets: Tensor
    tokens: int  # trained tokens over all ranks


class Batches:
    def __init__(self, config: Config, world: World) -> None:
        self._train, self._val = samples.split(config)
        self._config, self._world = config, world
        share = -(-config.train.global_batch // world.size)
        passes = -(-share // max(1, _AUTO_MICRO_TOKENS // config.data.seq_len))
        self._micro = config.train.micro_batch or -(-share // passes)

    def training(self, first_sample: int) -> Iterator[Batch]:
        size, seed = self._config.train.global_batch, self._config.run.seed

        def read(start: int) -> Batch:
            mine = self._mine(range(start, start + size))
            return self._read(self._train, [samples.shuffled(i, len(self._train), seed) for i in mine], size)

        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(read, first_sample)
            for start in itertools.count(first_sample + size, size):
                batch, ahead = ahead.result(), reader.submit(read, start)
                yield self._on_device(batch)

    def held_out(self) -> Iterator[Batch]:
        count, size = min(len(self._val), self._config.eval.max_samples), self._micro * self._world.size
        for start in range(0, count, size):
            chosen = range(start, min(start + size, count))
            mine = [i * len(self._val) // count for i in self._mine(chosen)]
            yield self._on_device(self._read(self._val, mine, len(chosen)))

    def _mine(self, numbers: range) -> range:
        return numbers[self._world.rank :: self._world.size]

    def _read(self, sequences: samples.Sequences, mine: Sequence[int], total: int) -> Batch:
        """Where `total` does not divide evenly, the shares are padded with sequences of no weight."""
        passes = -(-total // (self._micro * self._world.size))
        shape, pin = (passes, self._micro, sequences.seq_len), self._world.device.type == "cuda"
        inputs = torch.zeros(shape, dtype=torch.long, pin_memory=pin)
        targets = torch.full(shape, IGNORE, dtype=torch.long, pin_memory=pin)
        input_rows, target_rows = inputs.flatten(0, 1).numpy(), targets.flatten(0, 1).numpy()
        for row, index in enumerate(mine):
            ids = sequences[index]
            input_rows[row], target_rows[row] = ids[:-1], ids[1:]
        return Batch(inputs, targets, total * sequences.seq_len)

    def _on_device(self, batch: Batch) -> Batch:
        inputs, targets = (t.to(self._world.device, non_blocking=True) for t in (batch.inputs, batch.targets))
        return Batch(inputs, targets, batch.tokens)
