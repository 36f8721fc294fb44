"""The leader runs attempts until the run is finished, stopped, or beyond help."""

import json
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from launch import jobs, recovery
from launch.leader.attempt import Attempt
from launch.leader.knowledge import Knowledge
from launch.leader.nodes import NodeLost, Nodes
from launch.leader.record import Record
from trainer import files
from trainer.checkpoint import shared
from trainer.config import Config
from trainer.errors import Damage
from trainer.folder import RunFolder
from trainer.wire import background

_JOIN_SECONDS = 600
T = TypeVar("T")


class Leader:
    def __init__(self, run: RunFolder, config: Config, job: int, listener: socket.socket) -> None:
        self._run, self._config, self._job = run, config, job
        self._nodes = Nodes(listener, run.secret())
        self._record = Record(run, job)

    def lead(self) -> None:
        background(self._await_stop_request)
        trace = ""
        try:
            state, cause, trace = self._attempts()
        except NodeLost as lost:
            state, cause = "failed", f"A node was lost: {lost}. `keepstep resume` continues the run."
        except Damage as damage:
            state, cause = "failed", str(damage)
        except Exception as error:
            state, cause, trace = "failed", f"The leader raised {error!r}", traceback.format_exc()
        with suppress(OSError):
            shared.fence(self._run.checkpoints, None)
        self._record.event(state, cause, **({"traceback": trace} if trace else {}))
        self._record.update(state=state, cause=cause, traceback=trace or None, workers=[])
        self._persist(self._record.flush)
        self._nodes.tell_all("end", state=state)

    def _attempts(self) -> tuple[str, str, str]:
        config, record = self._config, self._record
        known = Knowledge(self._nodes.gather(config.launcher.nodes, _JOIN_SECONDS))
        history = recovery.History()
        while True:
            attempt = Attempt(self._run, config, self._persist(self._claim), self._nodes, record, known)
            failure = attempt.run()
            if attempt.done and attempt.step >= config.steps:
                return "finished", f"Finished at step {attempt.step}.", ""
            if attempt.done:
                return (
                    "stopped",
                    f"Stopped at step {attempt.step}: {known.stop_cause or 'a worker got a signal'}.",
                    "",
                )
            if failure:
                history, action = recovery.decide(history, failure, config.recovery.max_restarts)
                if isinstance(action, recovery.GiveUp):
                    return "failed", action.cause, action.traceback
                text = f"{failure.cause}. Restarting the workers."
                record.event("restart", text, step=failure.step, cause=failure.cause, traceback=failure.traceback)
                record.update(state="recovering", restarts=record.state["restarts"] + 1, workers=[])

    def _claim(self) -> int:
        number = 1 + max((int(path.stem) for path in self._run.attempts.glob("[0-9]*.json")), default=0)
        shared.fence(self._run.checkpoints, number)  # first, since it also frees space
        claim = json.dumps({"job": self._job, "time": time.time(), "nodes": sorted(self._nodes.members)})
        if not files.create(self._run.attempts / f"{number:04d}.json", claim):
            raise RuntimeError(f"another job has claimed attempt {number}")
        return number

    def _persist(self, write: Callable[[], T]) -> T:
        """Waits for a full disk to get room."""
        told = False
        while True:
            try:
                return write()
            except OSError as error:
                if not told:
                    self._record.event("warning", f"The run folder cannot be written: {error}. Waiting for it.")
                told = True
                time.sleep(1)

    def _await_stop_request(self) -> None:
        while not jobs.file(self._run, self._job, "stop").exists():
            time.sleep(0.2)
        self._nodes.inbox.put({"kind": "stop", "cause": "`keepstep stop` was called"})
