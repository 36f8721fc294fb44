"""Iterates over a user's data loader so that an epoch can resume at any batch, with the same random numbers.

All loading draws from private random generators, which are seeded from the script's generators and the epoch. So
neither skipping batches nor prefetching by the loader's workers changes the numbers that the training loop draws.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from keepstep.attached import generators
from keepstep.errors import UserError

_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


class Batches:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.epoch = 0
        self.taken = 0  # batches already yielded in this epoch
        self._seeds: list[int] = []  # the seeds of the private generators, set in the first epoch
        # The seed and the state of each of the loader's own generators, at the start of the epoch.
        self._first_states: list[tuple[int, torch.Tensor]] = []
        self._own_generators: list[torch.Generator] = []
        self.loader: Any = None  # the loader that was read last. `_private` has the generators of its epoch.
        self._private: generators.Private | None = None
        self._is_reading = False
        self._is_restored = False
        self._restored: dict[str, Any] | None = None  # a stateful loader's saved position, until the loader gets it

    def state_dict(self) -> dict[str, Any]:
        position = self._restored
        if _is_stateful(self.loader) and (own := self.loader.state_dict()):
            private = self._private.state if self._private else None
            position = {"type": type(self.loader).__name__, "state": own, "generators": private}
        counts = {"epoch": self.epoch, "taken": self.taken, "seeds": self._seeds}
        return {**counts, "first_states": self._first_states, "loader": position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.taken, self._seeds = state["epoch"], state["taken"], state["seeds"]
        self._first_states, self._restored, self._is_restored = state["first_states"], state["loader"], True

    def passes(self, loader: Iterable[Any], epochs: int) -> Iterator[Any]:
        """Yields the remaining batches, until `epochs` epochs are complete."""
        if self._is_reading:
            raise UserError("session.batches tracks one loader, and is already in use. Combine the loaders into one.")
        self._is_reading = True
        try:
            while self.epoch < epochs:
                yield from self.rest_of_epoch(loader)
                self.end_epoch()
        finally:
            self._is_reading = False

    def rest_of_epoch(self, loader: Iterable[Any]) -> Iterator[Any]:
        self._begin_epoch(loader)
        self._seeds = self._seeds or generators.own_seeds()
        private = generators.Private(self._seeds, self.epoch)
        if self._restored and self._restored["type"] != type(loader).__name__:  # this epoch has another loader
            self._restored = None
        with private:
            iterator = self._iterator(loader)
        if self._restored and self._restored["generators"]:
            private.state = self._restored["generators"]
        self.loader, self._private, self._restored = loader, private, None
        while True:
            try:
                with private:
                    batch = next(iterator)
            except StopIteration:
                break
            self.taken += 1
            yield batch

    def end_epoch(self) -> None:
        self.epoch, self.taken, self._private = self.epoch + 1, 0, None
        self._first_states = _states_of(self._own_generators)

    def _begin_epoch(self, loader: Any) -> None:
        """Calls `set_epoch` wherever there is one. After a restart, rewinds the loader's own generators."""
        parts = _parts_of(loader)
        for part in parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        own = [part.generator for part in parts if isinstance(getattr(part, "generator", None), torch.Generator)]
        if self.taken or self._is_restored:
            for generator, (seed, state) in zip(own, self._first_states, strict=False):
                if self.taken or generator.initial_seed() == seed:  # else this epoch has a generator of its own
                    generator.set_state(state)
        self._own_generators, self._first_states, self._is_restored = own, _states_of(own), False

    def _iterator(self, loader: Any) -> Iterator[Any]:
        if _has_indices(loader):
            return self._by_indices(loader)
        if type(loader).__name__ == "DataLoaderShard" and _has_indices(loader.base_dataloader):
            return _through_accelerate(loader, partial(self._by_indices, loader.base_dataloader))
        inner = getattr(loader, "base_dataloader", loader)
        if type(inner) is DataLoader:
            inner._iterator = None  # ends persistent workers, whose generators would carry over from the last epoch
        if self._restored:
            loader.load_state_dict(self._restored["state"])
            return cast(Iterator[Any], iter(loader))
        if self.taken and not isinstance(loader, list | tuple | range):
            what = "The training data is a stream with no exact state_dict"
            self._warn(f"{what}, so {self.taken:,} batches are read again to find the place.")
        iterator: Iterator[Any] = iter(loader)
        for _ in itertools.islice(iterator, self.taken):
            pass
        return iterator

    def _by_indices(self, loader: DataLoader[Any]) -> Iterator[Any]:
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        # torch derives its workers' seeds from its own seed alone, so with workers all generators follow that seed.
        seeds = [self._seeds[2]] * 3 if loader.num_workers else self._seeds
        orders = self._orders(loader.sampler if loader.batch_sampler is None else loader.batch_sampler, seeds)
        return iter(DataLoader(_WholeBatches(loader), None, sampler=orders, collate_fn=_unchanged, **options))

    def _orders(self, sampler: Iterable[Any], seeds: list[int]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Yields, for each remaining batch, the arguments of `generators.seed_from` and the batch's indices."""
        private, skipped = generators.Private(self._seeds, self.epoch, "order"), self.taken
        with private:
            numbered = itertools.islice(enumerate(sampler), skipped, None)
        while True:
            with private:
                order = next(numbered, None)
            if order is None:
                return
            yield (seeds, self.epoch, order[0]), order[1]


class _WholeBatches(Dataset[Any]):
    """Loads and collates one batch as its loader would, after seeding the generators for that batch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None

    def __getitem__(self, order: tuple[tuple[Any, ...], Any]) -> Any:
        seed, indices = order
        generators.seed_from(*seed)
        if not self._is_batched:
            return self._collate(self._dataset[indices])
        fetch_all = getattr(self._dataset, "__getitems__", None)
        return self._collate(fetch_all(indices) if fetch_all else [self._dataset[index] for index in indices])

    def __getattr__(self, name: str) -> Any:
        """Forwards attribute reads to the real data set, which a `worker_init_fn` may expect to find here."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)


class _WithBatches:
    """A proxy for a loader. Iterating over it yields the batches of `begin()` in place of the loader's own."""

    def __init__(self, loader: DataLoader[Any], begin: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._begin = loader, begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _through_accelerate(loader: Any, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Iterates over Accelerate's loader, with `begin()` in place of its inner loader.

    Accelerate's loader cannot be bypassed, because it first gives the samplers of all ranks the same seed.
    """
    inner = loader.base_dataloader
    loader.base_dataloader = _WithBatches(inner, begin)
    try:
        iterator = iter(loader)
        first = list(itertools.islice(iterator, 1))  # Accelerate opens the inner loader only on the first batch
    finally:
        loader.base_dataloader = inner
    return itertools.chain(first, iterator)


def _has_indices(loader: Any) -> bool:
    return type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)


def _is_stateful(loader: Any) -> bool:
    """Whether the loader's `state_dict` holds its exact position.

    Accelerate's does only with `use_stateful_dataloader`.
    """
    has_state = hasattr(loader, "state_dict") and getattr(loader, "use_stateful_dataloader", True)
    stream = getattr(getattr(loader, "dataset", loader), "_ex_iterable", None)
    return has_state and not _has_shuffle_buffer(stream)


def _has_shuffle_buffer(stream: Any) -> bool:
    """Whether a Hugging Face streaming data set has a shuffle buffer, whose rows its `state_dict` leaves out."""
    if stream is None:
        return False
    sources = getattr(stream, "ex_iterable", None), *getattr(stream, "ex_iterables", ())
    return type(stream).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, sources))


def _parts_of(loader: Any) -> list[Any]:
    """The loader, its data set and its samplers. Accelerate wraps one batch sampler in another."""
    found = [loader, getattr(loader, "dataset", None), getattr(loader, "sampler", None)]
    while (batch_sampler := getattr(loader, "batch_sampler", None)) is not None:
        found += [batch_sampler, getattr(batch_sampler, "sampler", None)]
        loader = batch_sampler
    return list({id(part): part for part in found}.values())


def _states_of(own: list[torch.Generator]) -> list[tuple[int, torch.Tensor]]:
    return [(generator.initial_seed(), generator.get_state()) for generator in own]


def _unchanged(batch: Any) -> Any:
    return batch
