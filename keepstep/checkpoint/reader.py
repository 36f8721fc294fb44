"""Reads one rank's checkpoint file from the nearest good copy, and verifies the hash of all that it returns."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import xxhash

from keepstep.checkpoint import layout
from keepstep.checkpoint import manifest as manifests
from keepstep.checkpoint.boxes import Box, covers
from keepstep.checkpoint.copies import Copy, PathCopy
from keepstep.checkpoint.layout import Chunk
from keepstep.checkpoint.manifest import File, Manifest
from keepstep.errors import CorruptCheckpointError
from keepstep.run import storage

_FLUSH_BYTES = 2**26


class Reader:
    """Reads a file from the first of its `copies` that is good. Raises CorruptCheckpointError if none is.

    A copy in shared storage that is unavailable does not count as bad: with a `waiter` it is waited for, and without
    one its OSError is raised. Any other copy that fails is dropped for the next.
    """

    def __init__(self, file: File, copies: Sequence[Copy], waiter: storage.Waiter | None = None) -> None:
        self.file = file
        self.tiers: set[str] = set()  # the tiers that supplied bytes
        self.problems: list[str] = []  # one message for each copy that could not be used
        self.checked: dict[Chunk, memoryview] = {}  # chunks of the snapshot in memory that `ahead` has verified
        self._copies, self._waiter = list(copies), waiter
        self._sized: set[Copy] = set()

    @classmethod
    def of_folder(cls, folder: Path, manifest: Manifest, waiter: storage.Waiter | None = None) -> list["Reader"]:
        return [cls(file, [PathCopy("shared", folder / file.name)], waiter) for file in manifest.files]

    @cached_property
    def header(self) -> bytes:
        return bytes(self._verified("the header", 0, self.file.header_bytes, self.file.header_xxh3))

    @cached_property
    def chunks(self) -> list[Chunk]:
        header = self.header
        try:
            return layout.read_header(header, self.file.bytes)
        except CorruptCheckpointError as error:
            raise CorruptCheckpointError(f"{self.file.name}: {error}") from None

    def snapshot_path(self) -> Path | None:
        """The path of the nearest good copy, if that is a snapshot in this node's memory."""
        nearest = self._copies[0] if self._copies else None
        return nearest.path if isinstance(nearest, PathCopy) and nearest.tier == "memory" else None

    def read(self, chunk: Chunk) -> bytearray:
        return self._verified(chunk.name, self.file.header_bytes + chunk.start, chunk.bytes, chunk.xxh3)

    def blocks(self) -> Iterator[bytes | bytearray]:
        """The whole file: its header, then each chunk."""
        try:
            yield self.header
            yield from map(self.read, self.chunks)
        finally:
            self.close()

    def close(self) -> None:
        for copy in self._copies:
            copy.close()

    def _verified(self, what: str, start: int, count: int, xxh3: str) -> bytearray:
        while self._copies:
            copy = self._copies[0]
            read = partial(self._read, copy, start, count)
            try:
                if self._waiter and copy.tier == "shared":
                    data = self._waiter.retry(f"reading {copy}", read)
                else:
                    data = storage.retry_briefly(read)
                if len(data) != count or xxhash.xxh3_64_hexdigest(data) != xxh3:
                    raise CorruptCheckpointError(f"the hash of {what} does not match")
            except (CorruptCheckpointError, OSError) as error:
                if copy.tier == "shared" and not isinstance(error, (CorruptCheckpointError, *storage.ABSENT)):
                    raise
                self.problems.append(f"{copy}: {storage.reason(error)}")
                self._copies.pop(0).close()
            else:
                self.tiers.add(copy.tier)
                return data
        raise CorruptCheckpointError("; ".join(self.problems) or f"{self.file.name} is in no tier")

    def _read(self, copy: Copy, start: int, count: int) -> bytearray:
        try:
            if copy not in self._sized and (size := copy.size()) != self.file.bytes:
                raise CorruptCheckpointError(f"it has {size:,} bytes, not {self.file.bytes:,}")
            self._sized.add(copy)
            return copy.read(start, count)
        except OSError:
            copy.close()  # a stale handle stays stale, so the next try opens the file again
            if copy.tier == "shared" and isinstance(copy, PathCopy):
                storage.require_mounted(copy.path.parent.parent)
            raise


def copy_to(reader: Reader, path: Path, wanted: Callable[[], bool]) -> None:
    """Copies the reader's file durably to `path`. Checks before each block that it is still `wanted`.

    The file is not emptied first. So a copy that stalled, and wakes after its retry has ended, only writes the same
    bytes again. Written pages are dropped from the page cache, which counts against the job's memory.
    """
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as out:
        flushed = 0
        for block in reader.blocks():
            if not wanted():
                raise InterruptedError("the attempt has ended")
            out.write(block)
            if out.tell() == reader.file.bytes:
                out.truncate()
            if out.tell() - flushed >= _FLUSH_BYTES or out.tell() == reader.file.bytes:
                out.flush()
                os.fsync(out.fileno())
                os.posix_fadvise(out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                flushed = out.tell()


def verify(folder: Path) -> list[str]:
    """Reads a whole checkpoint, and lists what would stop it loading. Raises OSError if its storage is unavailable."""
    try:
        manifest = manifests.read(folder)
    except CorruptCheckpointError as error:
        return [str(error)]
    return verify_files(folder, manifest, Reader.of_folder(folder, manifest))


def verify_files(folder: Path | str, manifest: Manifest, readers: Sequence[Reader]) -> list[str]:
    """Like `verify`, but reads through the given reader of each file. `folder` is used only in messages."""
    problems = []
    boxes: defaultdict[tuple[str, tuple[int, ...]], list[Box]] = defaultdict(list)
    for reader in readers:
        try:
            for _ in reader.blocks():
                pass
        except CorruptCheckpointError as error:
            problems.append(str(error))
            continue
        for chunk in reader.chunks:
            boxes[chunk.name, chunk.shape].append(chunk.box)
    if problems:
        return problems
    if sum(math.prod(shape) for _, shape in boxes) != manifest.values:
        return [f"{folder}: a tensor is missing"]
    incomplete = [name for (name, shape), found in boxes.items() if not covers(found, Box.whole(shape))]
    return [f"{folder}: a chunk of {name} is missing" for name in incomplete]
