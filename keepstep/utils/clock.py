"""Timeouts that do not run while this process is paused, as under `scontrol suspend` or on a frozen machine.

A process that was paused cannot tell whether its peers were silent meanwhile. So each timeout starts again on waking.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from keepstep.utils import threads

_TICK_SECONDS = 0.2
_PAUSE_SECONDS = 1.5  # a gap this long between two ticks is a pause


class Pause(NamedTuple):
    end: float  # when the pause ended, by time.monotonic
    seconds: float


class _Ticker:
    """Detects pauses: a thread reads the time often, and a long gap between two readings is one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_tick = time.monotonic()
        self._last_pause = Pause(-math.inf, 0)
        threads.restarting(self._run)

    def tick(self) -> Pause:
        with self._lock:
            now = time.monotonic()
            if now - self._last_tick > _PAUSE_SECONDS:
                self._last_pause = Pause(now, now - self._last_tick)
            self._last_tick = now
            return self._last_pause

    def _run(self) -> None:
        while True:
            self.tick()
            time.sleep(_TICK_SECONDS)


_tickers: dict[int, _Ticker] = {}  # by process id, since a fork inherits no thread


def last_pause() -> Pause:
    """The latest pause of this process, since the first call."""
    pid = os.getpid()
    if pid not in _tickers:
        _tickers.setdefault(pid, _Ticker())
    return _tickers[pid].tick()


def now() -> float:
    """`time.monotonic()`, for a moment that will be passed to `since`."""
    last_pause()  # starts the ticker, which must see any pause from here on
    return time.monotonic()


def since(moment: float) -> float:
    """Seconds since `moment`, or since the end of the last pause if that is later."""
    start = max(moment, last_pause().end)
    return time.monotonic() - start


def wait(attempt: Callable[[float], object], seconds: float) -> bool:
    """Whether `attempt` succeeds in time. It is given the seconds for which it may block, and returns its success."""
    began = now()
    while not attempt(max(0, seconds - since(began))):
        if since(began) >= seconds:
            return False
    return True


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Calls `is_done` until it returns True, for at most `seconds`, pauses included. Returns its last answer."""
    deadline = time.monotonic() + seconds
    while not (answer := is_done()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return answer
