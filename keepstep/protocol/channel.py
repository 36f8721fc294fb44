"""Carries messages and raw bytes over a socket, authenticated with the run's secret. Nothing is encrypted."""

import hmac
import json
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from keepstep.protocol import messages
from keepstep.protocol.messages import Address as Address
from keepstep.run.files import JsonDict
from keepstep.utils import clock, threads

_TAG = 32
_NONCE = 16
_GREETING = _NONCE + 4 + len(json.dumps({"kind": "hello"})) + 2 * _TAG  # all that a peer sends in the handshake
_HANDSHAKE_SECONDS = 30
_MOST_UNVERIFIED = 512  # connections that have yet to prove the secret


class Channel:
    """One connection. `post`, `read` and `read_all` carry typed messages, and the other methods plain JSON or bytes.

    Each direction has its own key, derived from the secret and both sides' nonces, and numbers its messages, so a
    recorded message cannot be replayed. A private socket pair needs no secret.
    """

    def __init__(self, sock: socket.socket, secret: bytes | None = None, nonce: bytes | None = None) -> None:
        """`nonce` is this side's nonce, if the caller has already sent it."""
        self.socket = sock
        self.peer: Address = ("", 0)  # the address that was passed to `connect`
        self.end_cause = ""  # why iterating has stopped
        self._lock = threading.Lock()
        self._sent = self._received = 0
        self._send_key = self._receive_key = b""
        if secret is None:
            return
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.settimeout(sock.gettimeout() or _HANDSHAKE_SECONDS)
            mine = nonce or _send_nonce(sock)
            theirs = bytes(self.receive_bytes(_NONCE))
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
        began = clock.now()
        while True:
            try:
                channel = cls(socket.create_connection((address[0], address[1]), seconds), secret)
                channel.peer = address
                return channel
            except TimeoutError:
                if clock.last_pause().end < began:
                    raise
                began = clock.now()

    def keep_alive(self, seconds: float) -> None:
        """Sends heartbeats from a thread, and ends the channel after `seconds` of silence. Both ends must call it."""
        self.socket.settimeout(seconds)
        clock.last_pause()  # starts the detection of pauses of this process

        def beat() -> None:
            with suppress(OSError):  # the channel has ended, and its reader finds that out
                while True:
                    self.send("beat")
                    time.sleep(seconds / 10)

        threads.essential(beat)

    def post(self, message: messages.Message) -> None:
        self.send(type(message).__name__, **vars(message))

    def try_post(self, message: messages.Message) -> None:
        """Like `post`, but ignores errors, since the peer may have died."""
        self.try_send(type(message).__name__, **vars(message))

    def read(self) -> messages.Message | None:
        """The next message, or None if it is of an unknown kind."""
        return messages.decode(self.receive())

    def read_all(self) -> Iterator[messages.Message]:
        """The messages of known kinds, until the connection ends."""
        return filter(None, map(messages.decode, self))

    def send(self, kind: str, /, **fields: Any) -> None:
        body = json.dumps({**fields, "kind": kind}).encode()
        size = len(body).to_bytes(4)
        with self._lock:
            key, number = self._send_key, self._sent
            self._sent += 2
            rest = memoryview(size + _tag(key, number, size) + body + _tag(key, number + 1, body))
            while rest:
                rest = rest[self._transfer(self.socket.send, rest) :]

    def try_send(self, kind: str, /, **fields: Any) -> None:
        """Like `send`, but ignores errors, since the peer may have died."""
        with suppress(OSError):  # whoever reads from the channel finds that out
            self.send(kind, **fields)

    def receive(self) -> JsonDict:
        # The size has its own HMAC, so a peer without the secret cannot make this process allocate memory.
        size = int.from_bytes(self._checked(4))
        return dict(json.loads(self._checked(size)))

    def receive_bytes(self, count: int) -> bytearray:
        data = bytearray(count)
        self.receive_into(memoryview(data))
        return data

    def receive_into(self, rest: memoryview) -> None:
        while rest:
            got = self._transfer(self.socket.recv_into, rest)
            if not got:
                raise ConnectionError("the connection was closed")
            rest = rest[got:]

    def __iter__(self) -> Iterator[JsonDict]:
        """Messages, until the connection ends."""
        while True:
            try:
                message = self.receive()
            except OSError as error:
                self.end_cause = str(error)
                return
            if message["kind"] != "beat":
                yield message

    def close(self) -> None:
        self.socket.close()

    def hang_up(self) -> None:
        """Shuts the socket down. Unlike `close`, this also wakes a thread that is blocked in a read."""
        with suppress(OSError):  # it has ended already
            self.socket.shutdown(socket.SHUT_RDWR)

    def stop_sending(self) -> None:
        """Closes the sending direction. The peer sees the end of the stream, and what it has sent can still be read."""
        with suppress(OSError):  # it has ended already
            self.socket.shutdown(socket.SHUT_WR)

    @staticmethod
    def _transfer(call: Callable[[memoryview], int], data: memoryview) -> int:
        """Runs one send or receive. If it times out after this process was paused, it is tried again."""
        while True:
            began = time.monotonic()
            try:
                return call(data)
            except TimeoutError:
                if clock.last_pause().end < began:
                    raise

    def _checked(self, count: int) -> bytes:
        data = bytes(self.receive_bytes(count + _TAG))
        if not hmac.compare_digest(data[count:], _tag(self._receive_key, self._received, data[:count])):
            raise ConnectionError("the peer does not have this run's secret")
        self._received += 1
        return data[:count]


def _send_nonce(sock: socket.socket) -> bytes:
    nonce = secrets.token_bytes(_NONCE)
    sock.sendall(nonce)
    return nonce


def _tag(key: bytes, number: int, data: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + data, "sha256")


def serve(listener: socket.socket, secret: bytes, handle: Callable[[Channel], None]) -> None:
    """Calls `handle`, on a thread of its own, for each peer that proves it has the secret."""
    threads.restarting(_Server(listener, secret, handle).run)


class _Unverified(NamedTuple):
    socket: socket.socket
    nonce: bytes
    since: float


class _Server:
    """Accepts connections. One thread does all handshakes, so an idle connection costs no thread.

    If too many connections are waiting to finish their handshake, the oldest are closed.
    """

    def __init__(self, listener: socket.socket, secret: bytes, handle: Callable[[Channel], None]) -> None:
        self._listener, self._secret, self._handle = listener, secret, handle
        self._unverified: dict[int, _Unverified] = {}  # by descriptor, oldest first
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)

    def run(self) -> None:
        while self._listener.fileno() >= 0:
            for fd, _ in self._poll.poll(1000):
                with suppress(OSError):  # that peer has left, or lacks the secret
                    if fd in self._unverified:
                        self._greet(self._take(fd))
                    else:
                        self._accept()
            for fd, peer in list(self._unverified.items()):
                if len(self._unverified) <= _MOST_UNVERIFIED and clock.since(peer.since) < _HANDSHAKE_SECONDS:
                    break
                self._take(fd).socket.close()
        for peer in self._unverified.values():
            peer.socket.close()

    def _accept(self) -> None:
        sock, _ = self._listener.accept()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _GREETING)  # poll waits for the whole greeting
        self._unverified[sock.fileno()] = _Unverified(sock, _send_nonce(sock), clock.now())
        self._poll.register(sock, select.POLLIN)

    def _take(self, fd: int) -> _Unverified:
        self._poll.unregister(fd)
        return self._unverified.pop(fd)

    def _greet(self, peer: _Unverified) -> None:
        peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        peer.socket.settimeout(1)  # the greeting has arrived, or the peer has hung up, so no read should block
        threads.background(self._talk, Channel(peer.socket, self._secret, peer.nonce))

    def _talk(self, channel: Channel) -> None:
        with channel.socket, suppress(OSError):  # the peer has left
            self._handle(channel)
