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
        # Workers may read a short pass to its end, at which Accelerate's sampler counts up its epoch.
        epochs = [(part, part.epoch) for part in parts_of(reader.loader) if "epoch" in getattr(part, "__dict__", ())]
        with generators.preserved():
            next(iter(inner_of(reader.loader)), None)
        for part, epoch in epochs:
            part.epoch = epoch


def inner_of(loader: Any) -> Any:
    """The loader itself, or the one that Accelerate or Fabric has wrapped."""
    return getattr(loader, "base_dataloader", getattr(loader, "_dataloader", loader))


def parts_of(loader: Any) -> list[Any]:
    """The loader, its data set and its samplers. Accelerate wraps one batch sampler in another."""
    found = [loader, getattr(loader, "dataset", None), getattr(loader, "sampler", None)]
    while (batch_sampler := getattr(loader, "batch_sampler", None)) is not None:
        found += [batch_sampler, getattr(batch_sampler, "sampler", None)]
        loader = batch_sampler
    return list({id(part): part for part in found}.values())
