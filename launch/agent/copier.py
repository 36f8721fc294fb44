"""Copies snapshots to the lower tiers, holds another node's replicas, and serves this node's files to its peers.

It is a process of its own, so that neither slow storage nor a replica ever holds up a worker or the agent.
"""

import errno
import logging
import os
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from pathlib import Path

from keepstep import faults
from keepstep.checkpoint import copies, local, manifest, shared
from keepstep.checkpoint.manifest import Key
from keepstep.checkpoint.reader import Reader, copy_to
from keepstep.errors import CorruptCheckpointError
from keepstep.launch import processes
from keepstep.launch.agent import replicas
from keepstep.launch.records import agent_log
from keepstep.launch.remote import upload
from keepstep.launch.remote.bucket import Bucket
from keepstep.protocol import channel, messages
from keepstep.protocol.channel import Channel
from keepstep.run import storage
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.utils import clock

log = logging.getLogger(__name__)

_VISIBLE_SECONDS = 60  # NFS may remember for this long that a folder did not exist
# In multiples of the node timeout: how long a copier may be silent before it counts as frozen, and how long a copy may
# make no progress before it counts as stalled.
SILENT_TIMEOUTS = 3
_STALL_TIMEOUTS = 6
_MOST_DOUBLINGS = 3  # the stall deadline doubles after each stall, so that storage that is only slow gets its saves
_MOST_STALLED = 64  # the most stalled threads that a tier may leave behind


def main(fd: str, run_dir: str, scratch: str, listener: str, node_timeout: str) -> None:
    agent, run = processes.helper_channel(fd), RunFolder(run_dir)
    agent_log.install(_ToAgent(agent))
    storage.Waiter().retry("reading the secret", run.secret)
    Copier(agent, run, Path(scratch), float(node_timeout)).serve(int(listener))


_bucket = cache(Bucket)


class _ToAgent(logging.Handler):
    """The copier's lines go into its agent's log."""

    def __init__(self, agent: Channel) -> None:
        super().__init__()
        self._agent = agent

    def emit(self, record: logging.LogRecord) -> None:
        self._agent.try_post(messages.LogLine(record.levelno, self.format(record)))


class Copier:
    def __init__(self, agent: Channel, run: RunFolder, scratch: Path, node_timeout: float) -> None:
        self._agent, self._run, self._scratch, self._secret = agent, run, scratch, run.secret()
        self._node_timeout = node_timeout
        # One thread for each tier, so that no tier stalls another.
        self._queues = {tier: ThreadPoolExecutor(1) for tier in ("peer", "local", "shared", "remote")}
        self._progress_at = dict.fromkeys(self._queues, 0.0)
        self._stalls = dict.fromkeys(self._queues, 0)
        self._stalled: dict[str, set[Future[float]]] = {tier: set() for tier in self._queues}
        self._ended = 0  # the last attempt that has ended
        self._replicas = replicas.Replicas(agent.try_post)
        self._slots: dict[str, tuple[Key, int]] = {}  # by path: the key and the rank

    def serve(self, listener: int) -> None:
        channel.serve(socket.socket(fileno=listener), self._secret, self._answer_peer)
        self._agent.keep_alive(SILENT_TIMEOUTS * self._node_timeout)
        for order in self._agent.read_all():
            match order:
                case messages.CancelCopies():
                    self._ended = max(self._ended, order.attempt)
                case messages.CopyFiles():
                    self._queues[order.tier].submit(self._copy_all, order)
                case messages.ServeSlot():
                    self._slots[order.path] = order.key, order.rank
                case messages.PruneLocal():
                    self._queues["local"].submit(self._prune, order)
                case _:
                    log.warning("The copier does not expect %s.", order)
        os._exit(0)

    def _answer_peer(self, peer: Channel) -> None:
        for request in peer.read_all():
            if isinstance(request, messages.OfferReplica):
                peer.socket.settimeout(SILENT_TIMEOUTS * self._node_timeout)
                self._replicas.receive(peer, request)
                return
            assert isinstance(request, messages.ReadReplica)
            path_of = self._path_in_memory if request.in_memory else partial(local.path_of, self._scratch)
            copies.answer_read(peer, request, path_of)

    def _path_in_memory(self, key: Key, rank: int) -> Path:
        slots = (path for path, held in self._slots.copy().items() if held == (key, rank))
        if path := next(slots, None) or self._replicas.path_of(key, rank):
            return Path(path)
        raise FileNotFoundError(errno.ENOENT, "it is no longer in memory")

    def _copy_all(self, order: messages.CopyFiles) -> None:
        error, retryable, seconds = None, False, 0.0
        try:
            seconds = self._copy_in_time(order)
        except OSError as failure:
            error, retryable = storage.reason(failure), failure.errno in storage.OUTAGE_ERRNOS
            retryable |= order.tier == "remote"  # the leader gives an upload up only if the checkpoint is corrupt
        except CorruptCheckpointError as failure:
            error = str(failure)
        except Exception as bug:  # the leader waits for an answer whatever happens
            log.exception("A copy has raised.")
            error, retryable = repr(bug), order.tier == "remote"
        if error:
            log.info("Step %d was not copied to the %s tier: %s.", order.files[0]["part"]["step"], order.tier, error)
        self._agent.try_post(messages.CopyResult(order.tier, error, retryable, seconds, id=order.id))

    def _copy_in_time(self, order: messages.CopyFiles) -> float:
        """Copies the files in parallel, and raises TimeoutError if they stall.

        A stalled thread cannot be killed. `copy_to` is written so that one that wakes up later does no harm.
        """
        tier, attempt, items = order.tier, order.attempt, order.files
        self._stalled[tier] = {copy for copy in self._stalled[tier] if not copy.done()}
        if len(self._stalled[tier]) >= _MOST_STALLED:
            raise TimeoutError(errno.ETIMEDOUT, "earlier copies still hang")
        seconds = _STALL_TIMEOUTS * self._node_timeout * 2 ** min(self._stalls[tier], _MOST_DOUBLINGS)
        self._progress_at[tier] = clock.now()
        pool = ThreadPoolExecutor(len(items))
        started = [pool.submit(self._copy, order, item) for item in items]
        pool.shutdown(wait=False)
        while running := wait(started, 0.5).not_done:
            if attempt <= self._ended and tier != "remote":  # an upload continues after the attempt has ended
                self._stalled[tier] |= running
                raise InterruptedError("the attempt has ended")
            if clock.since(self._progress_at[tier]) > seconds:
                self._stalled[tier] |= running
                self._stalls[tier] += 1
                raise TimeoutError(errno.ETIMEDOUT, f"the copy made no progress for {seconds:.0f} s")
        return max(copy.result() for copy in started)

    def _copy(self, order: messages.CopyFiles, item: JsonDict) -> float:
        """Copies one file. For the peer tier, returns the seconds for which it kept the network busy, and else 0."""
        tier, attempt, part = order.tier, order.attempt, manifest.from_plain(item["part"])
        (file,) = part.files

        def wanted() -> bool:
            self._progress_at[tier] = clock.now()
            return attempt > self._ended

        if tier == "remote":
            upload.send_file(_bucket(item["url"]), file, Path(item["place"]["path"]), item["name"], wanted)
            return 0
        if tier == "peer":
            offer = messages.OfferReplica(item["part"], order.keep)
            return replicas.send(self._connect(order.holder), offer, item["place"]["path"], wanted)
        faults.point("copy", tier=tier, part=part)
        if tier == "local":
            folder = local.folder(self._scratch, part.key)
            folder.mkdir(parents=True, exist_ok=True)
        else:
            folder = shared.staging(self._run.checkpoints, (attempt, part.step))  # the leader has made it
            deadline = time.monotonic() + _VISIBLE_SECONDS
            while wanted() and not storage.exists(folder) and time.monotonic() < deadline:
                time.sleep(0.1)
        copy_to(Reader(file, [copies.find(item["place"], self._secret)]), folder / file.name, wanted)
        if tier == "local":
            local.commit(self._scratch, part)
        return 0

    def _connect(self, holder: channel.Address | None) -> Channel:
        if not holder:
            raise ConnectionError("there is no other node")
        peer = Channel.connect(holder, self._secret, self._node_timeout)
        peer.socket.settimeout(SILENT_TIMEOUTS * self._node_timeout)
        return peer

    def _prune(self, order: messages.PruneLocal) -> None:
        prune = partial(local.prune, self._scratch, lambda key: order.first <= key <= order.last and key != order.keep)
        try:
            storage.within(_STALL_TIMEOUTS * self._node_timeout, prune)
        except Exception as error:  # nobody reads this thread's result
            log.warning("%s could not be pruned: %s", self._scratch, storage.reason(error))
