"""The agent's part of the peer tier: has the copier send a snapshot once all this node's ranks have sealed it."""

import uuid

from keepstep.protocol import messages
from keepstep.protocol.messages import Address, Key
from keepstep.run.files import JsonDict

_FAILURES_TO_REPORT = 3  # consecutive failures. Losing the holder causes one or two, and has its own event.


class Replicator:
    def __init__(self, node: str, workers: int) -> None:
        self._node, self._workers = node, workers
        self.holder: Address | None = None
        self._sealed: list[JsonDict] = []
        self._request: tuple[str, Key] | None = None  # the id and the key of the request that the copier is working on
        self._failures = 0

    def reset(self) -> None:
        self._sealed, self._request = [], None

    def add(self, held_file: JsonDict, keep: Key | None, claim: int) -> messages.CopyFiles | None:
        """Takes one rank's file. After the last, returns the order for the copier."""
        self._sealed.append(held_file)
        if len(self._sealed) < self._workers:
            return None
        files, self._sealed = self._sealed, []
        order = messages.CopyFiles("peer", claim, files, self.holder, keep, id=f"peer-{uuid.uuid4().hex}")
        self._request = order.id, (held_file["part"]["attempt"], held_file["part"]["step"])
        return order

    @staticmethod
    def has_ordered(result: messages.CopyResult) -> bool:
        return result.id.startswith("peer-")

    def hear(self, result: messages.CopyResult) -> list[messages.SaveResult | messages.Event]:
        """Turns the result of a copy into a `SaveResult` for the workers.

        After repeated failures, adds an event for the user.
        """
        if not self._request or self._request[0] != result.id:  # the result is for an earlier attempt
            return []
        key = self._request[1]
        news: list[messages.SaveResult | messages.Event] = [
            messages.SaveResult("peer", key, result.error is None, result.seconds)
        ]
        self._failures = self._failures + 1 if result.error and self.holder else 0
        if self._failures == _FAILURES_TO_REPORT:
            text = f"Step {key[1]} was not saved to the peer tier: {result.error} (on {self._node}). It is retried."
            news.append(
                messages.Event("checkpoint_failed", text, {"tier": "peer", "step": key[1], "cause": result.error})
            )
        return news
