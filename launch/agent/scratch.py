"""A run's folder on a node's own disk, which holds the local tier. Also deletes the folders of dead runs."""

import fcntl
import json
import logging
import os
import re
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import xxhash

from keepstep.checkpoint import local
from keepstep.launch.agent.capacity import Disk
from keepstep.launch.schedulers import liveness
from keepstep.run import files, storage
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.utils import threads

log = logging.getLogger(__name__)

_OWNER = "owner.json"
_SCAN_SECONDS = 10
_NETWORK_FILE_SYSTEMS = re.compile(r"(fuse\.)?(nfs4?|lustre|gpfs|beegfs|ceph.*|cifs|smb3|wekafs|panfs|glusterfs|daos)")


class Scratch:
    """The folder `<dir>/keepstep-<uid>/<node>/<run>`. A copy of a run folder counts as another run."""

    def __init__(self, base: str | None, node: str, run: RunFolder, launch: str = "") -> None:
        """`launch` is an id that is shared by the nodes that were started together, and by no others."""
        self._run, self._node, self._launch, self._chosen = run, node, launch, base is not None
        self._root = Path(os.path.expandvars(base or tempfile.gettempdir())) / f"keepstep-{os.getuid()}"
        self.path = self._root / node / xxhash.xxh3_64_hexdigest(run.id.encode() + bytes(run.path))
        self._problem = "it is not in use"
        # This agent has locked the folder, so it can be read even if the disk is too full to write to.
        self._is_ours = False
        self.warning = ""  # set by `disk`

    def claim(self) -> None:
        try:
            storage.within(_SCAN_SECONDS, self._claim)
        except OSError as error:
            self._problem = f"its folder cannot be used ({error})"
        else:
            self._problem = ""
            threads.background(self._sweep).join(_SCAN_SECONDS)  # it reads other runs' folders, which may stall

    def disk(self) -> Disk:
        """The size and kind of the disk. Call it once all nodes have claimed their folders, to see if it is shared."""
        if self._problem:
            return Disk(problem=self._problem)
        try:
            return storage.within(_SCAN_SECONDS, self._measure)
        except OSError as error:
            return Disk(problem=f"its folder cannot be used ({error})")

    def held_files(self) -> list[JsonDict]:
        """The checkpoint files on this disk. A disk that hangs counts as empty, since there are other tiers."""
        found: list[JsonDict] = []

        def scan() -> None:
            for part in local.scan(self.path):
                path = local.path_of(self.path, part.key, part.files[0].rank)
                found.append({"part": part.plain(), "place": {"tier": "local", "path": str(path)}})

        if self._is_ours:
            threads.background(scan).join(_SCAN_SECONDS)
        return found.copy()

    def clear(self) -> None:
        if self._is_ours:
            threads.background(shutil.rmtree, self.path, True).join(_SCAN_SECONDS)

    def _claim(self) -> None:
        if unset := re.search(r"\$\{?\w+\}?", str(self._root)):
            raise OSError(f"{unset[0]} is not set")
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._root.lstat().st_uid != os.getuid():
            raise OSError(f"{self._root} belongs to another user")
        self.path.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(self.path, os.O_RDONLY), fcntl.LOCK_SH)  # held until this process ends
        self._is_ours = True
        owner = {"run": str(self._run.path), "id": self._run.id, "host": socket.gethostname(), "launch": self._launch}
        files.replace(self.path / _OWNER, json.dumps(owner))

    def _measure(self) -> Disk:
        usage, place = shutil.disk_usage(self._root), self._root.resolve()
        mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
        kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
        if _NETWORK_FILE_SYSTEMS.fullmatch(kind) or self._seen_by_another_host():
            if not self._chosen:
                return Disk(problem=f"{self._root.parent}, the node's $TMPDIR or /tmp, is shared between nodes")
            self.warning = (
                f"checkpoint.local.dir={self._root.parent} is shared between nodes. The local tier loads that "
                "storage, and is out when it is. Point it at each node's own disk."
            )
        held = sum(part.bytes for part in local.scan(self.path))
        return Disk(usage.total, usage.free + held, kind == "tmpfs")

    def _seen_by_another_host(self) -> bool:
        for node in storage.names(self._root):
            with suppress(NotADirectoryError, files.Unreadable):  # not one of ours
                owner = files.read_json(self._root / node / self.path.name / _OWNER)
                if owner.get("launch") == self._launch and owner["host"] != socket.gethostname():
                    return True
        return False

    def _is_this_hosts(self, marker: Path, owner: JsonDict) -> bool:
        """Whether this host may clean up the folder of `marker`. On a shared disk, each node cleans up only its own.

        The node's name is compared too, because older releases recorded no host.
        """
        return marker.parent.parent.name == self._node or owner.get("host") == socket.gethostname()

    def _sweep(self) -> None:
        """Deletes the folders of dead runs.

        A folder is dead if no agent has it locked, and its run has no job, not even a queued one. A folder is kept if
        storage fails while it is being checked.
        """
        for marker in list(self._root.glob(f"*/*/{_OWNER}")):
            try:
                self._delete_if_dead(marker)
            except BlockingIOError:  # an agent has it locked
                pass
            except (OSError, ValueError, KeyError) as error:
                log.info("Leaving %s, since it cannot be judged: %r", marker.parent, error)

    def _delete_if_dead(self, marker: Path) -> None:
        fd = os.open(marker.parent, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            owner = files.read_json(marker)
            if self._is_this_hosts(marker, owner):
                run = RunFolder(owner["run"])
                if not (run.exists() and run.id == owner["id"] and liveness.live(run)):
                    log.info("Deleting %s, since its run %s has no job.", marker.parent, run.path)
                    shutil.rmtree(marker.parent)
        finally:
            os.close(fd)
