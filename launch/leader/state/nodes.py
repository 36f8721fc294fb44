"""The leader's connections to the job's agents, its own among them."""

import logging
import queue
import socket
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from keepstep.launch.recovery import holders
from keepstep.launch.recovery.policy import RecoveryState
from keepstep.protocol import messages
from keepstep.protocol.channel import Channel, serve
from keepstep.protocol.messages import Address, R, Request
from keepstep.protocol.resumable import ResumableChannel
from keepstep.utils import clock

log = logging.getLogger(__name__)

ANSWER_SECONDS = 120  # an agent that sends heartbeats, but does not answer for so long, counts as lost
_PROBE_SECONDS = 1

Urgent = messages.SignalReceived | messages.Unhealthy | messages.StorageWait


class NodeLost(Exception):
    pass


@dataclass(frozen=True)
class Member:
    index: int
    name: str
    replicas: Address
    channel: ResumableChannel
    invitations: Address
    token: str
    rack: str
    is_guest: bool
    guest_job: str | None


def order_of(member: Member) -> tuple[bool, int, str]:
    return member.is_guest, member.index, member.name


class Nodes:
    """The connected agents.

    One thread reads each agent's channel. Replies go to the caller that asked, `Urgent` reports to a callback, and all
    other messages to `inbox`.
    """

    def __init__(self, timeout: float) -> None:
        self.inbox = queue.SimpleQueue[messages.Report]()
        # The connected nodes. The dict is replaced and never mutated, so any thread may read it.
        self.members: dict[str, Member] = {}
        self.roster: frozenset[str] = frozenset()  # empty until the first claim; replaced and never mutated
        self.timeout = timeout
        self._changed = threading.Condition()  # guards all writes
        self._joined: set[str] = set()
        self._asked: dict[str, tuple[str, Future[Any]]] = {}  # by the request's id: the node, and its reply
        self._tests: dict[int, queue.SimpleQueue[messages.Report]] = {}  # by the number in `StartCheck`
        self._newcomers: set[str] = set()  # not in the roster, and not tested yet
        self._has_refused_a_guest = False
        self._has_ended = False

    def serve(
        self,
        listener: socket.socket,
        secret: bytes,
        on_urgent: Callable[[Urgent], None],
        on_join: Callable[[str], None],
    ) -> None:
        self._listener, self._on_urgent, self._on_join = listener, on_urgent, on_join
        serve(listener, secret, self._listen)

    def wait(self, enough: Callable[[Collection[str]], bool], seconds: float) -> None:
        """Waits at most `seconds` until the nodes that have joined are `enough`."""
        with self._changed:
            clock.wait(partial(self._changed.wait_for, lambda: enough(self._joined)), seconds)

    def wait_until_gone(self, seconds: float) -> None:
        self.wait(lambda _: not self.members, seconds)

    def in_order(self) -> list[str]:
        return [member.name for member in sorted(self.members.values(), key=order_of)]

    def are_guests(self, nodes: Iterable[str]) -> bool:
        """Whether all of these have joined the job after its start."""
        members = self.members
        return all(node in members and members[node].is_guest for node in nodes)

    def holders(self, state: RecoveryState) -> dict[str, str]:
        """The node that holds each active node's replicas."""
        members = self.members
        spares = [node for node in state.spares if node in members]
        return holders.assign(state.active, spares, {node: member.rack for node, member in members.items()})

    def set_roster(self, roster: Collection[str], before: Collection[str] = ()) -> None:
        """Sets the roster, and dismisses the nodes that have left it.

        Any other node outside the roster is a newcomer, whether it has already joined or joins later.
        """
        with self._changed:
            left = self.roster.union(before).difference(roster)
            if not self.roster:
                self._newcomers = self.members.keys() - left - set(roster)
            self.roster = frozenset(roster)
        for node in left:
            self.tell(node, messages.EndJob("dismissed"))

    def take_newcomers(self) -> list[str]:
        """The newcomers that have joined since the last call."""
        with self._changed:
            newcomers, self._newcomers = self._newcomers, set()
        return sorted(newcomers)

    def dismiss(self, newcomer: str, cause: str) -> None:
        self._has_refused_a_guest |= self.are_guests([newcomer])
        self.tell(newcomer, messages.EndJob("refused", cause))

    def has_refused_a_guest(self) -> bool:
        """Whether a node from outside the job has been refused since the last call."""
        refused, self._has_refused_a_guest = self._has_refused_a_guest, False
        return refused

    def end_job(self, state: str) -> None:
        """Tells all agents to exit. Any agent that joins later, which may be this leader's own, is dismissed."""
        with self._changed:
            self._has_ended = True
        self.tell_all(messages.EndJob(state))

    @contextmanager
    def test_inbox(self, number: int) -> Iterator[queue.SimpleQueue[messages.Report]]:
        """Yields a separate queue for the reports of a test's workers, so that the test can run during an attempt."""
        self._tests[number] = queue.SimpleQueue()
        try:
            yield self._tests[number]
        finally:
            del self._tests[number]

    def close(self) -> None:
        """Closes all connections. The agents that have not been told to exit then elect another leader."""
        with self._changed:
            if self._listener.fileno() >= 0:
                self._listener.shutdown(socket.SHUT_RDWR)
                self._listener.close()
        for member in self.members.values():
            member.channel.hang_up()

    def wake(self) -> None:
        self.inbox.put(messages.Wake())

    def tell(self, node: str, message: messages.Message) -> None:
        if member := self.members.get(node):
            member.channel.try_post(message)

    def tell_all(self, message: messages.Message) -> None:
        for node in self.members:
            self.tell(node, message)

    def poll(self, nodes: Iterable[str], request: Request[R]) -> dict[str, R]:
        """Asks the nodes at once, and returns the replies of those that are not lost."""
        return self._collect(dict.fromkeys(nodes, request), ANSWER_SECONDS)

    def ask(self, requests: Mapping[str, Request[R]], seconds: float | None = ANSWER_SECONDS) -> dict[str, R]:
        """Sends each node its own request. Raises NodeLost unless all reply."""
        replies = self._collect(requests, seconds)
        if len(replies) < len(requests):
            raise NodeLost
        return replies

    def _collect(self, requests: Mapping[str, Request[R]], seconds: float | None) -> dict[str, R]:
        futures: dict[str, Future[R | None]] = {}
        for node, request in requests.items():
            request_id = uuid.uuid4().hex
            with self._changed:
                if node not in self.members:
                    continue
                futures[node] = Future()
                self._asked[request_id] = node, futures[node]
            self.tell(node, replace(request, id=request_id))
        if seconds and not clock.wait(lambda left: not wait(futures.values(), left).not_done, seconds):
            for node, future in futures.items():
                if not future.done() and (member := self.members.get(node)):
                    log.warning("Dropping %s: no reply to %s in %d s.", node, type(requests[node]).__name__, seconds)
                    member.channel.hang_up()
        return {node: reply for node, future in futures.items() if (reply := future.result())}

    def _listen(self, connection: Channel) -> None:
        connection.socket.settimeout(self.timeout)
        join = connection.read()
        if not isinstance(join, messages.Join):
            return
        if (member := self.members.get(join.name)) and member.token == join.token:
            member.channel.attach(connection).wait()
        elif channel := self._admit(join, connection):
            try:
                self._on_join(join.name)
                for message in channel.read_all():
                    self._take(join.name, message.messages() if isinstance(message, messages.Bundle) else [message])
            finally:
                channel.hang_up()
                self._remove(join.name, channel.end_cause)
        else:
            log.info("Dismissing %s: the job has ended, or has had a node of that name.", join.name)
            connection.post(messages.EndJob("dismissed"))
            for _ in connection:  # wait until the agent disconnects
                pass

    def _admit(self, join: messages.Join, connection: Channel) -> ResumableChannel | None:
        with self._changed:
            may_return = join.name not in self.roster and join.name not in self.members
            if self._has_ended or (join.name in self._joined and not may_return):
                return None
            if self.roster and join.name not in self.roster:
                self._newcomers.add(join.name)
            channel = ResumableChannel(connection, self.timeout, partial(_probe_agent, join.invitations))
            origin = join.rack, join.is_guest, join.guest_job
            member = Member(join.index, join.name, join.replicas, channel, join.invitations, join.token, *origin)
            self.members = {**self.members, join.name: member}
            self._joined.add(join.name)
            self._changed.notify_all()
        return channel

    def _take(self, node: str, bundle: list[messages.Message]) -> None:
        if needs := [message for message in bundle if isinstance(message, messages.NeedCheckpoint)]:
            self._route(node, messages.NodeNeedsCheckpoint(needs, attempt=needs[0].attempt))
        for message in bundle:
            if not isinstance(message, messages.NeedCheckpoint):
                self._route(node, message)

    def _route(self, node: str, message: messages.Message) -> None:
        if not isinstance(message, messages.Report):
            log.warning("The leader does not expect %s from %s.", message, node)
            return
        message.node = node
        if isinstance(message, Urgent):
            self._on_urgent(message)
        elif isinstance(message, messages.NodeSample):
            self.inbox.put(message)
        elif not isinstance(message, messages.Reply):
            self._tests.get(message.attempt, self.inbox).put(message)
        elif asked := self._asked.pop(message.id, None):
            asked[1].set_result(message)

    def _remove(self, node: str, cause: str) -> None:
        log.info("The connection to %s has ended: %s.", node, cause)
        with self._changed:
            self.members = {name: member for name, member in self.members.items() if name != node}
            self._changed.notify_all()
            for request_id, (asked_node, _) in list(self._asked.items()):
                if asked_node == node:
                    self._asked.pop(request_id)[1].set_result(None)
        self.inbox.put(messages.Disconnected(node=node))


def _probe_agent(agent: Address, _: ResumableChannel, seconds: float) -> None:
    """Probes the port of an agent whose connection has broken.

    Only the agent can reconnect. If it has died, the probe is refused, and the leader need not wait for it.
    """
    socket.create_connection(agent, min(seconds, _PROBE_SECONDS)).close()
