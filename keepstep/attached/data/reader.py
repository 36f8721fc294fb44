"""What `Batches` asks of the reader of one loader."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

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
        """Yields the rest of a pass: each batch, and what identifies its samples, or None if that is not known."""

    def state(self, taken: int) -> dict[str, Any]:
        """What `read` needs in order to go on after `taken` batches of this pass, or with the next if it has ended."""
