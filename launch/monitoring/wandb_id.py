"""Decides a run folder's id in Weights & Biases: a moved folder keeps it, and a copy gets its own.

A move to another file system is a copy followed by a deletion. So the only sign of a copy is that the original is
still there. To look for it, `wandb.json` records where the folder was when its id was last used.
"""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from keepstep.errors import warn
from keepstep.launch.records import jobs
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder

FILE = "wandb.json"

_LOOK_SECONDS = 10  # the original may be on stalled storage, which may be why the user is resuming a copy


@dataclass(frozen=True)
class _Owner:
    """An id, and the folder that it belongs to."""

    id: str
    folder: str
    inode: int | None


def of(run: RunFolder) -> str:
    """The run's W&B id. Writes nothing, and raises OSError if the run's storage is unavailable."""
    return _decide(run, _recorded_owner(run)).id


def record(run: RunFolder) -> str:
    """Ties the id to where the folder is now, and returns it. A launch must call this before it adds a job."""
    before = _recorded_owner(run)
    now = _decide(run, before)
    _explain(before, now)
    if files.read_json(run.path / FILE) != asdict(now):
        files.replace(run.path / FILE, json.dumps(asdict(now)))
    return now.id


def _recorded_owner(run: RunFolder) -> _Owner:
    path = run.path / FILE
    if not storage.exists(path):
        job = jobs.latest(run)  # a run of release 0.1.0 records its location only in its jobs
        if job:
            return _Owner(run.id, job.folder, job.inode)
        return _Owner(run.id, str(run.path), None)
    stored = files.read_json(path)
    if not stored.get("id"):
        raise files.Unreadable(f"{path} has no id. Put back a good copy, or delete it.")
    # A user who sets the id by hand writes only "id", so the other fields are optional.
    return _Owner(str(stored["id"]), stored.get("folder", str(run.path)), stored.get("inode"))


def _decide(run: RunFolder, before: _Owner) -> _Owner:
    here = _Owner(before.id, str(run.path), storage.retry_briefly(run.path.stat).st_ino)
    if _same_folder(before, here) or _has_left(run.id, Path(before.folder)):
        return here
    # Not random, so that a read-only copy gets the same id each time. One that is deleted and made again may get the
    # same inode, but its files are newer.
    copied_at = storage.retry_briefly(run.marker.stat).st_ctime_ns
    new_id = xxhash.xxh3_128_hexdigest(f"{before.id} {here.inode} {copied_at}".encode())
    return _Owner(new_id, here.folder, here.inode)


def _same_folder(before: _Owner, now: _Owner) -> bool:
    """Whether both are the same folder.

    A rename or another mount path keeps the inode, and a restored backup keeps the path.
    """
    return before.inode == now.inode or before.folder == now.folder


def _has_left(run_id: str, folder: Path) -> bool:
    """Whether the run is certainly gone from `folder`.

    If in doubt it returns False, which is safe: the run then gets a new id, and overwrites no curves.
    """
    try:
        marker = storage.within(_LOOK_SECONDS, lambda: files.read_json(RunFolder(folder).marker))
    except storage.ABSENT:
        return True
    except (OSError, files.Unreadable) as error:
        warn(f"cannot tell whether the run is still in {folder} ({storage.reason(error)}). Assuming so.")
        return False
    return marker.get("id") != run_id


def _explain(before: _Owner, now: _Owner) -> None:
    if now.id != before.id:
        print(
            f"Note: {now.folder} is a copy of {before.folder}, so it gets its own W&B id, {now.id}. "
            f'To go on with the original\'s instead, write {{"id": "{before.id}"}} into its {FILE}.',
            file=sys.stderr,
        )
    elif not _same_folder(before, now):
        print(
            f"Note: {before.folder} no longer holds this run, so {now.folder} keeps its W&B id. "
            f'If the original goes on elsewhere, write {{"id": "ANOTHER"}} into this folder\'s {FILE}.',
            file=sys.stderr,
        )
