"""The terminal output of a foreground run: a progress bar, events as they happen, and a closing summary."""

import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from keepstep.launch.config import LaunchConfig
from keepstep.launch.monitoring import format, status
from keepstep.run import journal, storage
from keepstep.run.folder import RunFolder
from keepstep.utils.threads import background

_CLOSE_SECONDS = 5
_LINE_SECONDS = 10  # between lines of progress, where there is no terminal to draw a bar on


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Silences the output when its reader, such as `head`, has exited. Training continues."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Display:
    def __init__(self, run: RunFolder, config: LaunchConfig, quiet: bool = False) -> None:
        self._run, self._config = run, config
        self._console = _Console(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._shows_steps = config.workload.traits.always_attaches  # otherwise the display shows rank 0's output
        self._has_bar = self._console.is_terminal and self._shows_steps
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, disable=not self._has_bar)
        self._task = self._bar.add_task("starting", total=config.workload_info.steps())
        self._followed = run.metrics if self._shows_steps else run.logs / "rank-00000.log"
        self._follower = journal.Follower(self._followed)
        self._began = self._printed = time.monotonic()
        self._closing = threading.Event()

    def __enter__(self) -> Self:
        self._follower = storage.Waiter().retry(f"reading {self._followed}", self._follow_new_lines)
        self.say(f"{self._run.path}: {self._config.workload_info.description()}")
        self._bar.start()
        self._thread = background(self._keep_refreshing)
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)
        if self._has_bar:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def relay(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            self.say(line.decode(errors="replace").rstrip())

    def refresh(self) -> None:
        if not self._shows_steps:
            self.relay(self._follower.lines())
            return
        for row in self._follower.stream():
            speed = f"loss {row['loss']:.3f}  {format.speed(row)}"
            self._bar.update(self._task, completed=row["step"], description=speed)
            due = not self._console.is_terminal and time.monotonic() - self._printed > _LINE_SECONDS
            if due or any(key.startswith("val_loss") for key in row):
                self._printed = time.monotonic()
                self.say(format.row(row))

    def summarize(self) -> int:
        """Prints the final status and the next command to run. Returns the exit code."""
        describe = partial(self._run.while_mounted, partial(status.describe, self._run, live=False))
        run_status = storage.Waiter().retry("reading the record", describe)
        took = time.monotonic() - self._began
        self.say(f"\n{format.summary(run_status)}\ntook        {took:.0f} s")
        return int(run_status["state"] == "failed")

    def _follow_new_lines(self) -> journal.Follower:
        follower = journal.Follower(self._followed, from_tail=True)
        follower.lines()
        return follower

    def _keep_refreshing(self) -> None:
        """Shows new metrics until the display closes. Runs on its own thread, since storage may stall."""
        last = False
        while not last:
            last = self._closing.wait(0.05)
            with suppress(OSError):  # the rows are shown when the storage is back. The leader reports the outage.
                self.refresh()
