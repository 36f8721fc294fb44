"""The reasons to save at the next step boundary, and what follows that save. This is where a signal takes effect.

- A *stop* ends the run: SIGINT, `keepstep stop`, a cancelled job, or SIGTERM where no scheduler manages the job.
- A *warning* moves the run to a new job: SIGUSR1, SIGUSR2, a scheduler's SIGTERM, preemption, or the time limit.
- A *departure* restarts the workers without a node that is unhealthy, slow or excluded, or that gets a signal
  which is meant for it alone: it has joined from outside the job, or its scheduler replaces single nodes.

The watchers in `watch/` own the facts. This class only combines them.
"""

import logging
import threading
from collections.abc import Callable, Collection

from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.state.exclusion_list import ExclusionList
from keepstep.launch.leader.state.record import Record
from keepstep.launch.leader.watch.departures import NodeWatch
from keepstep.launch.leader.watch.run_folder import RunFolderWatch
from keepstep.launch.leader.watch.scheduler import SchedulerWatch
from keepstep.launch.records import jobs
from keepstep.launch.recovery.policy import Failure
from keepstep.launch.schedulers.base import Allocation, BatchJob
from keepstep.protocol.messages import SignalReceived
from keepstep.run.folder import RunFolder

log = logging.getLogger(__name__)


class Alarms:
    def __init__(
        self, run: RunFolder, config: LaunchConfig, job: int, allocation: Allocation, wake: Callable[[], None]
    ) -> None:
        """`wake` is called whenever there is a new reason."""
        self._allocation, self._wake, self._config = allocation, wake, config
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._signals: dict[str, str] = {}  # the first "stop" and the first "warning", under the lock
        self.has_sigterm = False
        self.run_folder = RunFolderWatch(jobs.file(run, job, "stop"), wake, self._closed)
        self.nodes = NodeWatch(config.launcher.all_nodes, wake, self._closed)
        self.scheduler = SchedulerWatch(run, config, job, allocation, wake, self._closed)

    def start(self, record: Record, exclusions: ExclusionList) -> None:
        self.run_folder.start(record)
        self.nodes.start(record, exclusions)
        self.scheduler.start(record, exclusions, lambda: bool(self._signal("warning")), lambda: bool(self.stop))

    def close(self) -> None:
        self._closed.set()

    def hear_signal(self, signal: SignalReceived) -> None:
        """Notes a signal that a node has received.

        It runs on the thread that reads that node's channel, so the signal is known before the node's next message is
        handled.
        """
        meaning = "warning" if signal.name in self._allocation.warning_signals else "stop"
        log.info("%s got %s, which counts as a %s.", signal.node, signal.name, meaning)
        with self._lock:
            self.has_sigterm |= signal.name == "SIGTERM"
            self._signals.setdefault(meaning, f"{signal.node} got {signal.name}")
        self._wake()

    @property
    def is_deposed(self) -> bool:
        """This leader has resigned, or another has taken over."""
        return self._closed.is_set()

    @property
    def stop(self) -> str | None:
        if cause := self._signal("stop"):
            return cause
        if self.scheduler.cancelled:
            return "the job was cancelled"
        return "`keepstep stop` was called" if self.run_folder.stop_requested else None

    @property
    def warning(self) -> str | None:
        return self.scheduler.warning or self._signal("warning")

    @property
    def sigterm_is_coming(self) -> bool:
        """Whether the scheduler seems to be sending SIGTERM to every process of the job."""
        scheduler = self.scheduler
        is_ending = self.has_sigterm or scheduler.cancelled or scheduler.requeued or scheduler.status.preempted
        return isinstance(self._allocation, BatchJob) and is_ending

    def cause(self, roster: Collection[str]) -> str | None:
        """Why the workers should save and stop now, if they should."""
        departures = (departure.cause for node, departure in self.nodes.leaving.items() if node in roster)
        return self.stop or self.warning or next(departures, None)

    def after_save(self, step: int, roster: Collection[str]) -> Failure | None:
        """The failure to recover from, after the workers have saved and stopped early. None if the run is to stop."""
        signalled = self.nodes.signalled(roster)
        if self.warning or signalled:
            self.scheduler.refresh()  # the signal may have come from cancelling the job
        if self.stop:
            return None
        if self.warning:
            is_saved = self._config.workload.traits.always_attaches
            done = f"Saved step {step}" if is_saved else f"Stopped {self._config.workload_info.name()}"
            return Failure("paused", step, f"{done}: {self.warning}")
        if signalled:
            cause = ", ".join(self.nodes.leaving[node].cause for node in signalled[:8])
            return Failure("unfit", step, cause, signalled, listed=signalled)
        for node in roster:
            # If more nodes are leaving, the next one ends the next attempt.
            if departure := self.nodes.leaving.get(node):
                listed = (node,) if departure.is_listed else ()
                return Failure("unfit", step, departure.cause, (node,), listed=listed, is_slow=departure.is_slow)
        return Failure("unknown", step, f"The workers stopped at step {step}, and none said why")

    def _signal(self, meaning: str) -> str | None:
        with self._lock:
            return self._signals.get(meaning)
