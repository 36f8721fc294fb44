"""`run.init_from`: finds the checkpoint that a new run starts from, verifies it, and links it into the run.

The new run is called a *branch*, and the run that wrote the checkpoint is its *parent*.
"""

import errno
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

from keepstep.checkpoint import manifest
from keepstep.checkpoint.manifest import Manifest
from keepstep.checkpoint.reader import Reader
from keepstep.errors import CorruptCheckpointError, UserError
from keepstep.launch.records.checkpoints import pick, wrong_sizes
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.utils.units import show_size

_READERS = 8  # files at once. Each reader holds one chunk, so this takes only a few MB on a login node.
_PROGRESS_SECONDS = 10
# A hard link fails across file systems, on another user's files, where links are unsupported, or at the link limit.
_CANNOT_LINK = (errno.EXDEV, errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)


def find(init_from: str) -> tuple[Path, Manifest]:
    path = Path(init_from)
    with _as_user_errors(init_from, "Give a run folder, or one of the folders under its checkpoints/."):
        if RunFolder(path).exists():
            path = pick(RunFolder(path), None)
        if problems := wrong_sizes(path, listing := manifest.read(path)):
            raise CorruptCheckpointError(problems[0])
    return path, listing


def verify(checkpoint: Path) -> None:
    """Checks the hash of every byte. A large checkpoint takes minutes, so this prints its progress."""
    with _as_user_errors(checkpoint, "Put back a good copy, or start a new run from another checkpoint."):
        listing = manifest.read(checkpoint)
        total = show_size(listing.bytes)
        print(f"Verifying run.init_from: {total} in {checkpoint} ...", file=sys.stderr)
        try:
            for done in _read_all(Reader.of_folder(checkpoint, listing)):
                print(f"Verified {show_size(done)} of {total} ...", file=sys.stderr)
        except CorruptCheckpointError:
            if not storage.exists(checkpoint):
                raise UserError(f"{checkpoint} was pruned while it was being verified. Launch again.") from None
            raise


def pin(checkpoint: Path, target: Path) -> None:
    """Links the files, so that the parent run may prune them while this one waits in the queue."""
    if storage.exists(target):
        shutil.rmtree(target)
    target.mkdir()
    for name in (manifest.NAME, *(file.name for file in manifest.read(checkpoint).files)):
        try:
            os.link(checkpoint / name, target / name)
        except OSError as error:
            if error.errno not in _CANNOT_LINK:  # a symbolic link would hide the error, and not survive pruning
                raise
            os.symlink(checkpoint / name, target / name)


@contextmanager
def _as_user_errors(path: str | Path, remedy: str) -> Iterator[None]:
    """Turns corruption and storage errors into UserError. `remedy` says what to do about corruption."""
    try:
        yield
    except CorruptCheckpointError as error:
        raise UserError(f"run.init_from={path} is not a good checkpoint ({error}). {remedy}") from None
    except OSError as error:
        advice = "The checkpoint may well be intact. Launch again once it can be read."
        raise UserError(f"run.init_from={path} cannot be read ({storage.reason(error)}). {advice}") from None


def _read_all(readers: list[Reader]) -> Iterator[int]:
    """Reads the files in parallel, and periodically yields the bytes read. An error or Ctrl-C stops all readers."""
    stop = threading.Event()
    counts = dict.fromkeys(readers, 0)

    def read(reader: Reader) -> None:
        for block in reader.blocks():
            counts[reader] += len(block)
            if stop.is_set():
                return

    pool = ThreadPoolExecutor(_READERS)
    try:
        pending = {pool.submit(read, reader) for reader in readers}
        while pending:
            finished, pending = wait(pending, _PROGRESS_SECONDS, FIRST_EXCEPTION)
            for future in finished:
                future.result()
            if pending:
                yield sum(counts.values())
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
