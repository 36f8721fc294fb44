"""Stops a restarted script that has begun from scratch, before it overwrites a checkpoint of an earlier attempt."""

import io
import os
import time
import zipfile
from collections.abc import Callable
from typing import IO

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from keepstep.protocol import messages
from keepstep.protocol.client import AgentClient


class Guard:
    """An *earlier save* is a file in the format of `torch.save`, written between the script's first start and this."""

    def __init__(self, client: AgentClient, first_start: float, is_attached: Callable[[], bool]) -> None:
        self._client, self._is_attached = client, is_attached
        self._earlier = first_start, time.time()
        self._has_loaded = self._has_trained = False
        self._written: set[str] = set()  # by this attempt. A file's time may be from a clock that is behind ours.
        register_optimizer_step_pre_hook(self._note_step)

    def reading(self, path: str) -> None:
        if self._protects(path):
            self._has_loaded = True

    def writing(self, path: str, saved: object = None) -> None:
        # Before it loads its checkpoint, a script may well save its arguments or a cache again.
        if self._protects(path) and (saved is None or self._has_trained or not _holds(path, saved)):
            cause = (
                f"The script has started again without loading anything that it saved, and was about to overwrite "
                f"{path}. That file is intact. Resume with the script's own flag for that, as in "
                "script.resume_args=[--resume], or with script.may_overwrite=true to let it begin anew."
            )
            self._client.report_and_wait(messages.WorkerError(cause, is_fatal=True))
        self._written.add(path)

    def _note_step(self, *_: object) -> None:
        self._has_trained = True

    def _protects(self, path: str) -> bool:
        if self._has_loaded or self._is_attached() or path in self._written or not os.path.isfile(path):
            return False
        first_start, this_start = self._earlier
        return first_start <= os.path.getmtime(path) < this_start and _is_torch_file(path)


def _is_torch_file(path: str) -> bool:
    with io.FileIO(path) as file:  # not `open`, which is watched
        start = file.read(512)
    return start.startswith(b"PK") and b"/data.pkl" in start


def _holds(path: str, saved: object) -> bool:
    """Whether saving this object would leave the file's contents as they are."""
    torch.save(saved, buffer := io.BytesIO())
    with io.FileIO(path) as file:
        return _checksums(file) == _checksums(buffer)


def _checksums(file: IO[bytes]) -> dict[str, int]:
    """By record, without the folder and the id that torch derives from the file's name."""
    with zipfile.ZipFile(file) as archive:
        records = {entry.filename.partition("/")[2]: entry.CRC for entry in archive.infolist()}
    return {name: checksum for name, checksum in records.items() if name.startswith("data")}
