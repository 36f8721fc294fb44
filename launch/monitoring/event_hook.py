"""Calls `recovery.on_event`, the user's own program, on each event.

The event is passed as JSON on stdin, and never through a shell.
"""

import json
import logging
import os
import queue
import subprocess
from collections.abc import Sequence
from pathlib import Path

from keepstep.run.files import JsonDict
from keepstep.utils import threads

log = logging.getLogger(__name__)

_SECONDS = 60  # the timeout of one call
_BACKLOG = 100
_CLOSE_SECONDS = 20


class Hook:
    """Makes one call at a time, on a thread of its own, so that a slow program blocks nothing."""

    def __init__(self, command: Sequence[str], run: Path) -> None:
        self._command, self._run = command, str(run)
        self._events = queue.SimpleQueue[JsonDict | None]()
        self._thread = threads.restarting(self._work)

    def call(self, event: JsonDict) -> None:
        if self._command and (self._events.qsize() < _BACKLOG or not event["kind"].startswith("checkpoint")):
            self._events.put(event | {"run": self._run})

    def close(self) -> None:
        self._events.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _work(self) -> None:
        while event := self._events.get():
            env = {"KEEPSTEP_EVENT": event["kind"], "KEEPSTEP_NODE": event.get("node", ""), "KEEPSTEP_RUN": self._run}
            try:
                text = json.dumps(event) + "\n"
                subprocess.run(self._command, input=text, text=True, env=os.environ | env, timeout=_SECONDS, check=True)
            except (OSError, subprocess.SubprocessError) as error:
                cause = str(error).replace(str(self._command), self._command[0])  # its arguments may hold secrets
                log.warning("recovery.on_event failed on a %s event: %s", event["kind"], cause)
