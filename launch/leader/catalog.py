"""Which step to resume from, and where each node finds its files. Pure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from trainer.checkpoint import manifest
from trainer.checkpoint.manifest import Key, Manifest
from trainer.wire import Address, Message

NEARNESS = ("memory", "local", "replica", "shared")
_REPLICAS_OFFERED = 2


class Catalog:
    def __init__(
        self, holdings: Mapping[str, Sequence[Message]], stored: Sequence[tuple[Path, Manifest]], attempt: int
    ) -> None:
        """`holdings` is what each node has in memory and on its disk, and `stored` the shared tier."""
        self._stored = {listing.key: path for path, listing in stored}
        self._held: dict[Key, dict[int, list[tuple[str, Message]]]] = defaultdict(lambda: defaultdict(list))
        parts: dict[Key, list[Manifest]] = defaultdict(list)
        for node, held in holdings.items():
            for holding in held:
                part = manifest.from_plain(holding["part"])
                if part.attempt < attempt:  # else the run folder was put back to an earlier state
                    parts[part.key].append(part)
                    self._held[part.key][part.files[0].rank].append((node, holding["place"]))
        merged = [*map(manifest.merge, parts.values()), *(listing for _, listing in stored)]
        self._whole = {listing.key: listing for listing in merged if listing.whole}

    def newest(self, unusable: Set[Key]) -> Manifest | None:
        keys = self._whole.keys() - unusable
        return self._whole[max(keys)] if keys else None

    def newest_on_disk(self, unusable: Set[Key]) -> Key | None:
        """The newest step that the local tier has all files of."""

        def whole(key: Key) -> bool:
            ranks = (self._held[key][rank] for rank in range(self._whole[key].ranks))
            return all(any(place["tier"] == "local" for _, place in places) for places in ranks)

        return max(filter(whole, self._whole.keys() - unusable), default=None)

    def slot(self, key: Key) -> int | None:
        """Where the nodes that still have this step in memory hold it. It is the same slot on all."""
        places = (place for held in self._held[key].values() for _, place in held)
        return next((place["slot"] for place in places if place["tier"] == "memory"), None)

    def source(self, listing: Manifest, node: str, ranks: range, world: int, peers: Mapping[str, Address]) -> Message:
        """What a node's workers load from. On the same layout they hear only of their own files."""
        if listing.ranks == world:
            listing = replace(listing, files=listing.files[ranks.start : ranks.stop])
        places = {}
        for file in listing.files:
            held = self._held[listing.key][file.rank]
            holders = [holder for holder, place in held if holder != node and place["tier"] == "local"]
            where = {"key": listing.key, "rank": file.rank}
            places[file.name] = [
                *(place for holder, place in held if holder == node),
                *({"node": holder, "address": peers[holder], **where} for holder in holders[:_REPLICAS_OFFERED]),
            ]
            if folder := self._stored.get(listing.key):
                places[file.name].append({"tier": "shared", "path": str(folder / file.name)})
        return {"manifest": listing.plain(), "places": places}
