"""The data loader: reads a rank's share of each global batch, ahead of the step that needs it."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from keepstep.errors import UserError
from keepstep.run import storage
from keepstep.trainer.config import Config, dims
from keepstep.trainer.data import examples, held_out, order, samples
from keepstep.trainer.model.keys import mix
from keepstep.trainer.model.loss import IGNORE
from keepstep.world import World

Finder = Callable[[int], tuple[samples.Sequences, int]]
T = TypeVar("T")

# A rank buffers this much of the training batches, and as much of the validation ones, to outlast a storage outage.
_AHEAD_BYTES = 2**26
_AHEAD_BATCHES = 256
_AHEAD_GROWTH = 8  # the buffer grows by up to this many batches a step, so a restart need not wait for it to fill


@dataclass(frozen=True)
class Batch:
    """A rank's share of a global batch. Tensors have the shape (micro-batches, sequences, tokens) on every rank."""

    inputs: Tensor
    targets: Tensor
    tokens: int  # trained tokens over all ranks
    samples: range  # the sample numbers of the global batch
    positions: Tensor | None = None  # each token's position in its sample, if samples are packed
    noise: Tensor | None = None  # a random key that depends on the seed, the sample and the token's place
    draw: order.Draw | None = None  # for a training batch: its samples, and the data position after it
    # `tokens` by source fingerprint, if there are several sources.
    source_tokens: dict[str, int] = field(default_factory=dict)
    row_sources: list[str] = field(default_factory=list)  # likewise, the source of each of this rank's sequences
    seed: int | None = None  # seeds torch's generator for an external model; derived from this rank's samples
    shift: int = 0  # this rank has the share of the data-parallel rank that is so many places after it

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.inputs, self.targets, self.positions, self.noise

    def without_first(self) -> "Batch":
        """The batch without its first micro-batch."""
        rest: dict[str, Any] = {name: value[1:] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **rest)

    def __len__(self) -> int:
        return len(self.inputs)

    def __iter__(self) -> Iterator[tuple[Tensor | None, ...]]:
        """The model's arguments for each micro-batch."""
        return (tuple(None if t is None else t[number] for t in self.tensors) for number in range(len(self)))


class Batches:
    def __init__(self, config: Config, world: World, waiter: storage.Waiter | None = None) -> None:
        """With a `waiter`, reads wait out a storage outage."""
        self._config, self._world, self._waiter = config, world, waiter
        train, val = self._from_storage(partial(samples.split, config))
        self.order, self._packed = order.Order.of(config, train), train.packed
        self.sets = self._from_storage(partial(held_out.sets, config, val))
        self._sources = dict(zip((name for _, name in samples.sources_of(config)), train.sources, strict=True))
        mesh = dims.ParallelDims.of(config, world.size)
        self._rank, self._ranks = mesh.data_rank(world.rank), mesh.data
        self._micro, self._passes = dims.micro_batch(config), dims.passes(config, mesh.data)
        self._held_out: dict[tuple[str, int], Batch] = {}  # cached validation batches, by their set and first sample

    def after(self, position: order.Position, skipped: Container[int] = ()) -> Iterator[Batch]:
        """The endless stream of training batches. Leaves out each one whose first sample is in `skipped`."""
        draws = self.order.draws(position, skipped)
        depth = min(_AHEAD_BATCHES, max(1, self._fitting(self._passes)))
        reader = ThreadPoolExecutor(1)
        try:
            ahead = deque([reader.submit(self._drawn, next(draws), 0)])
            for step in itertools.count():
                batch = ahead.popleft().result()
                for draw in itertools.islice(draws, min(_AHEAD_GROWTH, depth - len(ahead))):
                    ahead.append(reader.submit(self._drawn, draw, 0))
                if step == 1:
                    # Prefetches validation; a read that fails here is repeated when the batch is needed.
                    reader.submit(self._keep_held_out)
                yield self._on_device(batch)
        finally:
            reader.shutdown(wait=False, cancel_futures=True)

    def again(self, batch: Batch, shift: int) -> Batch:
        """A training batch, as the data-parallel rank `shift` places after this one would get it."""
        assert batch.draw
        return self._on_device(self._drawn(batch.draw, shift))

    def following(self, batch: Batch, shift: int) -> Batch:
        """Like `again`, for the batch of the next step."""
        assert batch.draw
        return self._on_device(self._drawn(next(self.order.draws(batch.draw.after)), shift))

    def training(self, first_sample: int, skipped: Container[int] = ()) -> Iterator[Batch]:
        """Like `after`, for a run whose data mix has not changed before `first_sample`."""
        return self.after(self._unchanged_until(first_sample), skipped)

    def batch(self, start: int, shift: int) -> Batch:
        """Like `again`, for the first batch of `training(start)`."""
        return self._on_device(self._drawn(next(self.order.draws(self._unchanged_until(start))), shift))

    def padding(self) -> Batch:
        """One micro-batch with no trained token, and otherwise like a training batch."""
        shape, device = (1, self._micro, self._config.data.seq_len), self._world.device
        inputs = torch.zeros(shape, dtype=torch.long, device=device)
        positions = torch.arange(shape[2], device=device).repeat(*shape[:2], 1) if self._packed else None
        noise = torch.zeros_like(inputs) if self._config.draws_noise else None
        return Batch(inputs, torch.full_like(inputs, IGNORE), 1, range(0), positions, noise)

    def held_out(self, metric: str = "val_loss") -> Iterator[Batch]:
        for start in self._held_out_starts(metric):
            kept = self._held_out.get((metric, start))
            yield self._on_device(self._read_held_out(metric, start) if kept is None else kept)

    def _unchanged_until(self, sample: int) -> order.Position:
        return order.Position(0, sample * self._config.data.seq_len, sample, (self.order.mixes[0],))

    @property
    def _held_out_passes(self) -> int:
        return self._passes if self._config.parallel.pp > 1 else 1  # a pipeline's schedule is fixed

    def _held_out_starts(self, metric: str) -> range:
        count = self.sets[metric].evaluated if metric in self.sets else 0
        return range(0, count, self._held_out_passes * self._micro * self._ranks)

    def _read_held_out(self, metric: str, start: int) -> Batch:
        starts, val = self._held_out_starts(metric), self.sets[metric].mix
        chosen = range(start, min(start + starts.step, starts.stop))

        def find(sample: int) -> tuple[samples.Sequences, int]:
            return val[sample * len(val) // starts.stop]

        return self._from_storage(partial(self._read, find, chosen, self._held_out_passes, val.packed))

    def _keep_held_out(self) -> None:
        wanted = ((metric, start) for metric in self.sets for start in self._held_out_starts(metric))
        for metric, start in itertools.islice(wanted, self._fitting(self._held_out_passes)):
            self._held_out[metric, start] = self._read_held_out(metric, start)

    def _fitting(self, passes: int) -> int:
        """How many batches of `passes` micro-batches fit the buffer. A batch has at most four int64 tensors."""
        return _AHEAD_BYTES // (4 * 8 * passes * self._micro * self._config.data.seq_len)

    def _from_storage(self, read: Callable[[], T]) -> T:
        if not self._waiter:
            return read()
        return self._waiter.retry(f"reading the data in {self._config.resolved.cache_dir}", read, storage.MISTAKES)

    def _drawn(self, draw: order.Draw, shift: int) -> Batch:
        phase, chosen = draw.after.phases[-1], draw.samples

        def find(sample: int) -> tuple[samples.Sequences, int]:
            source, index = phase.find(sample)
            return self._sources[source.data], index

        passes = dims.passes(self._config, self._ranks, len(chosen))
        batch = self._from_storage(partial(self._read, find, chosen, passes, self._packed, shift))
        batch = replace(batch, draw=draw, shift=shift)
        if len(self._sources) > 1:
            rows = [phase.find(sample)[0].data for sample in self._share(chosen, shift)]
            batch = replace(batch, row_sources=rows, source_tokens=self._from_storage(partial(self._count, draw)))
        seed = self._config.run.seed
        if self._config.model.is_external:
            return replace(batch, seed=xxhash.xxh3_64_intdigest(b"dropout %d" % self._share(chosen, shift).start, seed))
        if not self._config.draws_noise:
            return batch
        keys = torch.zeros(batch.inputs.shape[:2], dtype=torch.long)
        for row, sample in enumerate(self._share(chosen, shift)):
            keys.view(-1)[row] = xxhash.xxh3_64_intdigest(b"dropout %d" % sample, seed) >> 33
        noise = mix(keys[..., None] + torch.arange(batch.inputs.shape[2]), 0)
        return replace(batch, noise=noise.pin_memory() if self._world.device.type == "cuda" else noise)

    def _count(self, draw: order.Draw) -> dict[str, int]:
        """A step's trained tokens, by the fingerprint of their source."""
        phase, counts = draw.after.phases[-1], Counter[str]()
        if self._packed:
            for source, index in map(phase.find, draw.samples):
                counts[source.data] += self._sources[source.data].trained(index)
        else:
            for key, source in phase.at(draw.samples.stop).items():
                counts[key.data] += source.start * phase.seq_len
            for key, source in phase.at(draw.samples.start).items():
                counts[key.data] -= source.start * phase.seq_len
        return dict(counts)

    def _share(self, items: range, shift: int) -> range:
        return items[(self._rank + shift) % self._ranks :: self._ranks]

    def _read(self, find: Finder, chosen: range, passes: int, packed: bool, shift: int = 0) -> Batch:
        """Reads this rank's share of the samples `chosen`. An uneven share is padded with fully masked sequences."""
        length, pin = self._config.data.seq_len, self._world.device.type == "cuda"
        if pin:
            # The current device is per thread, and pinning memory creates a CUDA context on it.
            torch.cuda.set_device(self._world.device)
        tensors = torch.empty(3 if packed else 2, passes, self._micro, length, dtype=torch.long, pin_memory=pin)
        rows = tensors.flatten(1, 2).numpy()
        rows[0], rows[1], rows[2:] = 0, IGNORE, np.arange(length)
        for row, (source, index) in enumerate(map(find, self._share(chosen, shift))):
            if source.tokens.packed:
                rows[:, row] = examples.unpack(source.read(index), IGNORE)
            else:
                rows[:2, row] = (ids := source.read(index))[:-1], ids[1:]
        if (highest := rows[:2].max()) >= self._config.model.vocab:  # on a GPU this would look like a hardware fault
            raise UserError(
                f"The data has the token {highest}, but the model's vocab_size is {self._config.model.vocab}"
            )
        tokens = sum(source.trained(i) for source, i in map(find, chosen)) if packed else len(chosen) * length
        return Batch(tensors[0], tensors[1], tokens, chosen, tensors[2] if packed else None)

    def _on_device(self, batch: Batch) -> Batch:
        named = {name: t for name, t in vars(batch).items() if isinstance(t, Tensor)}
        moved: dict[str, Any] = {name: t.to(self._world.device, non_blocking=True) for name, t in named.items()}
        return replace(batch, **moved)
