"""An agent's log, `logs/agent-NODE.log`: the decisions of the agent, its copier and any leader that runs in it.

Warnings and errors also go to standard error. Threads do both writes, so logging never waits for storage.
"""

import logging
import queue
import sys
from contextlib import suppress

from keepstep.run.background_file import BackgroundFile
from keepstep.run.folder import RunFolder
from keepstep.utils import clock, threads

_FORMAT = "%(asctime)s %(levelname)s %(node)s attempt %(attempt)d %(module)s: %(message)s"
_FLUSH_SECONDS = 2


class _Handler(logging.Handler):
    attempt = 0  # the latest attempt that this process has heard of

    def __init__(self, run: RunFolder, node: str) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(_FORMAT))
        self._node = node
        self._file = BackgroundFile(run.logs / f"agent-{node}.log")
        self._warnings = queue.Queue[str]()
        threads.restarting(self._print_warnings)

    def emit(self, record: logging.LogRecord) -> None:
        record.node, record.attempt = self._node, self.attempt
        line = self.format(record)
        self._file.add(f"{line}\n".encode(errors="backslashreplace"))
        if record.levelno >= logging.WARNING:
            self._warnings.put(line)

    def flush(self) -> None:
        clock.poll(lambda: not (self._file.held or self._warnings.unfinished_tasks), _FLUSH_SECONDS)

    def _print_warnings(self) -> None:
        while True:
            line = self._warnings.get()
            with suppress(OSError):  # stderr may be a file on unavailable storage. The log has the line too.
                print(line, file=sys.stderr, flush=True)
            self._warnings.task_done()


def start(run: RunFolder, node: str) -> None:
    install(_Handler(run, node))


def install(handler: logging.Handler) -> None:
    logging.getLogger("keepstep").setLevel(logging.INFO)
    logging.getLogger("keepstep").addHandler(handler)


def set_attempt(attempt: int) -> None:
    _Handler.attempt = attempt
