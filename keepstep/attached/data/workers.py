"""Saves and restores the random generators in a DataLoader's worker processes.

Workers load ahead of the training loop, so each keeps its states after its last few batches in shared memory.
"""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import get_worker_info

from keepstep.attached import generators
from keepstep.attached.generators import Generators, States

_MOST_BYTES = 2**17  # of one worker's states. That is enough for about twenty generators.


class Workers:
    """`init` and `collate` stand in for the loader's functions, and run in the workers."""

    def __init__(self, loader: Any) -> None:
        self._init, self._collate = loader.worker_init_fn, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._depth = loader.prefetch_factor + 4
        self._ring = torch.zeros(loader.num_workers, self._depth, _MOST_BYTES, dtype=torch.uint8).share_memory_()
        self._done = torch.zeros(loader.num_workers, dtype=torch.int64).share_memory_()  # batches, by worker
        self._done_before_pass = [0] * loader.num_workers
        self._first_states: Sequence[States | None] = ()

    def begin_with(self, states: Sequence[States | None]) -> None:
        """Call it before new workers start. This process notes their states, since it may read those at once."""
        self._first_states = states
        for worker, done in enumerate(self._done.tolist()):
            self._write(worker, done, states[worker] if states else None)

    def begin_pass(self) -> None:
        self._done_before_pass = self._done.tolist()

    def states(self, batches: int) -> list[States | None]:
        """Each worker's states after it had loaded so many batches of this pass."""
        return [self._read(worker, before + batches) for worker, before in enumerate(self._done_before_pass)]

    def latest_states(self) -> list[States | None]:
        return [self._read(worker, done) for worker, done in enumerate(self._done.tolist())]

    def init(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        info = get_worker_info()
        assert info
        self._worker, self._generators = worker, Generators(dataset=info.dataset, collate=self._collate)
        if states := self._first_states and self._first_states[worker]:
            if states.keys() - generators.global_states().keys():
                self._make_lazy_generators(info.dataset)
            self._generators.set(states)

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        done = self._done.numpy()
        self._write(self._worker, done[self._worker] + 1, self._generators.get())
        done[self._worker] += 1  # only now, so that no reader finds half of a state
        return batch

    def _make_lazy_generators(self, dataset: Any) -> None:
        """A data set or a collator may make its generator at its first batch in each process, as transformers' does."""
        with suppress(Exception):  # 0 may be no index of this data set
            self._collate([dataset[0]] if self._is_batched else dataset[0])

    def _write(self, worker: int, done: int, states: States | None) -> None:
        data = pickle.dumps(states)
        if len(data) > _MOST_BYTES:
            data = pickle.dumps(None)
        self._ring.numpy()[worker, done % self._depth].data[: len(data)] = data

    def _read(self, worker: int, done: int) -> States | None:
        data = self._ring.numpy()[worker, done % self._depth]
        return pickle.loads(data.data) if data[0] else None  # a pickle never begins with a zero
