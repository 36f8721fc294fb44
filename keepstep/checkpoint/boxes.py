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
        """The slices that select this box from a tensor that holds the box `outer`."""
        return tuple(slice(o - b, e - b) for o, e, b in zip(self.offset, self.end, outer.offset, strict=True))

    def share(self, rank: int, ranks: int, dim: int = 0) -> "Box":
        """One rank's shard along `dim`. As in torch, shards are equal, so the last ranks may get less or nothing."""
        offset, size, each = list(self.offset), list(self.size), -(-self.size[dim] // ranks)
        start = min(each * rank, size[dim])
        offset[dim], size[dim] = offset[dim] + start, min(each, size[dim] - start)
        return Box(tuple(offset), tuple(size))


def row_share(shape: Sequence[int], rank: int, ranks: int) -> Box:
    return Box.whole(shape).share(rank, ranks)


def stretch(shape: Sequence[int], start: int, end: int) -> list[Box]:
    """The boxes that cover elements `start` to `end` of the flattened tensor.

    For a matrix there are up to three: the end of one row, some whole rows, and the start of another row.
    """
    boxes, row_size = [], math.prod(shape[1:])
    while start < end:
        row, within = divmod(start, row_size)
        if not within and (rows := (end - start) // row_size):
            boxes.append(Box((row, *(0 for _ in shape[1:])), (rows, *shape[1:])))
            start += rows * row_size
        else:
            count = min(end - start, row_size - within)
            boxes += [Box((row, *box.offset), (1, *box.size)) for box in stretch(shape[1:], within, within + count)]
            start += count
    return boxes


def covers(boxes: Iterable[Box], target: Box) -> bool:
    """Whether each value of `target` lies in exactly one box.

    A box is the signed sum of the quadrants at its corners, so this holds just when all corners cancel.
    Comparing volumes would miss a gap that is as large as an overlap.
    """
    signed = [(-1, target), *((1, box) for box in boxes)]
    # Only the dimensions that are cut matter, and each doubles the corners.
    spans = [[(box.offset[dim], box.end[dim]) for _, box in signed] for dim in range(len(target.size))]
    cut = [dim for dim, ranges in enumerate(spans) if dim == 0 or len(set(ranges)) > 1 or not target.size[dim]]
    corners: Counter[tuple[int, ...]] = Counter()
    for number, (sign, _) in enumerate(signed):
        for corner in itertools.product(*(zip(spans[dim][number], (1, -1), strict=True) for dim in cut)):
            point, signs = zip(*corner, strict=True)
            corners[point] += sign * math.prod(signs)
    return not any(corners.values())
