"""Turns the URL of a run's remote tier into a local run folder, for `export` and `run.init_from`."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from keepstep.checkpoint import shared
from keepstep.errors import CorruptCheckpointError, UserError
from keepstep.launch.config import urls
from keepstep.launch.records import configs
from keepstep.launch.remote.download import RemoteRun
from keepstep.run import storage
from keepstep.run.folder import RunFolder


@contextmanager
def for_export(url: str, beside: Path, step: int | None, best: bool, count: int) -> Iterator[Path]:
    """Downloads a checkpoint, and the `count` - 1 before it, into a temporary run folder. Yields its path."""
    remote = RemoteRun(url)
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=beside, prefix=".keepstep-") as path:
        run = RunFolder(path)
        configs.write(run, config := remote.fetch_records(run))
        history = remote.history(run, config)
        if best and not (history and history[-1].best):
            raise UserError(f"{url} has no best checkpoint. checkpoint.shared.keep_best=val_loss keeps one.")
        last = remote.pick(history, history[-1].best["step"] if best else step)
        wanted = history[: history.index(last) + 1][-count:]
        if len(wanted) < count:
            raise UserError(f"--average {count} needs that many checkpoints, and {url} has {len(wanted)} up to there.")
        for entry in remote.stored:
            if entry.problem and wanted[0].step < entry.step < last.step:
                raise CorruptCheckpointError(entry.problem)
        yield [remote.fetch(run, manifest) for manifest in wanted][-1]


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "keepstep")


def parent_folder(url: str, cache: Path) -> Path:
    """The folder to which a `run.init_from` URL is downloaded. It is in the cache, which the nodes can read."""
    label = re.sub(r"[^\w.-]+", "-", urls.label(url).rstrip("/"))[-100:]
    return cache / "runs" / f"{label}-{xxhash.xxh3_64_hexdigest(url.rstrip('/').encode())[:8]}"


def fetch_parent(url: str, run: RunFolder) -> None:
    """Downloads the newest checkpoint at `url` into `run`, and deletes any later checkpoint in that folder."""
    remote = RemoteRun(url)
    if storage.exists(run.marker) and RunFolder(run.path).id != remote.store.run:
        shared.remove(run.path)
    config = remote.fetch_records(run)
    manifest = remote.pick(remote.history(run, config), None)
    remote.fetch(run, manifest)
    for entry in shared.scan(run.checkpoints, run.id):
        if entry.step > manifest.step:
            shared.remove(entry.path)
    configs.write(run, config)
