"""A run's folder on a node's own disk, and the sweep of those that dead runs left."""

import fcntl
import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import xxhash

from launch import jobs
from launch.node.room import Disk
from trainer import files
from trainer.checkpoint import local
from trainer.folder import RunFolder
from trainer.wire import Message, background

_OWNER = "owner.json"
_SCAN_SECONDS = 10


class Scratch:
    """`<dir>/keepstep-<uid>/<node>/<run>`. A copy of a run folder counts as another run."""

    def __init__(self, base: str | None, node: str, run: RunFolder) -> None:
        self._run = run
        self._root = Path(os.path.expandvars(base or tempfile.gettempdir())) / f"keepstep-{os.getuid()}"
        self.path = self._root / node / xxhash.xxh3_64_hexdigest(run.id.encode() + bytes(run.path))
        self._problem = "it is not in use"

    def claim(self) -> None:
        try:
            if unset := re.search(r"\$\{?\w+\}?", str(self._root)):
                raise OSError(f"{unset[0]} is not set")
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._root.lstat().st_uid != os.getuid():
                raise OSError(f"{self._root} belongs to another user")
            self.path.mkdir(parents=True, exist_ok=True)
            fcntl.flock(os.open(self.path, os.O_RDONLY), fcntl.LOCK_SH)  # held until this process ends
            files.replace(self.path / _OWNER, json.dumps({"run": str(self._run.path), "id": self._run.id}))
        except OSError as error:
            self._problem = f"its folder cannot be used ({error})"
        else:
            self._problem = ""
            self._sweep()

    def disk(self) -> Disk:
        if self._problem:
            return Disk(problem=self._problem)
        usage, place = shutil.disk_usage(self._root), self._root.resolve()
        held = sum(part.bytes for part in local.scan(self.path))
        mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
        kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
        return Disk(usage.total, usage.free + held, kind == "tmpfs")

    def holdings(self) -> list[Message]:
        """A disk that hangs counts as empty: there are other tiers."""
        found: list[Message] = []

        def scan() -> None:
            for part in local.scan(self.path):
                path = local.path_of(self.path, part.key, part.files[0].rank)
                found.append({"part": part.plain(), "place": {"tier": "local", "path": str(path)}})

        if not self._problem:
            background(scan).join(_SCAN_SECONDS)
        return found.copy()

    def clear(self) -> None:
        if not self._problem:
            background(shutil.rmtree, self.path, True).join(_SCAN_SECONDS)

    def _sweep(self) -> None:
        """A folder is dead if no agent has it locked, and its run has no job, not even a queued one."""
        for marker in list(self._root.glob(f"*/*/{_OWNER}")):
            with suppress(OSError, ValueError, KeyError):
                fd = os.open(marker.parent, os.O_RDONLY)
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    owner = files.read_json(marker)
                    run = RunFolder(owner["run"])
                    if not (run.exists() and run.id == owner["id"] and jobs.live(run)):
                        shutil.rmtree(marker.parent)
                finally:
                    os.close(fd)
