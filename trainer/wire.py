"""JSON messages and raw bytes over a socket, authenticated with the run's secret. Nothing is encrypted."""

import hmac
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
Address = tuple[str, int]

_TAG = 32
_HANDSHAKE_SECONDS = 30


class Channel:
    """Each direction has its own key, drawn from the secret and both sides' nonces, and numbers its
    messages, so a recorded message is of no use again. A private socket pair needs no secret."""

    def __init__(self, sock: socket.socket, secret: bytes | None = None) -> None:
        self.socket = sock
        self._lock = threading.Lock()
        self._sent = self._received = 0
        self._send_key = self._receive_key = b""
        if secret is None:
            return
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.settimeout(sock.gettimeout() or _HANDSHAKE_SECONDS)
            sock.sendall(mine := secrets.token_bytes(16))
            theirs = bytes(self.receive_bytes(16))
            if theirs == mine:
                raise ConnectionError("the peer echoes what it is sent")
            self._send_key = hmac.digest(secret, mine + theirs, "sha256")
            self._receive_key = hmac.digest(secret, theirs + mine, "sha256")
            self.send("hello")
            self.receive()
            sock.settimeout(None)
        except OSError:
            sock.close()
            raise

    @classmethod
    def connect(cls, address: Address, secret: bytes, seconds: float = _HANDSHAKE_SECONDS) -> "Channel":
        return cls(socket.create_connection((address[0], address[1]), seconds), secret)

    def keep_alive(self, seconds: float) -> None:
        """For both ends. A thread that does nothing else sends heartbeats, and that much silence ends the channel."""
        self.socket.settimeout(seconds)

        def beat() -> None:
            with suppress(OSError):
                while True:
                    self.send("beat")
                    time.sleep(seconds / 10)

        background(beat)

    def send(self, kind: str, /, **fields: Any) -> None:
        body = json.dumps({**fields, "kind": kind}).encode()
        size = len(body).to_bytes(4)
        with self._lock:
            key, number = self._send_key, self._sent
            self._sent += 2
            self.socket.sendall(size + _tag(key, number, size) + body + _tag(key, number + 1, body))

    def offer(self, kind: str, /, **fields: Any) -> None:
        """Sends to a peer that may have died. Whoever reads from the channel finds that out."""
        with suppress(OSError):
            self.send(kind, **fields)

    def receive(self) -> Message:
        size = int.from_bytes(self._checked(4))  # tagged on its own, so no stranger can make us allocate
        return dict(json.loads(self._checked(size)))

    def receive_bytes(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            got = self.socket.recv_into(rest)
            if not got:
                raise ConnectionError("the connection was closed")
            rest = rest[got:]
        return data

    def __iter__(self) -> Iterator[Message]:
        """Messages, until the connection ends."""
        while True:
            try:
                message = self.receive()
            except OSError:
                return
            if message["kind"] != "beat":
                yield message

    def close(self) -> None:
        self.socket.close()

    def hang_up(self) -> None:
        """Ends the channel for its reader too, which `close` does not."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _checked(self, count: int) -> bytes:
        data = bytes(self.receive_bytes(count + _TAG))
        if not hmac.compare_digest(data[count:], _tag(self._receive_key, self._received, data[:count])):
            raise ConnectionError("the peer does not have this run's secret")
        self._received += 1
        return data[:count]


def _tag(key: bytes, number: int, data: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + data, "sha256")


def background(work: Callable[..., object], *args: Any) -> threading.Thread:
    """A thread that never keeps its process from exiting, even if it hangs on storage."""
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread


def serve(listener: socket.socket, secret: bytes, handle: Callable[[Channel], None]) -> None:
    """Calls `handle`, on a thread of its own, for each peer that proves it has the secret."""

    def greet(sock: socket.socket) -> None:
        with sock, suppress(OSError):
            handle(Channel(sock, secret))

    def accept() -> None:
        while listener.fileno() >= 0:
            with suppress(OSError):
                background(greet, listener.accept()[0])

    background(accept)
