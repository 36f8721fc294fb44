"""Lists the checkpoints in all tiers, to choose the step to resume from and where each rank reads it. Pure."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from keepstep.checkpoint import copies
from keepstep.checkpoint import manifest as manifests
from keepstep.checkpoint.manifest import Key, Manifest
from keepstep.checkpoint.regions import FileIndex, Regions
from keepstep.checkpoint.rows import Spans
from keepstep.protocol.channel import Address
from keepstep.run.files import JsonDict

NEARNESS = ("memory", "peer", "local", "replica", "shared")


class Catalog:
    def __init__(self, held_files: Mapping[str, Sequence[JsonDict]], attempt: int) -> None:
        """`held_files` lists each node's files in memory and on its disk."""
        self._stored: dict[Key, Path] = {}
        self._held: dict[Key, dict[int, list[tuple[str, JsonDict]]]] = defaultdict(lambda: defaultdict(list))
        # Manifest parts by key and rank. They stay plain JSON, since few are ever needed.
        self._parts: dict[Key, dict[int, JsonDict]] = defaultdict(dict)
        is_final = _finality([held_file["part"] for held in held_files.values() for held_file in held])
        for node, held in held_files.items():
            for held_file in held:
                part = held_file["part"]
                if part["final"] != is_final[part["attempt"], part["step"]]:
                    continue
                # A later one is left over from before the run folder was restored to an earlier state.
                if part["attempt"] < attempt:
                    key, rank = (part["attempt"], part["step"]), part["files"][0]["rank"]
                    self._parts[key][rank] = part
                    self._held[key][rank].append((node, held_file["place"]))
        ranks = {key: parts[0]["ranks"] for key, parts in self._parts.items() if 0 in parts}
        # The checkpoints of which every rank's file exists, each with its number of ranks.
        self._whole = {key: count for key, count in ranks.items() if len(self._parts[key]) == count}
        self._manifests: dict[Key, Manifest] = {}
        self._indexes: dict[Key, FileIndex] = {}

    def add_stored(self, stored: Sequence[tuple[Path, Manifest]]) -> None:
        """Adds the shared tier's checkpoints."""
        self._stored |= {manifest.key: path for path, manifest in stored}
        self._manifests |= {manifest.key: manifest for _, manifest in stored if manifest.whole}
        self._whole |= {manifest.key: manifest.ranks for _, manifest in stored if manifest.whole}

    def newest(self, unusable: Set[Key], before: float = math.inf) -> Manifest | None:
        keys = [key for key in self._whole.keys() - unusable if key[1] < before]
        return self._manifest(max(keys)) if keys else None

    def one_copy(self, key: Key) -> list[tuple[str, JsonDict, JsonDict]]:
        """Picks one copy of each file of a checkpoint. Returns its node, its part of the manifest, and its place."""
        manifest = self._manifest(key)
        found = ((*self._held[key][file.rank][0], file) for file in manifest.files)
        return [(node, replace(manifest, files=(file,)).plain(), place) for node, place, file in found]

    def best_on_disk(self, unusable: Set[Key]) -> Key | None:
        """The checkpoint for the local tier to keep: the newest with each file on two disks, or else on one."""

        def count(key: Key) -> int:
            ranks = (self._held[key][rank] for rank in range(self._whole[key]))
            return min(2, *(sum(place["tier"] == "local" for _, place in places) for places in ranks))

        return max(filter(count, self._whole.keys() - unusable), key=lambda key: (count(key), key), default=None)

    def is_in(self, key: Key, *tiers: str) -> bool:
        """Whether every file of the checkpoint is on some node, in one of `tiers`."""
        ranks = (self._held[key][rank] for rank in range(self._whole[key]))
        return all(any(place["tier"] in tiers for _, place in places) for places in ranks)

    def best_replicated(self, resumed: Key, unusable: Set[Key]) -> Key:
        """The checkpoint for the peer tier to keep: the newest that would survive a node's loss, or else `resumed`."""
        keys = (key for key in self._whole.keys() - unusable if key <= resumed)
        return max((key for key in keys if self.is_in(key, "memory") and self.is_in(key, "peer")), default=resumed)

    def slot(self, key: Key) -> int | None:
        """The slot that holds this checkpoint, on the nodes that still have it in memory.

        It is the same on all of them.
        """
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

        If the file of rank `own` has exactly these rows, only that file is returned.
        """
        manifest, places = self._manifest(key), {}
        if key not in self._indexes:
            self._indexes[key] = FileIndex(manifest.files)
        if rows is None:  # a rank that has no file in the checkpoint reads another rank's
            ranks = [(own or 0) % manifest.ranks]
        elif own is not None and own < manifest.ranks and manifest.files[own].rows == rows:
            ranks = [own]
        else:
            ranks = self._indexes[key].meeting(rows, regions or {})
        files = tuple(manifest.files[rank] for rank in ranks)
        for file in files:
            held = sorted(self._held[key][file.rank], key=lambda found: NEARNESS.index(found[1]["tier"]))
            places[file.name] = [place for holder, place in held if holder == node]
            places[file.name] += (
                copies.remote(place, holder, peers[holder], key, file.rank) for holder, place in held if holder != node
            )
            if folder := self._stored.get(key):
                places[file.name].append({"tier": "shared", "path": str(folder / file.name)})
        return {"manifest": replace(manifest, files=files).plain(), "places": places}

    def _manifest(self, key: Key) -> Manifest:
        if key not in self._manifests:
            parts = self._parts[key]
            files = [part["files"][0] for part in parts.values()]
            self._manifests[key] = manifests.from_plain(parts[0] | {"files": files})  # only rank 0's has the `loop`
        return self._manifests[key]


def _finality(parts: Sequence[JsonDict]) -> dict[Key, bool]:
    """By key, whether to take the final snapshots. A script's last step may have an ordinary one too, which differs."""
    ordinary = {(part["attempt"], part["step"]): part["ranks"] for part in parts if not part["final"]}
    finals = {(part["attempt"], part["step"], part["files"][0]["rank"]) for part in parts if part["final"]}
    counts = Counter((attempt, step) for attempt, step, _ in finals)
    return {key: counts[key] >= ordinary.get(key, 0) for key in counts.keys() | ordinary.keys()}
