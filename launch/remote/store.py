"""Lists, commits, verifies and prunes the checkpoints under a URL.

Each checkpoint's folder is named after a hash of its manifest, so an object is only ever overwritten with the same
bytes. The manifest is written last and deleted first: a folder without one is an unfinished upload.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from keepstep.checkpoint import manifest as manifests
from keepstep.checkpoint import reader
from keepstep.checkpoint.manifest import Manifest
from keepstep.checkpoint.reader import Reader
from keepstep.checkpoint.shared import Stored
from keepstep.errors import CorruptCheckpointError
from keepstep.launch.remote.bucket import Bucket

RECORDS = "records.tar.gz"
FOLDER = re.compile(r"step-(?P<step>\d+)-(?P<run>[0-9a-f]{8})-[0-9a-f]{8}")
_ASIDE = "aside.json"  # the manifest of a checkpoint that is set aside: out of the run, but not deleted
_READ_AHEAD = 2**25
_OUR_FILES = re.compile(rf"rank-\d+\.safetensors|{re.escape(RECORDS)}")


def folder_of(manifest: Manifest) -> Path:
    digest = xxhash.xxh3_64_hexdigest(manifest.text().encode())
    return Path("checkpoints", f"step-{manifest.step:08d}-{_tag(manifest.run)}-{digest[:8]}")


def run_of_checkpoints(bucket: Bucket) -> str | None:
    """The run id in the newest manifest that can be read."""
    for name in sorted(filter(FOLDER.fullmatch, bucket.sizes("checkpoints")), reverse=True):
        with suppress(FileNotFoundError, CorruptCheckpointError):  # the next one may be whole
            return manifests.parse(bucket.read(f"checkpoints/{name}/{manifests.NAME}"), name).run
    return None


def _tag(run: str) -> str:
    return xxhash.xxh3_64_hexdigest(run.encode())[:8]


class Store:
    """One run's checkpoints. Paths are relative to the URL."""

    def __init__(self, bucket: Bucket, run: str) -> None:
        self.bucket, self.run = bucket, run
        self._manifests: dict[Path, Manifest] = {}  # a cache, by folder

    def scan(self) -> list[Stored]:
        """The committed checkpoints, oldest first."""
        found = []
        for folder, step in self._folders():
            try:
                found.append(Stored(folder, step, self._manifest(folder)))
            except FileNotFoundError:  # it is unfinished
                pass
            except CorruptCheckpointError as error:
                found.append(Stored(folder, step, None, str(error)))
        return sorted(
            found, key=lambda s: (s.manifest.key, s.manifest.is_permanent) if s.manifest else ((0, s.step), False)
        )

    def set_aside(self, step: int) -> Manifest | None:
        """The newest checkpoint of `step` that has been set aside, as by a rewind."""
        found = []
        for folder in (folder for folder, folder_step in self._folders() if folder_step == step):
            with suppress(FileNotFoundError, CorruptCheckpointError):  # it is committed or unfinished, or damaged
                found.append(manifests.parse(self.bucket.read(f"{folder}/{_ASIDE}"), str(folder)))
        return max(found, key=lambda manifest: manifest.key, default=None)

    def has(self, folder: Path) -> bool:
        return self.bucket.entry(f"{folder}/{manifests.NAME}") is not None

    def lacking(self, manifest: Manifest) -> list[manifests.File]:
        """The files that are absent, or have the wrong size."""
        sizes = self.bucket.sizes(str(folder_of(manifest)))
        return [file for file in manifest.files if sizes.get(file.name) != file.bytes]

    def commit(self, manifest: Manifest) -> None:
        self.bucket.write(f"{folder_of(manifest)}/{manifests.NAME}", manifest.text().encode())

    def wrong_sizes(self, manifest: Manifest) -> list[str]:
        folder = f"{self.bucket.url}/{folder_of(manifest)}"
        return [f"{folder}/{file.name}: it is missing, or has the wrong size" for file in self.lacking(manifest)]

    def verify(self, manifest: Manifest) -> list[str]:
        """Reads every byte, with no copy on disk. Returns what would stop it loading."""
        folder = folder_of(manifest)
        readers = [
            Reader(file, [_ObjectCopy(self.bucket, f"{folder}/{file.name}", file.bytes)]) for file in manifest.files
        ]
        return self.wrong_sizes(manifest) or reader.verify_files(f"{self.bucket.url}/{folder}", manifest, readers)

    def withdraw(self, manifest: Manifest, sets_aside: bool = False) -> None:
        """Takes a checkpoint out of the run, by deleting its manifest. `clear` then deletes its files.

        A final checkpoint or a milestone is set aside and keeps its files, as does any other with `sets_aside`.
        """
        folder = folder_of(manifest)
        if manifest.is_permanent or sets_aside:
            self.bucket.write(f"{folder}/{_ASIDE}", manifest.text().encode())
        self.bucket.delete(f"{folder}/{manifests.NAME}")
        self._manifests.pop(folder, None)

    def clear(self, committed: Collection[Path]) -> None:
        """Deletes what has no manifest. Call it only while no upload is under way."""
        for folder, _ in self._folders():
            names = {} if folder in committed else self.bucket.sizes(str(folder))
            if folder not in committed and not names.keys() & {manifests.NAME, _ASIDE}:
                for name in filter(_OUR_FILES.fullmatch, names):
                    self.bucket.delete(f"{folder}/{name}")
                self.bucket.delete_empty_folder(str(folder))
        self.bucket.abort_uploads(self._is_ours)

    def _is_ours(self, name: str) -> bool:
        parts = name.split("/")
        match = FOLDER.fullmatch(parts[1]) if len(parts) == 3 and parts[0] == "checkpoints" else None
        return bool(match and match["run"] == _tag(self.run) and _OUR_FILES.fullmatch(parts[2]))

    def _folders(self) -> Iterator[tuple[Path, int]]:
        for name in self.bucket.sizes("checkpoints"):
            if (match := FOLDER.fullmatch(name)) and match["run"] == _tag(self.run):
                yield Path("checkpoints", name), int(match["step"])

    def _manifest(self, folder: Path) -> Manifest:
        if folder not in self._manifests:
            where = f"{self.bucket.url}/{folder}/{manifests.NAME}"
            manifest = manifests.parse(self.bucket.read(f"{folder}/{manifests.NAME}"), where)
            if folder_of(manifest) != folder:
                raise CorruptCheckpointError(f"{where}: it is another checkpoint's")
            self._manifests[folder] = manifest
        return self._manifests[folder]


class _ObjectCopy:
    """A `copies.Copy` of a file in a bucket. It reads ahead, so it suits sequential reads."""

    tier = "shared"  # so that an outage is raised, and not taken for damage

    def __init__(self, bucket: Bucket, name: str, size: int) -> None:
        self._bucket, self._name, self._size = bucket, name, size
        self._start, self._buffer = 0, b""  # most chunks are too small for a request each

    def __str__(self) -> str:
        return f"{self._bucket.url}/{self._name}"

    def size(self) -> int:
        return self._size

    def read(self, start: int, count: int) -> bytearray:
        if not self._start <= start <= self._start + len(self._buffer) - count:
            end = min(self._size, start + max(count, _READ_AHEAD))
            self._start, self._buffer = start, self._bucket.read(self._name, start, end)
        return bytearray(self._buffer[start - self._start : start - self._start + count])

    def close(self) -> None:
        self._buffer = b""
