"""An index of checkpoint files for tensor and pipeline parallelism, where many files have the same rows.

Tensors whose names differ only in numbers, and in their kind of state, form a *family*. For each family, a file
records the layers, the rows and the columns that its chunks lie in.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Protocol

from keepstep.checkpoint.layout import Chunk
from keepstep.checkpoint.rows import RowIndex, Spans

# By family: [a bit mask of the layers, first row, end row, first column, end column]. Ends are exclusive.
Regions = dict[str, list[int]]

_LAYER_BITS = 1024  # layer numbers wrap around at this value, so later layers share bits
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Indexed(Protocol):
    @property
    def rows(self) -> Spans: ...

    @property
    def regions(self) -> Regions: ...


def regions_of(pieces: Iterable[Chunk]) -> Regions:
    regions: Regions = {}
    for shard in (shard for shard in pieces if shard.box.volume):
        name = shard.name.partition("/")[2]
        layer = int(number[0]) % _LAYER_BITS if (number := _NUMBER.search(name)) else 0
        (top, left, *_), (bottom, right, *_) = (*shard.box.offset, 0), (*shard.box.end, 1)
        family = _NUMBER.sub("*", name)
        was = regions.get(family, [0, top, bottom, left, right])
        regions[family] = [
            was[0] | 1 << layer,
            min(was[1], top),
            max(was[2], bottom),
            min(was[3], left),
            max(was[4], right),
        ]
    return regions


class FileIndex:
    def __init__(self, files: Sequence[Indexed]) -> None:
        self._regions = [file.regions for file in files]
        self._by_height = RowIndex([file.rows for file in files])
        self._without_regions = RowIndex([{} if file.regions else file.rows for file in files])
        self._by_family = RowIndex([{name: region[1:3] for name, region in each.items()} for each in self._regions])

    def meeting(self, rows: Spans, regions: Regions) -> list[int]:
        """The indices of the files that may overlap these rows and, unless `regions` is empty, these regions."""
        if not regions:
            return self._by_height.meeting(rows)
        numbers = set(self._without_regions.meeting(rows))
        for family, (layers, top, bottom, left, right) in regions.items():
            for number in self._by_family.meeting({family: [top, bottom]}):
                file_layers, _, _, file_left, file_right = self._regions[number][family]
                if layers & file_layers and file_left < right and left < file_right:
                    numbers.add(number)
        return sorted(numbers)
