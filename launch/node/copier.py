"""Copies snapshots to the lower tiers, and serves this node's local tier to its peers.

It is a process of its own, so that neither slow storage nor a replica ever holds up a worker or the agent.
"""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from launch import processes
from trainer import wire
from trainer.checkpoint import copies, local, manifest, shared
from trainer.checkpoint.reader import Reader, copy_to
from trainer.errors import Damage
from trainer.folder import RunFolder
from trainer.wire import Channel, Message

_VISIBLE_SECONDS = 60  # NFS may remember for this long that a folder did not exist


def main(fd: str, run_dir: str, scratch: str, listener: str) -> None:
    Copier(processes.helper_channel(fd), RunFolder(run_dir), Path(scratch)).serve(int(listener))


class Copier:
    def __init__(self, agent: Channel, run: RunFolder, scratch: Path) -> None:
        self._agent, self._run, self._scratch, self._secret = agent, run, scratch, run.secret()
        self._queues = {tier: ThreadPoolExecutor(1) for tier in ("local", "shared")}  # neither stalls the other
        self._ended = 0  # the last attempt that has

    def serve(self, listener: int) -> None:
        answer = partial(copies.answer_peer, path_of=partial(local.path_of, self._scratch))
        wire.serve(socket.socket(fileno=listener), self._secret, answer)
        for order in self._agent:
            if order["kind"] == "halt":
                self._ended = max(self._ended, order["attempt"])
            elif order["kind"] == "copy":
                self._queues[order["tier"]].submit(self._copy_all, order)
            else:
                self._queues["local"].submit(self._prune, order)
        os._exit(0)

    def _copy_all(self, order: Message) -> None:
        error = None
        try:
            with ThreadPoolExecutor(len(order["files"])) as pool:
                list(pool.map(partial(self._copy, order["tier"], order["attempt"]), order["files"]))
        except (OSError, Damage) as failure:
            error = getattr(failure, "strerror", None) or str(failure)
        except Exception as bug:  # the leader waits for an answer whatever happens
            error = repr(bug)
        self._agent.offer("reply", id=order["id"], error=error)

    def _copy(self, tier: str, attempt: int, item: Message) -> None:
        part = manifest.from_plain(item["part"])
        (file,) = part.files

        def wanted() -> bool:
            return attempt > self._ended

        if tier == "local":
            folder = local.folder(self._scratch, part.key)
            folder.mkdir(parents=True, exist_ok=True)
        else:
            folder = shared.staging(self._run.checkpoints, (attempt, part.step))  # the leader has made it
            deadline = time.monotonic() + _VISIBLE_SECONDS
            while wanted() and not folder.is_dir() and time.monotonic() < deadline:
                time.sleep(0.1)
        copy_to(Reader(file, [copies.find(item["place"], self._secret)]), folder / file.name, wanted)
        if tier == "local":
            local.commit(self._scratch, part)

    def _prune(self, order: Message) -> None:
        first, last, keep = (tuple(order.get(name) or ()) for name in ("since", "through", "keep"))
        with suppress(OSError):
            local.prune(self._scratch, lambda key: first <= key <= last and key != keep)
