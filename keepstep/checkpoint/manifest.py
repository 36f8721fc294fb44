"""A checkpoint's manifest: its step, its settings and its files.

Hashes form a chain that covers every byte. The manifest carries its own hash and that of each file's header, and a
header carries the hash of each chunk.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from keepstep.checkpoint.regions import Regions
from keepstep.checkpoint.rows import Spans
from keepstep.errors import CorruptCheckpointError
from keepstep.run import storage

FORMAT = 1  # the built-in trainer's tensors
OBJECTS_FORMAT = 2  # the objects that a script has attached
NAME = "manifest.json"
MAX_BYTES = 2**26
MAX_HEADER_BYTES = 10**8  # safetensors' own limit

Key = tuple[int, int]  # attempt, step. The larger key is the newer, even after a rollback to a lower step.


def file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


@dataclass(frozen=True)
class File:
    name: str
    rank: int
    bytes: int
    header_bytes: int
    header_xxh3: str
    rows: Spans
    regions: Regions = field(default_factory=dict)  # set only if `rows` alone would match too many files

    def plain(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "regions" or value}


@dataclass(frozen=True)
class Manifest:
    """Describes a checkpoint. In the memory and local tiers it lists only one node's files, and is called a *part*."""

    run: str
    attempt: int
    step: int
    samples: int  # taken from the data so far
    updates: int  # Adam's step count
    final: bool
    ranks: int
    values: int  # the number of elements in all tensors together
    settings: dict[str, Any]  # the config keys that affect the training result
    files: tuple[File, ...]
    milestone: bool = False
    format: int = FORMAT
    loop: dict[str, Any] = field(default_factory=dict)  # see `Progress`. Only rank 0's part needs to have it.

    @property
    def key(self) -> Key:
        return self.attempt, self.step

    @property
    def is_permanent(self) -> bool:
        return self.final or self.milestone

    @property
    def best(self) -> dict[str, Any]:
        """The `metric`, `value` and `step` of the best checkpoint so far. Empty unless the run tracks its best one."""
        return dict(self.loop.get("best", {}))

    @property
    def trusted_step(self) -> int:
        """The last step that a replay has shown to be free of silent corruption.

        Without replays, the checkpoint's own step.
        """
        return int(self.loop.get("trusted", self.step))

    @property
    def whole(self) -> bool:
        return len(self.files) == self.ranks

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)

    def plain(self) -> dict[str, Any]:
        return {"format": self.format, **vars(self), "files": [file.plain() for file in self.files]}

    def text(self) -> str:
        plain = self.plain()
        return json.dumps(plain | {"xxh3": _checksum(plain)}) + "\n"


def merge(parts: Sequence[Manifest]) -> Manifest:
    files = {file.rank: file for part in parts for file in part.files}
    loop = next((part.loop for part in parts if part.loop), {})
    return replace(parts[0], files=tuple(files[rank] for rank in sorted(files)), loop=loop)


def read(folder: Path) -> Manifest:
    manifest = read_part(folder / NAME)
    if not manifest.whole:
        raise CorruptCheckpointError(f"{folder / NAME} lists {len(manifest.files)} files for {manifest.ranks} ranks")
    return manifest


def read_part(path: Path) -> Manifest:
    """Reads a manifest. Raises CorruptCheckpointError if it is absent or corrupt, and OSError if it is unavailable."""
    try:
        if not 0 < storage.retry_briefly(path.stat).st_size <= MAX_BYTES:
            raise CorruptCheckpointError(
                f"{path}: not a valid manifest (it is empty, or larger than {MAX_BYTES:,} bytes)"
            )
        return parse(storage.retry_briefly(path.read_bytes), str(path))
    except storage.ABSENT as error:
        raise CorruptCheckpointError(f"{path}: {error.strerror}") from None


def parse(text: bytes, where: str) -> Manifest:
    try:
        plain = json.loads(text)
        if not isinstance(plain, dict) or plain.pop("xxh3", None) != _checksum(plain):
            raise ValueError("its hash does not match")
        return from_plain(plain)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CorruptCheckpointError(f"{where}: not a valid manifest ({error})") from None


def from_plain(plain: dict[str, Any]) -> Manifest:
    if plain["format"] not in (FORMAT, OBJECTS_FORMAT):
        raise ValueError(f"it has format {plain['format']!r}, which needs a newer release of keepstep")
    ranks = _bounded_int(plain, "ranks", 1, 2**20)
    files = tuple(sorted((_parse_file(entry, ranks) for entry in plain["files"]), key=lambda file: file.rank))
    if len({file.rank for file in files}) != len(files):
        raise ValueError("it lists a file twice")
    counters = {name: _bounded_int(plain, name, 0, 2**62) for name in ("attempt", "step", "samples", "updates")}
    return Manifest(
        run=str(plain["run"]),
        final=bool(plain["final"]),
        milestone=bool(plain["milestone"]),
        ranks=ranks,
        values=_bounded_int(plain, "values", 1, 2**52),
        settings=dict(plain["settings"]),
        files=files,
        format=plain["format"],
        loop=dict(plain.get("loop", {})),
        **counters,
    )


def _parse_file(entry: dict[str, Any], ranks: int) -> File:
    rank, size = _bounded_int(entry, "rank", 0, ranks - 1), _bounded_int(entry, "bytes", 8, 2**44)
    if entry["name"] != file_name(rank):
        raise ValueError(f"the file of rank {rank} must be called {file_name(rank)}")
    rows = dict(entry["rows"])
    if not all(isinstance(span, list) and list(map(type, span)) == [int, int] for span in rows.values()):
        raise ValueError("rows must be pairs of numbers")
    regions = dict(entry.get("regions", {}))
    if not all(isinstance(region, list) and list(map(type, region)) == [int] * 5 for region in regions.values()):
        raise ValueError("regions must be five numbers each")
    header_bytes = _bounded_int(entry, "header_bytes", 8, min(size, MAX_HEADER_BYTES))
    return File(file_name(rank), rank, size, header_bytes, str(entry["header_xxh3"]), rows, regions)


def _bounded_int(entry: dict[str, Any], name: str, least: int, most: int) -> int:
    value = entry[name]
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be between {least} and {most}")
    return value


def _checksum(plain: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(plain, sort_keys=True).encode())
