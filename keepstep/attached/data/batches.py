"""Counts the passes over a loader and the batches of the current one, and saves and restores that place."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any, NamedTuple

from keepstep.attached import generators
from keepstep.attached.data import dealing, indexed, migration
from keepstep.attached.data.dealing import Seen
from keepstep.attached.data.digest import digest
from keepstep.attached.data.indexed import IndexedReader
from keepstep.attached.data.reader import Place, Reader, make_lazy_generators, parts_of
from keepstep.attached.data.sequence import SequenceReader
from keepstep.attached.data.stream import StreamReader
from keepstep.errors import UserError
from keepstep.world import World

_VERSION = 2
_UNKNOWN_REST = (
    "The data or its division into batches has changed, and the samples that this epoch has seen are not known. "
    "It goes on at the same share of the epoch, and may repeat some samples and leave out others."
)


class Shape(NamedTuple):
    """What a place in a pass depends on."""

    samples: int | None  # the length of the data set or the list, if it has one
    batch_size: int
    ranks: int


class Batches:
    def __init__(self, warn: Callable[[str], None], diverge: Callable[[str], None]) -> None:
        """`diverge` is told why the pass cannot go on as it would have. It may return, and the pass then goes on."""
        self._warn, self._diverge = warn, diverge
        self.world: World | None = None  # None outside a run, where nothing is saved or compared
        self.ranks = 0  # known before `world` is, if a framework opens its loader early
        self.setup = 0  # a hash of the run's arguments and code
        self.epoch = 0
        self.taken = 0  # batches already yielded in this pass
        self.is_reading = False  # the script is inside a loop over `passes`
        # The hashes of the samples, if they are known, and of the contents of each batch since the last step.
        self.drawn: list[tuple[int | None, int]] = []
        # Set if the loop holds a batch that it has fetched ahead: the state from before that batch.
        self.held_back: dict[str, Any] | None = None
        self._reader: Reader | None = None
        self._pass: Iterator[tuple[Any, Any]] | None = None  # outlives a loop that the script leaves with `break`
        self._restored: dict[str, Any] | None = None  # the saved state, until a loader is read
        self._shape = Shape(None, 1, 1)
        self._seen: Seen | None = None
        self._last_positions: list[int] = []
        # Set if this pass was begun on other ranks: the samples `seen` until then, and their `count`.
        self._handed_over: dict[str, Any] | None = None

    @property
    def loader(self) -> Any:
        """The loader that was read last."""
        return self._reader.loader if self._reader else None

    def state_dict(self) -> dict[str, Any]:
        return self.held_back or self.present_state()

    def present_state(self) -> dict[str, Any]:
        if not self._reader:
            return self._restored or {"version": _VERSION, "epoch": self.epoch, "taken": self.taken}
        return {
            "version": _VERSION,
            "epoch": self.epoch,
            "taken": self.taken,
            "type": type(self.loader).__name__,
            "reader": self._reader.state(self.taken if self._pass else None),
            "own": generators.to_text(self._reader.generators.get_own()),
            "shape": tuple(self._shape),
            "setup": self.setup,
            "seen": self._seen.bits if self._seen else None,
            "handed_over": self._handed_over,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.taken = state["epoch"], state["taken"]
        self._restored, self._reader, self._pass, self.held_back = state, None, None, None

    def move_to(self, epoch: int, taken: int) -> None:
        """Goes on at this place, of which nothing else is known."""
        self.load_state_dict({"version": _VERSION, "epoch": epoch, "taken": taken})

    def give_back_last(self) -> None:
        """Counts the last batch as not yet read, if the script has left its loop with it, as at a limit of steps."""
        if self._pass and len(self.drawn) == 1:
            self.taken -= 1
            if self._seen and self._last_positions:
                del self._seen.unshared[-len(self._last_positions) :]

    def share_seen(self) -> None:
        """All ranks must call it before `state_dict`, so that each saves the samples that any has seen."""
        assert self.world
        by_rank = self.world.gather_json(self._seen.unshared if self._seen else [])
        if self._seen:
            self._seen.mark(by_rank)

    def passes(self, loader: Iterable[Any], epochs: int) -> Iterator[Any]:
        """Yields the remaining batches, until `epochs` passes are complete."""
        if self.is_reading:
            raise UserError("session.batches tracks one loader, and is already in use. Combine the loaders into one.")
        self.is_reading = True
        try:
            while self.epoch < epochs:
                if self._pass is None or loader is not self.loader:
                    self._set_epoch(loader)
                    self.open(loader)
                yield from self.rest_of_pass()
                self.end_epoch()
        finally:
            self.is_reading = False

    def open(self, loader: Iterable[Any]) -> None:
        """Opens the loader at the present place, as `iter` would."""
        self._pass = self._begin(loader)

    def rest_of_pass(self) -> Iterator[Any]:
        assert self._pass
        for batch, samples in self._pass:
            self.taken += 1
            if self.world:
                self.drawn.append((None if samples is None else digest(samples), digest(batch)))
            if self._seen:
                self._last_positions = dealing.positions(samples)
                self._seen.unshared += self._last_positions
            yield batch

    def end_epoch(self) -> None:
        self.epoch, self.taken, self._pass, self._handed_over = self.epoch + 1, 0, None, None
        self.held_back = None

    def _set_epoch(self, loader: Any) -> None:
        for part in parts_of(loader):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        if hasattr(loader, "_num_iter_calls"):  # Fabric's loader takes its count of passes for the epoch
            loader._num_iter_calls = self.epoch

    def _begin(self, loader: Any) -> Iterator[tuple[Any, Any]]:
        is_restored = self._restored is not None
        saved = self.present_state() if is_restored or self.taken else {}
        if loader is not self.loader:
            self._reader = self._new_reader(loader)
        reader, self._restored = self._reader, None
        assert reader
        if is_restored and "version" not in saved and saved["seeds"]:
            saved, reader = migration.upgrade(saved, reader, self._warn)
            self._reader = reader
        if saved.get("type") != type(loader).__name__:  # this pass has another loader
            saved = {}
        self._shape = _shape_of(reader, self.ranks or 1)
        place = Place(self.taken, saved.get("reader", {}), json.loads(saved.get("own", "{}")))
        if not self.taken:
            _restore_own_generators(reader, place)
        elif is_restored and saved.get("shape"):
            self._handed_over = saved["handed_over"]
            place = self._fit_to_shape(place, saved)
        self._seen = None
        if isinstance(reader, IndexedReader):
            reader.deal = partial(self._deal, self._handed_over) if self._handed_over else iter
            if self.ranks and self._shape.samples:
                is_same_data = bool(self.taken or self._handed_over) and saved.get("shape", [0])[0] == self._shape[0]
                self._seen = Seen(self._shape.samples, saved["seen"] if is_same_data else None)
        return reader.read(place)

    def _new_reader(self, loader: Any) -> Reader:
        if isinstance(self._reader, IndexedReader):
            self._reader.end_workers()
        if indexed.suits(loader):
            return IndexedReader(loader)
        return SequenceReader(loader) if type(loader) in (list, tuple, range) else StreamReader(loader, self._warn)

    def _fit_to_shape(self, place: Place, saved: dict[str, Any]) -> Place:
        """The place at which the pass goes on, if the data, the batch size or the ranks are not those of `saved`."""
        then, now = Shape(*saved["shape"]), self._shape
        is_list = isinstance(self._reader, SequenceReader)
        # A script may divide its data among the ranks by itself, and may cut its list of batches by an argument.
        may_differ = then.ranks != now.ranks or (is_list and saved["setup"] != self.setup)
        if then.samples != now.samples and not may_differ:
            change = f"The data had {then.samples or 0:,} items, and now has {now.samples or 0:,}"
            self._diverge(f"{change}, so the epoch cannot go on where it was. Restore the data")
        if then == now or "position" in place.saved:
            return place
        count = self.taken * then.batch_size * then.ranks + (self._handed_over or {}).get("count", 0)
        if isinstance(self._reader, IndexedReader):
            self._handed_over = {"seen": saved["seen"] if then.samples == now.samples else None, "count": count}
            self.taken = 0
        elif is_list:
            self._warn(_UNKNOWN_REST)
            self.taken = self.taken * (now.samples or 0) // (then.samples or 1)
        else:
            self.taken = self._batches_to_skip(count)
        return Place(self.taken, {}, {})

    def _deal(self, handed_over: dict[str, Any], draws: Iterator[Any]) -> Iterator[Any]:
        assert self.world
        if handed_over["seen"] is not None:
            whole_pass = list(draws)
            if (dealt := dealing.deal(whole_pass, handed_over["seen"], self.world)) is not None:
                return iter(dealt)
            draws = iter(whole_pass)
        return itertools.islice(draws, self._batches_to_skip(handed_over["count"]), None)

    def _batches_to_skip(self, samples: int) -> int:
        self._warn(_UNKNOWN_REST)
        return samples // (self._shape.batch_size * self._shape.ranks)


def _restore_own_generators(reader: Reader, place: Place) -> None:
    """Restores them between two passes, except those that the script has seeded anew, as it may for each epoch."""
    make_lazy_generators(reader, place.own)
    present = reader.generators.get_own()
    same = {name for name, state in place.own.items() if generators.has_same_seed(state, present.get(name, state))}
    reader.generators.set({name: place.own[name] for name in same})


def _shape_of(reader: Reader, ranks: int) -> Shape:
    loader = reader.loader
    data = loader.dataset if isinstance(reader, IndexedReader) else loader
    has_length = isinstance(data, Sized) and not isinstance(reader, StreamReader)
    sizes = [getattr(part, "batch_size", None) for part in parts_of(loader)]
    return Shape(len(data) if has_length else None, next((size for size in sizes if type(size) is int), 1), ranks)
