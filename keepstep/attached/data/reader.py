"""What `Batches` asks of the reader of one loader."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from keepstep.attached import generators
from keepstep.attached.generators import Generators, States


@dataclass(frozen=True)
class Place:
    """Where a pass begins."""

    taken: int  # the number of batches to leave out
    saved: dict[str, Any]  # the reader's `state` at that place. Empty if it is not known.
    own: States  # the loader's own generators at that place


class Reader(Protocol):
    loader: Any
    generators: Generators

    def read(self, place: Place) -> Iterator[tuple[Any, Any]]:
        """The rest of a pass: each batch, and what identifies its samples, or None if that is not known."""

    def state(self, taken: int | None) -> dict[str, Any]:
        """What `read` needs in order to go on after `taken` batches of this pass. None: with the next pass."""


def make_lazy_generators(reader: Reader, states: States) -> None:
    """Loads one batch if the loader lacks one of these generators. A collator may make its own at its first batch."""
    if states.keys() - reader.generators.get().keys():
        with generators.preserved():
            next(iter(getattr(reader.loader, "base_dataloader", reader.loader)), None)
