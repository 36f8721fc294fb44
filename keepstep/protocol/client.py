"""A worker's connection to its node's agent."""

import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, cast

from keepstep.protocol import messages
from keepstep.protocol.channel import Channel
from keepstep.protocol.messages import Message, Phase
from keepstep.run import storage
from keepstep.utils import threads

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)

_MARK_SECONDS = 0.2  # the shortest time between two reports of the same phase
_AWAITED = (
    *(messages.Placement, messages.Start, messages.StoreAddress),
    *(messages.CheckpointFiles, messages.SlotsGiven, messages.SaveResult, messages.MismatchVerdict),
)


class AlreadyReported(Exception):
    """Ends a worker's attempt after a failure that the leader has been told of."""


class AgentClient:
    def __init__(self, channel: Channel) -> None:
        self.send = channel.post
        self.stop_requested = False  # on this rank only. The ranks agree on stopping at the end of a step.
        self.sigterm_is_coming = False  # from the scheduler
        self.signal: str | None = None  # the name of a signal that this worker has received
        self.step = 0  # the last step that this rank has taken. It is kept because rank 0's report may never arrive.
        self.reports_phases = False  # only rank 0 needs to report them: if any rank is stuck, rank 0 is stuck too
        self.locate: Callable[[], list[int]] = list  # how far this rank is in its collectives
        self.waiter = storage.Waiter()  # its waits are reported, and so do not count as hangs
        self._is_hung = False
        self._marks = 0
        self._last_reported = "", 0.0  # phase, time
        self._deferred: Phase | None = None
        self._marking = threading.Lock()
        self._queues: dict[type[Message], queue.SimpleQueue[Message]] = {kind: queue.SimpleQueue() for kind in _AWAITED}
        threads.essential(self._listen, channel)
        threads.restarting(self._report_waits, channel)

    def receive(self, kind: type[M]) -> M:
        return cast(M, self._queues[kind].get())

    def event(self, name: str, text: str, **details: Any) -> None:
        self.send(messages.Event(name, text, details))

    def mark(self, phase: Phase | str) -> None:
        """Shows progress to the hang watchdog. All ranks pass the same marks, so one with fewer is behind."""
        while self._is_hung:  # a frozen worker is woken to dump its stack, and must not train on
            time.sleep(1)
        self._marks += 1
        with self._marking:
            self._deferred = None
            self._report_phase(phase)

    def mark_if_slow(self, phase: Phase) -> None:
        """Marks a phase that is mostly short. It is reported only if no `mark` follows soon, which spares messages."""
        self._deferred = phase

    def save_results(self) -> Iterator[messages.SaveResult]:
        """Yields the results of saves that have arrived since the last call."""
        while not self._queues[messages.SaveResult].empty():
            yield self.receive(messages.SaveResult)

    def note_signal(self, number: int, _: object) -> None:
        """A signal handler. The worker saves at the end of its step, and the leader decides what follows."""
        self.signal = signal.Signals(number).name
        self.stop_requested = True

    def report_and_wait(self, failure: messages.Report) -> NoReturn:
        """Reports a failure, and blocks until the worker is killed. A user's script might catch an exception."""
        self.send(failure)
        while True:
            time.sleep(1)

    def finish(self, result: messages.CheckDone | messages.TrainingDone) -> None:
        if self.signal:  # first, so that the leader knows why the workers have stopped
            self.send(messages.SignalReceived(self.signal))
        self.send(result)

    def _report_phase(self, phase: Phase | str) -> None:
        now = time.monotonic()
        last_phase, last_time = self._last_reported
        if self.reports_phases and (phase != last_phase or now - last_time > _MARK_SECONDS):
            self._last_reported = phase, now
            self.send(messages.PhaseBegun(phase))

    def _report_deferred(self) -> None:
        with self._marking:
            phase, self._deferred = self._deferred, None
            if phase:
                self._report_phase(phase)

    def _report_waits(self, channel: Channel) -> None:
        problem = None
        while True:
            time.sleep(storage.STALL_SECONDS / 2)
            self._report_deferred()
            before, problem = problem, self.waiter.problem
            if problem or before:
                channel.try_post(messages.WorkerWait(os.getpid(), problem))

    def _listen(self, channel: Channel) -> None:
        for message in channel.read_all():
            if isinstance(message, messages.SaveAndStop):
                self.sigterm_is_coming = message.sigterm_is_coming
                self.stop_requested = True
            elif isinstance(message, messages.AskPosition):
                self._is_hung = True
                threads.background(self._report_position, channel)
            elif kind := next((kind for kind in _AWAITED if isinstance(message, kind)), None):
                self._queues[kind].put(message)
            else:
                log.warning("A worker does not expect %s.", message)

    def _report_position(self, channel: Channel) -> None:
        channel.try_post(messages.Position([self._marks, *self.locate()]))
