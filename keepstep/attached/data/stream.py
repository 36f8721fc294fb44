"""Reads any iterable. A pass resumes from the loader's own `state_dict`, or else by reading up to the place again.

Reading again must give the same batches, whatever the training loop has drawn in between. So after its first batch the
stream draws from a private copy of the global generators.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from keepstep.attached import generators
from keepstep.attached.data.reader import Place, inner_of, make_lazy_generators
from keepstep.attached.generators import Generators, States

_END = object()


class StreamReader:
    def __init__(self, loader: Any, warn: Callable[[str], None]) -> None:
        self.loader, self._warn = loader, warn
        self._inner = inner_of(loader)
        self.generators = Generators(loader=self._inner)
        self._start: States = {}  # the generators at the start of the pass
        self._forked: States = {}  # the global ones when the private copy was made
        self._private: States = {}

    def read(self, place: Place) -> Iterator[tuple[Any, None]]:
        if getattr(self._inner, "persistent_workers", False) and not _is_stateful(self.loader):
            self._inner._iterator = None  # ends the workers, whose generators would carry over from the last pass
        if place.taken:
            with generators.preserved():
                iterator = self._resume(place)
        else:
            if "position" in place.saved:
                self._load(place.saved["position"])
            iterator = self._open()
        while (batch := self._next(iterator)) is not _END:
            yield batch, None
        # A generator that the loop has not drawn from goes on from the stream's draws, as it would without keepstep.
        now = generators.global_states()
        untouched = [name for name in now if generators.to_text(now[name]) == generators.to_text(self._forked[name])]
        self.generators.set({name: self._private[name] for name in untouched})

    def state(self, taken: int | None) -> dict[str, Any]:
        states = {"start": self._start, "forked": self._forked, "private": self._private}
        position = self.loader.state_dict() if _is_stateful(self.loader) else None
        return {"states": generators.to_text(states)} | ({"position": position} if position else {})

    def _open(self) -> Iterator[Any]:
        self._start = self.generators.get()
        iterator = _opened_once(iter(self.loader))
        first_batch = iter(list(itertools.islice(iterator, 1)))
        self._forked = self._private = generators.global_states()
        return itertools.chain(first_batch, iterator)

    def _resume(self, place: Place) -> Iterator[Any]:
        saved = json.loads(place.saved.get("states", "{}"))
        make_lazy_generators(self, place.own if "position" in place.saved else saved.get("start", {}))
        self.generators.set(saved.get("start", {}))
        if position := place.saved.get("position"):
            self._start, self._forked, self._private = saved["start"], saved["forked"], saved["private"]
            self._load(position)
            # Accelerate reads ahead, so its state at the last batch is that of a pass that has ended.
            has_ended = isinstance(position, dict) and position.get("_iterator_finished")
            iterator = iter(() if has_ended else self.loader)
            self.generators.set(place.own)
            return iterator
        what = "The training data is a stream with no exact state_dict"
        self._warn(f"{what}, so {place.taken:,} batches are read again to find the place.")
        iterator = self._open()
        for _ in itertools.islice(iterator, place.taken):
            pass
        self._private = generators.global_states()
        return iterator

    def _load(self, position: Any) -> None:
        with generators.preserved():
            self.loader.load_state_dict(position)
            self._inner.state_dict()  # torchdata applies a state only on its next use, and draws a seed then

    def _next(self, iterator: Iterator[Any]) -> Any:
        with generators.preserved():
            self.generators.set(self._private)
            batch = next(iterator, _END)
            self._private = generators.global_states()
        return batch


def _opened_once(iterator: Iterator[Any]) -> Iterator[Any]:
    """Never calls `iter` on it. A loader that is its own iterator, as DeepSpeed's is, would begin again."""
    while (batch := next(iterator, _END)) is not _END:
        yield batch


def _is_stateful(loader: Any) -> bool:
    """Whether the loader's `state_dict` holds its exact position.

    Accelerate's does only with `use_stateful_dataloader`. torchdata's does only if its stream has a state: else it
    reads up to the place, and counts those batches twice, so that a second restart would skip data.
    """
    has_state = hasattr(loader, "state_dict") and getattr(loader, "use_stateful_dataloader", True)
    data = getattr(loader, "dataset", loader)
    if isinstance(loader, DataLoader) and isinstance(data, IterableDataset) and not hasattr(data, "state_dict"):
        return False
    return has_state and not _has_shuffle_buffer(getattr(data, "_ex_iterable", None))


def _has_shuffle_buffer(stream: Any) -> bool:
    """Whether a Hugging Face streaming data set has a shuffle buffer, whose rows its `state_dict` leaves out."""
    if stream is None:
        return False
    sources = getattr(stream, "ex_iterable", None), *getattr(stream, "ex_iterables", ())
    return type(stream).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, sources))
