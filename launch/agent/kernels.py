"""Keeps the run's compiled kernels in this node's memory, so that no restart waits for storage to get them."""

import logging
import os
import time
from pathlib import Path

from keepstep.run import storage
from keepstep.utils import threads

log = logging.getLogger(__name__)

_LOOK_SECONDS = 30


class KernelCopies:
    def __init__(self, folder: Path, is_wanted: bool) -> None:
        self._folder = folder
        self._copies: dict[str, tuple[int, int]] = {}  # by name: the original's mtime, and the copy's descriptor
        if is_wanted:
            threads.restarting(self._keep_fetching)

    def paths(self) -> dict[str, str]:
        """The paths at which workers can open the copies, by file name."""
        return {name: f"/proc/{os.getpid()}/fd/{fd}" for name, (_, fd) in self._copies.copy().items()}

    def _keep_fetching(self) -> None:
        while True:
            try:
                for name in storage.names(self._folder):
                    if name.endswith(".bin"):
                        self._fetch(self._folder / name)
            except OSError as error:
                log.info("The compiled kernels could not be fetched: %s.", storage.reason(error))
            time.sleep(_LOOK_SECONDS)

    def _fetch(self, path: Path) -> None:
        written, cached = path.stat().st_mtime_ns, self._copies.get(path.name)
        if cached and cached[0] == written:
            return
        with open(os.memfd_create("keepstep-kernels"), "wb") as copy:
            copy.write(path.read_bytes())
            copy.flush()
            # A newer copy reuses the older one's descriptor number, since a worker may already have that path.
            fd = os.dup2(copy.fileno(), cached[1], inheritable=False) if cached else os.dup(copy.fileno())
        self._copies[path.name] = written, fd
        log.info("Fetched the compiled kernels %s.", path.name)
