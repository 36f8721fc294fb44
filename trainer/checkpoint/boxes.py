"""Rectangular parts of tensors: all the geometry that resharding needs."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    offset: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    @property
    def end(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.offset, self.size, strict=True)))

    def overlap(self, other: "Box") -> "Box | None":
        offset, end = tuple(map(max, self.offset, other.offset)), map(min, self.end, other.end)
        size = tuple(e - o for o, e in zip(offset, end, strict=True))
        return Box(offset, size) if min(size) > 0 else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(o - b, e - b) for o, e, b in zip(self.offset, self.end, outer.offset, strict=True))


def row_share(shape: Sequence[int], rank: int, ranks: int) -> Box:
    """A rank's rows, as FSDP deals them: equal shares, so the last ranks may get fewer or none."""
    rows = -(-shape[0] // ranks)
    start = min(rows * rank, shape[0])
    return Box((start, *(0 for _ in shape[1:])), (min(rows, shape[0] - start), *shape[1:]))


def covers(boxes: Iterable[Box], target: Box) -> bool:
    """Whether each value of `target` lies in exactly one box.

    A box is the signed sum of the quadrants at its corners, so this holds just when all corners cancel.
    Comparing volumes would let a double hide a hole.
    """
    corners: Counter[tuple[int, ...]] = Counter()
    for sign, box in [(-1, target), *((1, box) for box in boxes)]:
        for corner in itertools.product(*(((o, 1), (e, -1)) for o, e in zip(box.offset, box.end, strict=True))):
            point, signs = zip(*corner, strict=True)
            corners[point] += sign * math.prod(signs)
    return not any(corners.values())
