"""Monitors one node's GPUs throughout a job, to detect a lost GPU, a link that goes down, or leaked memory."""

import logging
import threading
import time
from dataclasses import dataclass

import psutil

from keepstep.errors import StorageStalled
from keepstep.launch.gpu_health import amd, infiniband, nvidia
from keepstep.launch.gpu_health.reading import DriverEvent, Reading
from keepstep.protocol.messages import GpuHealth
from keepstep.run import storage
from keepstep.utils import clock
from keepstep.utils.units import show_size

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 30  # a driver can hang on a failing GPU
_RELEASE_SECONDS = 30  # the wait for the driver to free a killed worker's memory
_LEAKED_BYTES = 2**30
_RECENT_SECONDS = 600  # an older Xid that is not fatal says nothing about a failure


@dataclass(frozen=True)
class _State:
    gpus: dict[str, Reading]  # by name, for the GPUs that are present
    links: dict[str, bool]


class NodeGpus:
    """Checks a node's GPUs against their first reading, which is the baseline. Thread-safe."""

    def __init__(self, share: slice, expected: int, network: dict[str, str] | None) -> None:
        """`share` picks this node's GPUs among the machine's. `network` is NCCL's environment, if it is needed."""
        self._share, self._expected, self._network = share, expected, network
        self._lock = threading.Lock()  # guards the fields below
        self._first: _State | None = None
        self._fatal_events: list[str] = []  # never cleared, since a GPU that needs a reset may still pass a test
        # The non-fatal events since the last `check`, each with the time when it last occurred.
        self._other_events: dict[DriverEvent, float] = {}

    def problems(self) -> list[str]:
        """The current faults and slowdowns. It may be called while the workers are running."""
        health, _ = self._check()
        return health.problems + health.slowdowns

    def check(self) -> GpuHealth:
        """The full check, which includes leaked memory.

        Call it only once the workers have exited. The result also has the recent non-fatal driver events, which are
        then forgotten.
        """
        began = clock.now()
        health, leaks = self._check()
        while leaks and clock.since(began) < _RELEASE_SECONDS:
            time.sleep(0.2)
            health, leaks = self._check()
        health.problems += leaks
        times, self._other_events = self._other_events, {}
        events = [event for event, when in times.items() if clock.since(when) < _RECENT_SECONDS]
        health.hardware_events = [event.text for event in events if event.severity == "hardware"]
        health.application_events = [event.text for event in events if event.severity == "application"]
        return health

    def _check(self) -> tuple[GpuHealth, list[str]]:
        try:
            return storage.within(_ANSWER_SECONDS, self._compare)
        except StorageStalled:
            return GpuHealth(self._expected, [f"The GPUs' driver has not answered for {_ANSWER_SECONDS} s"]), []
        except Exception:  # a node that gave the leader no answer would be taken for lost
            log.exception("The GPUs could not be read, so only the matrix product tests them.")
            return GpuHealth(self._expected, []), []

    def _compare(self) -> tuple[GpuHealth, list[str]]:
        """Returns the node's health and, separately, the leaks: GPU memory that no living process owns."""
        with self._lock:
            first = self._first = self._first or self._begin()
            now = self._read()
            self._take_events()
        health = GpuHealth(len(self._names), [*self._fatal_events], links=now.links)
        if 0 < len(self._names) < self._expected:
            health.problems.append(f"Only {len(self._names)} of its {self._expected} GPUs are there")
        health.problems += [f"GPU {name} is missing" for name in first.gpus if name not in now.gpus]
        leaks = []
        for name, gpu in now.gpus.items():
            health.model = gpu.model or health.model
            health.problems += [f"GPU {name} {fault}" for fault in gpu.faults]
            health.slowdowns += [f"GPU {name} {slowdown}" for slowdown in gpu.slowdowns]
            if (leaked := _unowned(gpu) - self._unowned_at_first.get(name, 0)) > _LEAKED_BYTES:
                leaks.append(f"GPU {name} still holds {show_size(leaked)} for processes that are gone")
        if not health.problems:  # otherwise a lost GPU would also be reported once for each of its links
            lost = [link for link, was_up in first.links.items() if was_up and not now.links.get(link)]
            health.problems += [f"{link} has gone down" for link in lost]
        return health, leaks

    def _begin(self) -> _State:
        self._vendor = nvidia if nvidia.gpus() else amd
        self._names: list[str] = self._vendor.gpus()[self._share]
        self._events = self._vendor.Events(self._names) if self._names else None
        state = self._read()
        self._unowned_at_first = {name: _unowned(gpu) for name, gpu in state.gpus.items()}
        return state

    def _read(self) -> _State:
        gpus = {name: reading for name in self._names if (reading := self._vendor.read(name))}
        links = {} if self._network is None or not self._names else infiniband.links(self._network)
        for name, gpu in gpus.items():
            links |= {f"{link} of GPU {name}": is_up for link, is_up in gpu.links.items()}
        return _State(gpus, links)

    def _take_events(self) -> None:
        for event in self._events.take() if self._events else ():
            log.warning("%s.", event.text)
            if event.severity == "fatal" and event.text not in self._fatal_events:
                self._fatal_events.append(event.text)
            elif event.severity != "fatal":
                self._other_events[event] = clock.now()


def _unowned(gpu: Reading) -> int:
    return gpu.used_bytes - sum(size for pid, size in gpu.owners.items() if psutil.pid_exists(pid))
