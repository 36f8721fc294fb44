"""An index of which checkpoint files may hold a rank's values, so that a load need not open the others.

For each tensor height (size of dimension 0), a file records the range of rows that its chunks lie in. Models have few
distinct heights, so this fits in the manifest.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence

from keepstep.checkpoint.layout import Chunk

Spans = dict[str, list[int]]  # by tensor height: [first row, end row]. The end is exclusive.


def row_spans(pieces: Iterable[Chunk]) -> Spans:
    spans: Spans = {}
    for shard in pieces:
        if shard.box.volume:
            first, end = shard.box.offset[0], shard.box.offset[0] + shard.box.size[0]
            span = spans.setdefault(str(shard.shape[0]), [first, end])
            span[:] = min(span[0], first), max(span[1], end)
    return spans


class RowIndex:
    def __init__(self, files: Sequence[Spans]) -> None:
        self._spans: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)
        self._longest: defaultdict[str, int] = defaultdict(int)
        for number, spans in enumerate(files):
            for height, (first, end) in spans.items():
                self._spans[height].append((first, end, number))
                self._longest[height] = max(self._longest[height], end - first)
        for found in self._spans.values():
            found.sort()

    def meeting(self, wanted: Spans) -> list[int]:
        """The indices of the files that share a row with `wanted`."""
        numbers = set()
        for height, (first, end) in wanted.items():
            spans = self._spans[height]
            low, high = (bisect.bisect(spans, (row,)) for row in (first - self._longest[height], end))
            numbers |= {number for _, file_end, number in spans[low:high] if file_end > first}
        return sorted(numbers)
