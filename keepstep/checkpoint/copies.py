"""The copies from which one rank's file can be read: at a path on this node, or in another node's memory or disk.

A *place* is the JSON description of a copy: its tier and path, or the node and address to ask for it.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from keepstep.checkpoint.manifest import Key
from keepstep.protocol import messages
from keepstep.protocol.channel import Address, Channel
from keepstep.run.files import JsonDict

_PEER_SECONDS = 60


class Copy(Protocol):
    """One copy of one rank's file. Its methods raise OSError. A read past the end comes back short."""

    tier: str  # memory, peer (a replica in memory), local, replica (on another node's disk) or shared

    def size(self) -> int: ...

    def read(self, start: int, count: int) -> bytearray: ...

    def close(self) -> None: ...


def find(place: JsonDict, secret: bytes) -> Copy:
    if "path" in place:
        return PathCopy(place["tier"], Path(place["path"]))
    return PeerCopy(place["node"], place["address"], secret, place["key"], place["rank"], place.get("in_memory", False))


def remote(place: JsonDict, node: str, address: Address, key: Key, rank: int) -> JsonDict:
    """Converts a place on `node` into the form that other nodes use to read it over the network."""
    return {"node": node, "address": address, "key": key, "rank": rank, "in_memory": place["tier"] != "local"}


class PathCopy:
    def __init__(self, tier: str, path: Path) -> None:
        self.tier, self.path = tier, path
        self._fd: int | None = None

    def __str__(self) -> str:
        return {"memory": "the snapshot in memory", "peer": "the replica in memory"}.get(self.tier, str(self.path))

    def size(self) -> int:
        return self.path.stat().st_size

    def read(self, start: int, count: int) -> bytearray:
        if self._fd is None:
            self._fd = os.open(self.path, os.O_RDONLY)
        data = bytearray(count)
        del data[os.preadv(self._fd, [data], start) :]
        return data

    def close(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            with suppress(OSError):  # the file was only read, and Linux frees the descriptor even if close fails
                os.close(fd)


class PeerCopy:
    def __init__(
        self, node: str, address: Address, secret: bytes, key: Key, rank: int, in_memory: bool = False
    ) -> None:
        self.tier = "peer" if in_memory else "replica"
        self._node, self._address, self._secret, self._key, self._rank = node, address, secret, key, rank
        self._channel: Channel | None = None

    def __str__(self) -> str:
        return f"the file of rank {self._rank} on {self._node}"

    def size(self) -> int:
        return self._ask(0, 0)[0]

    def read(self, start: int, count: int) -> bytearray:
        return self._ask(start, count)[1]

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def _ask(self, start: int, count: int) -> tuple[int, bytearray]:
        if not self._channel:
            self._channel = Channel.connect(self._address, self._secret)
            self._channel.socket.settimeout(_PEER_SECONDS)
        self._channel.post(messages.ReadReplica(self._key, self._rank, start, count, self.tier == "peer"))
        reply = self._channel.read()
        if isinstance(reply, messages.ReplicaError):
            raise OSError(reply.cause)
        assert isinstance(reply, messages.ReplicaData)
        return reply.size, self._channel.receive_bytes(reply.count)


def answer_read(channel: Channel, request: messages.ReadReplica, path_of: Callable[[Key, int], Path]) -> None:
    """Answers one read from a peer. The request holds only numbers, so a peer cannot name a path on this node."""
    attempt, step = map(int, request.key)
    try:
        file = path_of((attempt, step), int(request.rank)).open("rb")
    except OSError as error:
        channel.post(messages.ReplicaError(str(error.strerror)))
        return
    with file:
        size = os.fstat(file.fileno()).st_size
        count = max(0, min(request.count, size - request.start))
        channel.post(messages.ReplicaData(size, count))
        if count and channel.socket.sendfile(file, request.start, count) < count:
            raise ConnectionError("the file has shrunk")
