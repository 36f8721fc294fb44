"""The leader's connections to the job's agents, its own among them."""

import itertools
import queue
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from trainer import wire
from trainer.wire import Address, Channel, Message


class NodeLost(Exception):
    pass


@dataclass(frozen=True)
class Member:
    index: int
    name: str
    replicas: Address
    channel: Channel


class Nodes:
    """Replies go to whoever asked. All else goes to `inbox`, with the sender's name as `node`."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self.inbox = queue.SimpleQueue[Message]()
        self.members: dict[str, Member] = {}
        self._changed = threading.Condition()
        self._lost: set[str] = set()
        self._asked: dict[int, tuple[str, Future[Message]]] = {}
        self._ids = itertools.count()
        wire.serve(listener, secret, self._listen)

    def gather(self, count: int, seconds: float) -> list[str]:
        """The names of the nodes, in the order of their ranks."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self.members) >= count, seconds):
                raise NodeLost(f"only {len(self.members)} of {count} nodes joined within {seconds:.0f} s")
            return [member.name for member in sorted(self.members.values(), key=lambda m: (m.index, m.name))][:count]

    def tell(self, node: str, kind: str, /, **fields: Any) -> None:
        self.members[node].channel.offer(kind, **fields)

    def tell_all(self, kind: str, /, **fields: Any) -> None:
        for node in list(self.members):
            self.tell(node, kind, **fields)

    def ask(self, kind: str, questions: Mapping[str, Message]) -> dict[str, Message]:
        """Asks the nodes at once, and waits for all."""
        answers: dict[str, Future[Message]] = {node: Future() for node in questions}
        for node, fields in questions.items():
            with self._changed:
                if node in self._lost:
                    raise NodeLost(f"the agent on {node} is gone")
                self._asked[number := next(self._ids)] = node, answers[node]
            self.tell(node, kind, id=number, **fields)
        return {node: answer.result() for node, answer in answers.items()}

    def _listen(self, channel: Channel) -> None:
        hello = channel.receive()
        name = hello["name"]
        with self._changed:
            if name in self.members:
                return
            self.members[name] = Member(hello["index"], name, hello["replicas"], channel)
            self._changed.notify()
        for message in channel:
            if message["kind"] != "reply":
                self.inbox.put(message | {"node": name})
            elif asked := self._asked.pop(message["id"], None):
                asked[1].set_result(message)
        with self._changed:
            self._lost.add(name)
            for number in [number for number, (node, _) in list(self._asked.items()) if node == name]:
                self._asked.pop(number)[1].set_exception(NodeLost(f"the agent on {name} is gone"))
        self.inbox.put({"kind": "lost", "node": name})
