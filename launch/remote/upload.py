"""Uploads shared checkpoints to the remote tier.

What to upload is found by comparing the two tiers, so a new leader needs no state from the last one.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from keepstep.checkpoint import manifest as manifests
from keepstep.checkpoint import shared
from keepstep.checkpoint.copies import PathCopy
from keepstep.checkpoint.manifest import File, Manifest
from keepstep.checkpoint.reader import Reader
from keepstep.errors import CorruptCheckpointError, UserError
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import checkpoints, claims
from keepstep.launch.remote import owner, records
from keepstep.launch.remote.bucket import Bucket
from keepstep.launch.remote.store import RECORDS, Store, folder_of
from keepstep.run import files, journal
from keepstep.run.folder import RunFolder
from keepstep.utils.units import Every, show_size

History = Sequence[tuple[Path, Manifest]]  # oldest first


class TakenOver(UserError):
    """Another copy of the run is writing to the URL, or has written newer checkpoints there."""


def due(local: History, remote: History, every: Every, seconds_since: float, wants_newest: bool) -> History:
    """The shared checkpoints to upload, newest first. `seconds_since` counts from the last upload's start. Pure."""
    if not local:
        return []
    newest, uploaded = local[-1][1], {folder_of(manifest) for _, manifest in remote}
    if every.steps:
        wants_newest |= newest.step // every.steps > (remote[-1][1].step if remote else 0) // every.steps
    elif every.seconds:
        wants_newest |= seconds_since >= every.seconds
    wanted = {newest.best.get("step"), newest.step if wants_newest or every.auto else None}
    chosen = [(path, manifest) for path, manifest in local if manifest.is_permanent or manifest.step in wanted]
    return [(path, manifest) for path, manifest in reversed(chosen) if folder_of(manifest) not in uploaded]


def send_file(bucket: Bucket, file: File, source: Path, name: str, on_progress: Callable[[], object]) -> None:
    """Uploads one file, after checking its hashes so that a damaged checkpoint never replaces a good one."""
    for _ in Reader(file, [PathCopy("shared", source)]).blocks():
        on_progress()
    bucket.upload(source, name, on_progress)


class Uploader:
    def __init__(self, run: RunFolder, config: LaunchConfig) -> None:
        self._run, self._config = run, config
        self.store = Store(Bucket(str(config.checkpoint.remote.url)), run.id)
        self._without_records: set[Path] = set()

    def remote(self) -> History:
        return shared.current(checkpoints.usable(self.store.scan(), self._run, self._config))

    def due(self, every: Every, seconds_since: float, wants_newest: bool) -> History:
        remote = self.remote()
        has_gone_back = remote[-1:] != shared.current(self.store.scan())[-1:]
        return due(
            checkpoints.kept(self._run, self._config), remote, every, seconds_since, wants_newest or has_gone_back
        )

    def require_up_to_date(self) -> None:
        """Raises TakenOver if the bucket has a newer step than this run folder knows of.

        A folder that was restored from a backup must not prune, as superseded, what the run has trained since.
        """
        run, here = self._run, checkpoints.kept(self._run, self._config)
        for _, newest in self.remote()[-1:]:
            if here and newest.key <= here[-1][1].key:
                return
            steps = [
                files.read_json(run.state).get("best_step", 0),
                *(row["step"] for row in journal.tail(run.metrics)),
            ]
            if newest.attempt > claims.latest_number(run) or newest.step > max(steps):
                url = self.store.bucket.url
                raise TakenOver(
                    f"{url} has step {newest.step}, of which {run.path} knows nothing. Go on from there with "
                    f"`keepstep resume {url} run.dir=NEW_FOLDER`, or give another checkpoint.remote.url"
                )

    def require_ownership(self) -> None:
        found = owner.read(self.store.bucket)
        if not found:
            owner.write(self.store.bucket, self._run)
        elif found != owner.Owner.of(self._run):
            raise TakenOver(f"{self.store.bucket.url} has been taken over by the run in {found.folder}")
        self.require_up_to_date()

    def upload(self, path: Path, manifest: Manifest, send: Callable[[list[File]], None]) -> bool:
        """Uploads and commits one checkpoint. `send` uploads the files that the bucket does not have yet.

        Raises CorruptCheckpointError if the source is damaged. Returns False if the step was saved again meanwhile. The
        new checkpoint is then due.
        """
        try:
            send(self.store.lacking(manifest))
        except CorruptCheckpointError:
            if manifests.read(path) == manifest:
                raise
        if manifests.read(path) != manifest:
            return False
        if self.store.lacking(manifest):
            raise OSError(f"the leader does not find the files that the nodes uploaded to {self.store.bucket.url}")
        records.upload(self._run, self.store.bucket, folder_of(manifest))
        self.require_ownership()
        self.store.commit(manifest)
        is_kept = any(each == manifest for _, each in checkpoints.kept(self._run, self._config))
        if is_kept and all(each != manifest for _, each in self.remote()):  # it would be pruned, and due again
            raise TakenOver(f"{self.store.bucket.url} has checkpoints of this run that supersede step {manifest.step}")
        return True

    def prune(self) -> None:
        self.require_ownership()
        stored, history = self.store.scan(), self.remote()
        kept = shared.to_keep(history, self._config.checkpoint.remote.keep)
        self._thin_out_records([folder for folder, _ in history if folder in kept])
        furthest = shared.furthest_abandoned(stored, self._config.abandons)
        for entry in stored:
            if entry.manifest and entry.path not in kept:
                self.store.withdraw(entry.manifest, sets_aside=entry is furthest)
        self.store.clear(kept)

    def _thin_out_records(self, folders: Sequence[Path]) -> None:
        """Deletes all archives of records but the newest two. The second is read only if the newest is damaged."""
        bucket = self.store.bucket
        for newest in folders[-1:]:
            # The run was rewound to a checkpoint whose records were deleted.
            if not bucket.entry(f"{newest}/{RECORDS}"):
                records.upload(self._run, bucket, newest)
                self._without_records.discard(newest)
        for folder in set(folders[:-2]) - self._without_records:
            bucket.delete(f"{folder}/{RECORDS}")
            self._without_records.add(folder)

    def renew_records(self) -> None:
        """Uploads the newest checkpoint's records again, so that they include how the run has ended."""
        self.require_ownership()
        for folder, _ in self.remote()[-1:]:
            records.upload(self._run, self.store.bucket, folder)


def catch_up(run: RunFolder, config: LaunchConfig) -> None:
    """Uploads, from this machine, the checkpoints of a finished run that the remote tier lacks."""
    uploader = Uploader(run, config)
    bucket = uploader.store.bucket

    def send(path: Path, manifest: Manifest, lacking: list[File]) -> None:
        for file in lacking:
            send_file(bucket, file, path / file.name, f"{folder_of(manifest)}/{file.name}", lambda: None)

    run.make()
    owner.write(bucket, run)
    if missing := uploader.due(Every(), 0, wants_newest=True):
        for path, manifest in missing:
            print(f"Uploading step {manifest.step} ({show_size(manifest.bytes)}) to {bucket.url} ...", file=sys.stderr)
            uploader.upload(path, manifest, partial(send, path, manifest))
        uploader.prune()
