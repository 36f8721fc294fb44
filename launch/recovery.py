"""What to do about a failure. Pure: it knows no process, socket or clock."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Failure:
    kind: Literal["died", "error"]  # a worker vanished, or raised an exception
    step: int  # the last that the attempt finished
    cause: str
    traceback: str = ""


@dataclass(frozen=True)
class History:
    """The failures since the job last got further than before."""

    best_step: int = -1
    failures: tuple[Failure, ...] = ()


@dataclass(frozen=True)
class Restart:
    pass


@dataclass(frozen=True)
class GiveUp:
    cause: str
    traceback: str


def decide(history: History, failure: Failure, max_restarts: int) -> tuple[History, Restart | GiveUp]:
    earlier = () if failure.step > history.best_step else history.failures
    history = History(max(history.best_step, failure.step), (*earlier, failure))
    errors = [f for f in history.failures if f.kind == "error" and f.step == failure.step]
    if len(errors) > 1:
        first = errors[0]
        return history, GiveUp(f"{first.cause} (twice after step {first.step}, so it is no accident)", first.traceback)
    if len(earlier) >= max_restarts:
        hint = " If no one killed it, it may be out of memory." if "SIGKILL" in failure.cause else ""
        cause = f"{failure.cause}, after {len(earlier)} restarts with no new step (recovery.max_restarts).{hint}"
        return history, GiveUp(cause, failure.traceback)
    return history, Restart()
