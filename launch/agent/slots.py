"""The memory tier: the slots that the agent holds for its workers, and what is in them.

A slot is a memfd. It has no name, so nothing is left however the agent ends. Workers and the copier open it
through /proc.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

from keepstep.run import storage
from keepstep.run.files import JsonDict

_OPEN_SECONDS = 30


class Slots:
    def __init__(self) -> None:
        self.sizes: list[int] = []  # by local rank
        self.on_disk = False
        self._fds: list[list[int]] = []
        self._contents: dict[tuple[int, int], JsonDict] = {}

    def allocate(self, sizes: list[int], count: int, fallback: Path) -> None:
        """Creates `count` empty slots for each rank, whose pages the workers allocate.

        With a `count` of 0, each rank instead gets one unnamed temporary file in the folder `fallback`.
        """
        self.release()
        self.sizes, self.on_disk = sizes, not count
        for _ in sizes:
            if count:
                self._fds.append([os.memfd_create("keepstep-snapshot") for _ in range(count)])
            else:
                self._fds.append([storage.within(_OPEN_SECONDS, partial(_nameless_file, fallback))])

    def release(self) -> None:
        for fds in self._fds:
            for fd in fds:
                os.close(fd)
        self.sizes, self._fds, self._contents = [], [], {}

    def paths(self, local_rank: int) -> list[str]:
        return [f"/proc/{os.getpid()}/fd/{fd}" for fd in self._fds[local_rank]]

    def clear(self, local_rank: int, slot: int) -> None:
        self._contents.pop((local_rank, slot), None)

    def fill(self, local_rank: int, slot: int, part: JsonDict) -> JsonDict:
        place = {"tier": "memory", "path": self.paths(local_rank)[slot], "slot": slot}
        self._contents[local_rank, slot] = {"part": part, "place": place}
        return self._contents[local_rank, slot]

    def held_files(self) -> list[JsonDict]:
        return list(self._contents.values())


def _nameless_file(folder: Path) -> int:
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())
