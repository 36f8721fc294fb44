"""The first process of a pod. It starts an agent for each round of the job, and picks the pod's exit code.

A *round* is one rendezvous and the attempts that follow it. Where a SLURM job would submit the next job, the
pods stay, and meet again in the next round. A new pod joins the round that is training, or else that next one.

A round is training while it has a *live claim*: the newest file in `attempts/` starts an attempt, and a leader is still
updating state.json.
"""

import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import TypeVar

import psutil

from keepstep.errors import UserError
from keepstep.launch import processes
from keepstep.launch.config import secrets
from keepstep.launch.records import claims, configs, exclusions, jobs, state
from keepstep.launch.records.claims import Claim
from keepstep.launch.schedulers.kubernetes.client import ApiError
from keepstep.launch.schedulers.kubernetes.own_job import OwnJob
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder
from keepstep.utils import clock

T = TypeVar("T")

# A pod that exits with 0 completes the Job. With any other code it is replaced, unless `OwnJob.fail` was called.
LEFT, _FAILED, _USER_ERROR = 128 + signal.SIGTERM, 1, 2
# The pod fails after this many agents in a row have each failed within this time.
_EARLY_SECONDS, _MOST_EARLY_FAILURES = 30, 5
_PAUSE_SECONDS = 0.5
_ASIDE_SECONDS = 2  # the polling interval of a pod that idles on an excluded node
# An agent that stays stopped (SIGSTOP) for this many node timeouts is killed. By then the other nodes have given up on
# it.
_FROZEN_TIMEOUTS = 2


@cache
def _say_once(text: str) -> None:
    print(text, flush=True)


class Pod:
    def __init__(self, run: RunFolder, job: int, own_job: OwnJob, name: str, node: str) -> None:
        self._run, self._job, self._own_job, self._name, self._node = run, job, own_job, name, node
        self._waiter = storage.Waiter()
        self._config = self._waiter.retry("reading the config", partial(configs.read, run), storage.MISTAKES)
        self._agent: subprocess.Popen[bytes] | None = None
        self._terminated_at: float | None = None
        self._early_failures = 0

    def main(self) -> int:
        for number in processes.STOP_SIGNALS:
            signal.signal(number, self._pass_on)
        while (code := self._exit_code()) is None:
            if self._agent and self._is_released():
                return self._stand_aside()
            if self._is_excluded() and not self._was_innocent():
                if self._node in (pinned := self._pinned()):
                    self._idle_or_fail(pinned)
                elif self._release():
                    return self._stand_aside()
                elif not self._live_claim():
                    # No round is training, so exit: the Job may then place this pod's replacement on another node.
                    return LEFT
                time.sleep(_ASIDE_SECONDS)
            elif self._run_agent() == _USER_ERROR:
                return _USER_ERROR
            elif self._early_failures >= _MOST_EARLY_FAILURES and not self._end():
                return _FAILED
            time.sleep(_PAUSE_SECONDS)
        return code

    def _pass_on(self, number: int, _: object) -> None:
        if number == signal.SIGTERM and self._terminated_at is None:
            self._terminated_at = clock.now()
        if self._agent:
            self._agent.send_signal(number)

    def _exit_code(self) -> int | None:
        """The code to exit with, or None while the pod has work to do."""
        end = self._end()
        if end in ("finished", "stopped"):
            return 0
        if end:
            print(self._read(partial(files.read_json, self._run.state)).get("cause") or "A newer job has the run.")
            with suppress(ApiError):  # without the Role this fails, and the leader has already warned of that
                self._own_job.fail()
            return _FAILED
        if self._terminated_at is not None:
            return LEFT
        if self._is_stop_requested() and not self._live_claim():
            if not self._end():
                cause = "Stopped: `keepstep stop` was called."
                self._read(partial(state.amend, self._run, job=self._job, state="stopped", cause=cause))
            return self._exit_code()
        return None

    def _run_agent(self) -> int | None:
        """Runs one agent, and returns its exit code. Returns None if no agent should start now."""
        live = self._live_claim()
        # Start no agent if the job has ended, or if the leader has not yet noticed that this node's previous agent is
        # gone.
        if (live and self._node in live.recovery.roster) or self._end():
            return None
        round_, term = (live.round, live.term) if live else (self._next_round(), 1)
        arguments = "--job", str(self._job), "--job-id", round_, "--term", str(term)
        hidden = {name: value for name, value in self._config.launcher.env.items() if secrets.is_secret(name, value)}
        self._agent = agent = processes.spawn(self._run, "agent", str(self._run.path), *arguments, env=hidden)
        began = clock.now()
        self._watch(agent, round_)
        has_failed_early = agent.returncode != 0 and clock.since(began) < _EARLY_SECONDS and not self._must_leave()
        self._early_failures = self._early_failures + 1 if has_failed_early else 0
        return agent.returncode

    def _watch(self, agent: "subprocess.Popen[bytes]", round_: str) -> None:
        """Returns once the agent has exited."""
        last_running = clock.now()
        while True:
            with suppress(subprocess.TimeoutExpired):
                agent.wait(_PAUSE_SECONDS)
                return
            if psutil.Process(agent.pid).status() != psutil.STATUS_STOPPED:
                last_running = clock.now()
            is_frozen = clock.since(last_running) > _FROZEN_TIMEOUTS * self._config.node_timeout
            if is_frozen or (self._must_leave() and self._last_claim().round != round_):
                agent.kill()

    def _must_leave(self) -> bool:
        """Whether the pod has had SIGTERM, or the run was told to stop.

        `_watch` then kills an agent that is still at its rendezvous: it has nothing to save, and might wait there
        forever.
        """
        if self._terminated_at is not None:
            # By then the agent has reported the signal to its leader.
            return clock.since(self._terminated_at) > 2 * _PAUSE_SECONDS
        with suppress(OSError):  # it is tried again
            return storage.within(1, partial(jobs.is_stop_requested, self._run, self._job))
        return False

    def _live_claim(self) -> Claim | None:
        """The last claim of the round that is training, or None if no round is.

        If no leader is updating state.json, it takes several node timeouts to establish that.
        """
        claim = self._last_claim()
        if claim.action != "restart":
            return None
        is_live = state.is_kept_up(self._run, self._config.node_timeout, self._read)
        claim = self._last_claim()
        return claim if is_live and claim.action == "restart" else None

    def _next_round(self) -> str:
        return str(int(self._last_claim().round or 0) + 1)

    def _last_claim(self) -> Claim:
        claim = self._read(partial(claims.latest, self._run))
        return claim if claim.job == self._job else Claim()

    def _stand_aside(self) -> int:
        """Idles on an excluded node, so that anti-affinity keeps the Job's other pods off it.

        Returns once they all have nodes that are not excluded, or the Job or the exclusion ends.
        """
        print(f"{self._node} is out of this run. The Job starts a pod on another node.", flush=True)
        wanted = self._config.launcher.all_nodes
        while self._terminated_at is None and not self._end() and self._is_excluded():
            time.sleep(_ASIDE_SECONDS)
            with suppress(ApiError):  # it is tried again
                placed = set(filter(None, self._own_job.members().values()))
                status = self._own_job.status()
                if len(placed - self._excluded()) >= wanted or status.suspended or status.cancelled:
                    break
        return LEFT

    def _pinned(self) -> set[str]:
        try:
            return self._own_job.pinned_nodes()
        except ApiError:
            return set()

    def _idle_or_fail(self, pinned: set[str]) -> None:
        """Handles a pod that is pinned to an excluded node, and so cannot move.

        If too few usable nodes are left, this fails the run, since only a new Job can get other nodes.
        """
        _say_once(f"{self._node} is excluded, and this pod is pinned to it. It idles while the run has enough nodes.")
        launcher, stuck = self._config.launcher, sorted(pinned & self._excluded())
        usable = launcher.all_nodes - len(stuck)
        if usable < launcher.fewest_nodes and not self._live_claim() and not self._end():
            cause = (
                f"Too few nodes are left: the pods are pinned to their nodes, and {', '.join(stuck)} is excluded. "
                "`keepstep resume` starts a Job that keeps off excluded nodes."
            )
            self._read(partial(state.amend, self._run, job=self._job, state="failed", cause=cause))

    def _release(self) -> bool:
        try:
            self._own_job.release([self._node])
        except ApiError as error:
            _say_once(f"{self._node} is excluded, and this pod cannot make way for another: {error}")
            return False
        return True

    def _is_released(self) -> bool:
        """Whether this pod has been taken out of its Job.

        The leader does that to the pod of a lost node, which may later come back.
        """
        try:
            return self._name not in self._own_job.members()
        except ApiError:
            return False

    def _is_excluded(self) -> bool:
        return self._node in self._excluded()

    def _was_innocent(self) -> bool:
        """Lifts this node's exclusion if its last pod was only OOM-killed, and returns whether it did.

        There may be no leader to do this.
        """
        with suppress(ApiError, OSError, UserError):  # the node stays excluded
            return self._node in exclusions.release_innocent(self._run, self._config, self._own_job.out_of_memory())
        return False

    def _excluded(self) -> set[str]:
        return set(exclusions.of_run(self._run, self._config))

    def _is_stop_requested(self) -> bool:
        return self._read(partial(jobs.is_stop_requested, self._run, self._job))

    def _end(self) -> str | None:
        """How this job has ended, if it has. One that a newer job has replaced counts as failed."""
        recorded = self._read(partial(jobs.recorded_state, self._run, self._job))
        if recorded in jobs.ENDED:
            return recorded
        return None if self._read(partial(jobs.numbers, self._run))[-1:] == [self._job] else "failed"

    def _read(self, operation: Callable[[], T]) -> T:
        return self._run.retry(self._waiter, f"reading {self._run.path}", operation)
