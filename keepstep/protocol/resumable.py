"""A channel that reconnects, so that a network reset loses no messages and gets no node blamed."""

import logging
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from keepstep.protocol import messages
from keepstep.protocol.channel import Channel
from keepstep.run.files import JsonDict
from keepstep.utils import clock, threads

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_BEATS = 10  # heartbeats per timeout
# A peer that is short of CPU time sends its heartbeats late. So its timeout grows to a multiple of the longest recent
# gap between its messages.
_GAPS_ALLOWED = 5
_MOST_TIMEOUTS = 10
_HALF_LIFE_TIMEOUTS = 3  # the remembered longest gap halves in this many timeouts


@dataclass
class _Connection:
    channel: Channel
    sent: int = 0  # the number of the last message that has gone out on it
    ended: threading.Event = field(default_factory=threading.Event)


class ResumableChannel:
    """Messages are numbered, and kept until the peer's heartbeat confirms them. So each arrives once, and in order.

    The channel ends when either side hangs up, when the peer is silent for `seconds`, or when `repair` gives up. A peer
    whose heartbeats have been late gets a longer timeout: it is only slow, since its death would close the connection.
    """

    def __init__(self, channel: Channel, seconds: float, repair: Callable[["ResumableChannel", float], None]) -> None:
        """`repair` reconnects. While there is no connection, it is called repeatedly with the seconds that are left.

        It may `attach` a new connection. It raises ConnectionRefusedError if the peer is gone, or any other OSError to
        be called again.
        """
        self.end_cause = ""
        self.peer_has_died = False  # as opposed to being silent, or hanging up
        self._seconds, self._repair = seconds, repair
        self._sending = threading.Lock()
        self._unconfirmed: dict[int, JsonDict] = {}
        self._posted = self._confirmed = self._received = 0
        self._is_closed = False
        self._heard_at = clock.now()
        self._longest_gap = 0.0
        self._timeout = seconds
        channel.socket.settimeout(seconds)
        self._connection = _Connection(channel)
        threads.essential(self._beat)

    def attach(self, channel: Channel) -> threading.Event:
        """Continues over this connection. Returns an event that is set once the connection is no longer in use."""
        channel.socket.settimeout(self._timeout)
        old, new = self._connection, _Connection(channel)
        self._connection = new
        old.channel.hang_up()
        old.ended.set()
        if self._is_closed:
            self.hang_up()
        else:  # use another thread: this one may be the reader, and both ends could block in a send
            threads.background(self._send_the_rest)
        return new.ended

    def try_post(self, message: messages.Message) -> None:
        with self._sending:
            if self._is_closed:
                return
            self._unconfirmed[self._posted + 1] = messages.encode(message)
            self._posted += 1
        self._send_the_rest()

    def read_all(self) -> Iterator[messages.Message]:
        """The messages of known kinds, until the channel ends. Only one thread may read."""
        try:
            while True:
                connection = self._connection
                for frame in connection.channel:
                    self._hear(connection.channel)
                    if frame["kind"] == "bye":
                        self.end_cause = "the connection was closed"
                        return
                    if message := self._take(frame):
                        yield message
                self.end_cause = connection.channel.end_cause
                if not self._await_another(connection):
                    return
                log.info("A connection was made again, after it had ended: %s.", self.end_cause)
        finally:
            self.hang_up()

    def unconfirmed(self) -> list[messages.Message]:
        """Once the channel has ended: the messages that the peer may not have had."""
        return list(filter(None, (messages.decode(dict(plain)) for plain in self._unconfirmed.values())))

    def hang_up(self) -> None:
        self._is_closed, connection = True, self._connection
        # On a timeout the peer is not reading, so it gets no "bye", and notices the end by itself.
        if self._sending.acquire(timeout=_RETRY_SECONDS):
            if _has_room(connection.channel):
                connection.channel.try_send("bye")
            self._sending.release()
        connection.channel.hang_up()
        connection.ended.set()

    def _hear(self, channel: Channel) -> None:
        gap, self._heard_at = clock.since(self._heard_at), clock.now()
        fading = 0.5 ** (gap / (_HALF_LIFE_TIMEOUTS * self._seconds))
        self._longest_gap = max(gap, fading * self._longest_gap)
        timeout = min(max(self._seconds, _GAPS_ALLOWED * self._longest_gap), _MOST_TIMEOUTS * self._seconds)
        if timeout != self._timeout:
            self._timeout = timeout
            with suppress(OSError):  # the connection has ended, which the next read finds out
                channel.socket.settimeout(timeout)

    def _take(self, frame: JsonDict) -> messages.Message | None:
        if frame["kind"] == "confirm":
            for number in range(self._confirmed + 1, frame["number"] + 1):
                del self._unconfirmed[number]
            self._confirmed = max(self._confirmed, frame["number"])
            return None
        if frame["kind"] != "numbered":  # from a peer that uses a plain channel, as when it dismisses this node
            return messages.decode(frame)
        if frame["number"] <= self._received:
            return None
        self._received = frame["number"]
        return messages.decode(frame["message"])

    def _await_another(self, ended: _Connection) -> bool:
        while self._connection is ended:
            left = self._timeout - clock.since(self._heard_at)
            if self._is_closed or left <= 0:
                return False
            try:
                self._repair(self, left)
            except ConnectionRefusedError:
                self.peer_has_died = True
                return False
            except OSError:  # the network may be back in time
                pass
            ended.ended.wait(_RETRY_SECONDS)
        return True

    def _send_the_rest(self, confirm: bool = False) -> None:
        with self._sending:
            connection = self._connection
            try:
                for number in range(max(connection.sent, self._confirmed) + 1, self._posted + 1):
                    if message := self._unconfirmed.get(number):
                        connection.channel.send("numbered", number=number, message=message)
                    connection.sent = number
                if confirm:
                    connection.channel.send("confirm", number=self._received)
            except OSError:  # half a message may have gone out. The reader gets another connection, or ends.
                connection.channel.stop_sending()

    def _beat(self) -> None:
        while not self._is_closed:
            self._send_the_rest(confirm=True)
            time.sleep(self._seconds / _BEATS)


def _has_room(channel: Channel) -> bool:
    if (fd := channel.socket.fileno()) < 0:
        return False
    poll = select.poll()
    poll.register(fd, select.POLLOUT)
    return bool(poll.poll(0))
