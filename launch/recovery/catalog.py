"""Lists the checkpoints in all tiers, to choose the step to resume from and where each rank reads it. Pure."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from keepstep.checkpoint import manifest
from keepstep.checkpoint.manifest import Key, Manifest
from keepstep.checkpoint.regions import FileIndex, Regions
from keepstep.checkpoint.rows import Spans
from keepstep.protocol.channel import Address
from keepstep.run.files import JsonDict

NEARNESS = ("memory", "local", "replica", "shared")
_REPLICAS_OFFERED = 2


class Catalog:
    def __init__(
        self, holdings: Mapping[str, Sequence[JsonDict]], stored: Sequence[tuple[Path, Manifest]], attempt: int
    ) -> None:
        """`holdings` is what each node has in memory and on its disk, and `stored` the shared tier."""
        self._stored = {listing.key: path for path, listing in stored}
        self._held: dict[Key, dict[int, list[tuple[str, JsonDict]]]] = defaultdict(lambda: defaultdict(list))
        parts: dict[Key, list[Manifest]] = defaultdict(list)
        for node, held in holdings.items():
            for holding in held:
                part = manifest.from_plain(holding["part"])
                if part.attempt < attempt:  # else the run folder was put back to an earlier state
                    parts[part.key].append(part)
                    self._held[part.key][part.files[0].rank].append((node, holding["place"]))
        merged = [*map(manifest.merge, parts.values()), *(listing for _, listing in stored)]
        self._whole = {listing.key: listing for listing in merged if listing.whole}
        self._indexes: dict[Key, FileIndex] = {}

    def newest(self, unusable: Set[Key], before: float = math.inf) -> Manifest | None:
        keys = [key for key in self._whole.keys() - unusable if key[1] < before]
        return self._whole[max(keys)] if keys else None

    def one_copy(self, key: Key) -> list[tuple[str, JsonDict, JsonDict]]:
        """For each file of a step that the nodes hold: a node, the file's part of the manifest, and its place."""
        listing = self._whole[key]
        found = ((*self._held[key][file.rank][0], file) for file in listing.files)
        return [(node, replace(listing, files=(file,)).plain(), place) for node, place, file in found]

    def best_on_disk(self, unusable: Set[Key]) -> Key | None:
        """The step for the local tier to keep: the newest that has all its replicas, or else all its files."""

        def copies(key: Key) -> int:
            ranks = (self._held[key][rank] for rank in range(self._whole[key].ranks))
            return min(2, *(sum(place["tier"] == "local" for _, place in places) for places in ranks))

        return max(filter(copies, self._whole.keys() - unusable), key=lambda key: (copies(key), key), default=None)

    def slot(self, key: Key) -> int | None:
        """Where the nodes that still have this step in memory hold it. It is the same slot on all."""
        places = (place for held in self._held[key].values() for _, place in held)
        return next((place["slot"] for place in places if place["tier"] == "memory"), None)

    def source(
        self,
        key: Key,
        node: str,
        rows: Spans | None,
        peers: Mapping[str, Address],
        own: int | None = None,
        regions: Regions | None = None,
    ) -> JsonDict:
        """The files that may hold a worker's rows, each with its places, nearest first.

        If the file of rank `own` has exactly these rows, that is the only one.
        """
        listing, places = self._whole[key], {}
        if key not in self._indexes:
            self._indexes[key] = FileIndex(listing.files)
        if rows is None:  # a rank that the checkpoint lacks takes another's
            ranks = [(own or 0) % listing.ranks]
        elif own is not None and own < listing.ranks and listing.files[own].rows == rows:
            ranks = [own]
        else:
            ranks = self._indexes[key].meeting(rows, regions or {})
        files = tuple(listing.files[rank] for rank in ranks)
        for file in files:
            held = self._held[key][file.rank]
            holders = [holder for holder, place in held if holder != node and place["tier"] == "local"]
            where = {"key": key, "rank": file.rank}
            places[file.name] = [
                *(place for holder, place in held if holder == node),
                *({"node": holder, "address": peers[holder], **where} for holder in holders[:_REPLICAS_OFFERED]),
            ]
            if folder := self._stored.get(key):
                places[file.name].append({"tier": "shared", "path": str(folder / file.name)})
        return {"manifest": replace(listing, files=files).plain(), "places": places}
