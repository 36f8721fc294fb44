"""Reads a DataLoader whose sampler draws indices. A pass resumes by skipping indices, with no loading.

A loader draws indices ahead of the training loop, and its sampler, its data set and the loop may all use the same
generators. So the generators' states are recorded before each draw. A resumed pass sets them again before each draw
that had been made ahead, and then sets the states that the loop had.
"""

import itertools
import json
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset

from keepstep.attached import generators
from keepstep.attached.data.reader import Place, inner_of, make_lazy_generators
from keepstep.attached.data.workers import Workers
from keepstep.attached.generators import Generators, States

# The loaders that yield exactly one batch for each draw of their sampler: torch's, torchdata's and Accelerate's.
_KNOWN = ("DataLoader.__iter__", "StatefulDataLoader.__iter__", "DataLoaderShard.__iter__")
BEFORE_ITER = -1  # stands for the call of the sampler's `__iter__` among the numbers of the draws


def suits(loader: Any) -> bool:
    if type(loader).__name__ == "_FabricDataLoader":
        return suits(inner_of(loader))
    method = getattr(type(loader), "__iter__", None)
    if getattr(method, "__qualname__", None) not in _KNOWN or isinstance(loader.dataset, IterableDataset):
        return False
    # Such a loader's own `state_dict` saves the state of its parts, which may be in its workers.
    parts = loader.dataset, loader.sampler, loader.batch_sampler
    stateful = [part for part in parts if hasattr(part, "load_state_dict") and hasattr(loader, "load_state_dict")]
    return loader.in_order and not getattr(loader, "skip_batches", 0) and not stateful


class IndexedReader:
    def __init__(self, loader: Any) -> None:
        self.loader, self._inner = loader, inner_of(loader)
        self.generators = Generators(loader=self._inner)
        self.is_batched = self._inner.batch_sampler is not None
        self._tap = _Tap(self._inner.batch_sampler if self.is_batched else self._inner.sampler, self._draws)
        self._workers = Workers(self._inner) if self._inner.num_workers else None
        self._has_workers_running = False  # they are persistent, and an earlier pass has started them
        # Takes the sampler's draws for a pass, and returns those to load.
        self.deal: Callable[[Iterator[Any]], Iterator[Any]] = iter
        self._indices: dict[int, Any] = {}  # by the number of the draw, until its batch is yielded
        self._before: dict[int, States] = {}  # the generators' states before each draw that a restart would repeat
        self._is_sampler_done = False  # in this pass

    def read(self, place: Place) -> Iterator[tuple[Any, Any]]:
        saved = json.loads(place.saved.get("states", "{}"))
        make_lazy_generators(self, place.own)
        self._first = self._first_to_load(place.taken)
        self._replayed = {int(number): states for number, states in saved.get("before", {}).items()}
        self._loop_states = generators.global_states() | place.own if place.taken else {}
        self.generators.set(saved.get("start", {}))
        self._start = self.generators.get()
        self._prepare_iterator(saved.get("workers", []), is_restored=bool(saved))
        self._before, self._indices, self._is_sampler_done = {}, {}, False
        with self._with_stand_ins():
            return self._batches(itertools.islice(self.loader, place.taken - self._first, None), place.taken)

    def _batches(self, rest: Iterator[Any], taken: int) -> Iterator[tuple[Any, Any]]:
        with self._with_stand_ins():  # Accelerate opens its inner loader only for the first batch
            first_batch = iter(list(itertools.islice(rest, 1)))
        self._set_loop_states()
        for skipped in range(self._first, taken):
            self._indices.pop(skipped, None)
        for number, batch in enumerate(itertools.chain(first_batch, rest), taken):
            first = self._first_to_load(number)  # this batch may yet be given back
            self._before = {draw: states for draw, states in self._before.items() if not 0 < draw < first}
            yield batch, self._indices.pop(number)

    def state(self, taken: int | None) -> dict[str, Any]:
        if taken is None:
            workers = self._workers.latest_states() if self._workers and self._has_workers_running else []
            return {"states": generators.to_text({"workers": workers})}
        workers = self._first_worker_states
        if self._workers and (rounds := (self._first_to_load(taken) - self._first) // self._inner.num_workers):
            workers = self._workers.states(rounds)
        return {"states": generators.to_text({"start": self._start, "before": self._before, "workers": workers})}

    def end_workers(self) -> None:
        self._inner._iterator, self._has_workers_running = None, False

    def _first_to_load(self, taken: int) -> int:
        """Workers get the batches in turn, so loading must begin with a batch of the first worker."""
        return taken - taken % max(1, int(self._inner.num_workers))

    def _prepare_iterator(self, worker_states: list[States | None], is_restored: bool) -> None:
        """Makes the loader's next `__iter__` use the tap, and gives its workers the saved states, if there are any."""
        inner = self._inner
        was_opened = getattr(inner, "_initial_iter_for_state_dict", False)  # torchdata does that for a `state_dict`
        if hasattr(inner, "next_iter_state"):
            inner.next_iter_state, inner._initial_iter_for_state_dict = None, False
        was_cut_short = self._has_workers_running and not (self._is_sampler_done and not self._indices)
        if was_cut_short or not self._has_workers_running:
            self.end_workers()
        if worker_states or was_cut_short or (was_opened and not is_restored):
            # Opening a loader draws a seed for its workers. It had been opened before, so that draw must not count.
            self._replayed.setdefault(BEFORE_ITER, self._start)
        self._first_worker_states = worker_states
        if self._workers:
            if self._has_workers_running:
                self._first_worker_states = self._workers.latest_states()
            else:
                self._workers.begin_with(worker_states if len(worker_states) == inner.num_workers else ())
            self._workers.begin_pass()
            self._has_workers_running = inner.persistent_workers

    @contextmanager
    def _with_stand_ins(self) -> Iterator[None]:
        """An iterator that is made within this block keeps the stand-ins. The loader is left as it was."""
        attributes = vars(self._inner)  # DataLoader refuses to set these in the usual way
        stand_ins: dict[str, Any] = {"batch_sampler" if self.is_batched else "sampler": self._tap}
        if self._workers:
            stand_ins |= {"worker_init_fn": self._workers.init, "collate_fn": self._workers.collate}
        originals = {name: attributes[name] for name in stand_ins}
        attributes.update(stand_ins)
        self._tap.is_on = True
        try:
            yield
        finally:
            attributes.update(originals)
            self._tap.is_on = False

    def _draws(self, sampler: Iterable[Any]) -> Iterator[Any]:
        self._before[BEFORE_ITER] = self.generators.get()
        return self._recorded_draws(sampler, iter(sampler))

    def _recorded_draws(self, sampler: Iterable[Any], draws: Iterator[Any]) -> Iterator[Any]:
        if BEFORE_ITER in self._replayed:
            self._note_draw(BEFORE_ITER)
            draws = iter(sampler)
        self._note_draw(0)
        for number, indices in enumerate(self.deal(draws)):
            if number >= self._first:
                self._indices[number] = indices
                yield indices
            if number + 1 >= self._first:
                self._note_draw(number + 1)
        self._is_sampler_done = True

    def _note_draw(self, number: int) -> None:
        if number in self._replayed:
            self.generators.set(self._replayed.pop(number))
        elif number > 0:
            self._set_loop_states()
        self._before[number] = self.generators.get()

    def _set_loop_states(self) -> None:
        self.generators.set(self._loop_states)
        self._loop_states = {}


class _Tap:
    """Stands in for a sampler. Persistent workers keep it, so it is off when the script reads the loader itself."""

    def __init__(self, sampler: Any, draws: Callable[[Iterable[Any]], Iterator[Any]]) -> None:
        self._sampler = sampler
        self._draws = weakref.WeakMethod(draws)  # in a reference cycle, a loader's workers take seconds to end
        self.is_on = False

    def __iter__(self) -> Iterator[Any]:
        draws = self._draws()
        return draws(self._sampler) if draws and self.is_on else iter(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)
