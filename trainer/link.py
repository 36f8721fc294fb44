"""A worker's connection to its node's agent."""

import queue
from collections.abc import Iterator
from typing import Any

from trainer.wire import Channel, Message, background


class Link:
    def __init__(self, channel: Channel) -> None:
        self.send = channel.send
        self.stopping = False  # only a flag: the ranks agree on it at the end of a step
        self._boxes = {kind: queue.SimpleQueue[Message]() for kind in ("start", "store", "source", "slots", "settled")}
        background(self._listen, channel)

    def receive(self, kind: str) -> Message:
        return self._boxes[kind].get()

    def event(self, kind: str, text: str, **details: Any) -> None:
        self.send("event", event=kind, text=text, details=details)

    def ask(self, kind: str, **fields: Any) -> Message:
        self.send(f"need_{kind}", **fields)
        return self.receive(kind)

    def settled(self) -> Iterator[Message]:
        """News of saves that have been committed, or have failed."""
        box = self._boxes["settled"]
        while not box.empty():
            yield box.get()

    def _listen(self, channel: Channel) -> None:
        for message in channel:
            if message["kind"] == "stop":
                self.stopping = True
            else:
                self._boxes[message["kind"]].put(message)
