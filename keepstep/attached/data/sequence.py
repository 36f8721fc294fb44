"""Reads a list, a tuple or a range of batches.

A script may shuffle its list in place for each epoch, so a restarted script can hold the same items in another order.
The order is therefore saved, as a hash of each item, and the list is put back into it.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from keepstep.attached.data.digest import digest
from keepstep.attached.data.reader import Place
from keepstep.attached.generators import Generators

_LONGEST = 2**17  # the order of a longer list is not saved, since that would slow every snapshot


class SequenceReader:
    def __init__(self, loader: Any) -> None:
        self.loader, self.generators = loader, Generators()
        self._order: bytes | None = None

    def read(self, place: Place) -> Iterator[tuple[Any, Any]]:
        self._order = None
        items = self._in_order(place.saved["order"]) if place.taken and "order" in place.saved else self.loader
        if isinstance(self.loader, list):
            self.loader[:] = items
        self._items = items
        for item in itertools.islice(items, place.taken, None):
            yield item, digest(item, with_floats=False)  # floats may hold noise that was added to the same samples

    def state(self, taken: int | None) -> dict[str, Any]:
        if self._order is None:
            self._order = np.array(_digests(self._items), np.uint64).tobytes()
        return {"order": self._order}

    def _in_order(self, order: bytes) -> Any:
        """The items in the saved order. If they are other items, they stay as they are."""
        wanted, present = np.frombuffer(order, np.uint64).tolist(), _digests(self.loader)
        if sorted(wanted) != sorted(present):
            return self.loader
        by_digest = defaultdict(list)
        for key, item in zip(reversed(present), reversed(self.loader), strict=True):
            by_digest[key].append(item)
        return [by_digest[key].pop() for key in wanted]


def _digests(items: Any) -> list[int]:
    return [digest(item) for item in items] if len(items) <= _LONGEST else []
