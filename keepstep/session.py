"""The session: what a training loop calls in order to survive failures.

A loop calls `restore` once, `end_step` after each step, and `finish` at the end. The session loads and snapshots the
state, shows progress to the hang watchdog, reports metrics, checks a resume against the steps that it takes again, and
makes all ranks stop at the same step.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from keepstep import faults, proof
from keepstep.checkpoint import restore
from keepstep.checkpoint.manager import CheckpointManager, SaveSettings
from keepstep.checkpoint.progress import Progress
from keepstep.checkpoint.shards import TensorShard
from keepstep.checkpoint.state import ShardedState
from keepstep.proof import Fingerprint, Verdict
from keepstep.protocol import messages
from keepstep.protocol.client import AgentClient
from keepstep.run.folder import RunFolder
from keepstep.utils.stopwatch import Stopwatch
from keepstep.world import World


@dataclass(frozen=True)
class WorkerContext:
    """What a worker has once it has joined its process group."""

    run: RunFolder
    world: World
    client: AgentClient
    start: messages.StartTraining
    placement: messages.Placement


class Session:
    """One rank's part in one attempt. All ranks must call its methods in the same order."""

    def __init__(
        self,
        worker: WorkerContext,
        state: ShardedState,
        settings: SaveSettings,
        stopwatch: Stopwatch,
        refresh: Callable[[], int | None] = lambda: None,
    ) -> None:
        """Pass `refresh` if the state's tensors may change in number or size. See `CheckpointManager`."""
        self._refresh = refresh
        self.worker = worker
        self.world = worker.world
        self.stopwatch = stopwatch
        self.progress = Progress()
        self.stopping = False  # the ranks have agreed that this step is the attempt's last
        self._client = worker.client
        self.state = state
        self._settings = settings
        self._keeps_step = False
        self._tally: list[float] | None = None  # the current step's votes on checkpoints, summed over the ranks
        self._expected = proof.Expected(**worker.start.expected)
        self._own_hardware = proof.hash_of(self.world.hardware())
        self.hardware = 0  # the sum of that over the ranks, from the first `all_reduce` on
        # Adds what the loop knows to a verdict, such as its likely cause. It must give all ranks the same verdict.
        self.explain: Callable[[Verdict], Verdict] = lambda verdict: verdict

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self.progress.step

    def restore(
        self, initialize: Callable[[list[TensorShard]], Progress], load: Callable[[], Progress] | None = None
    ) -> None:
        """Fills the state from the run's newest checkpoint, or has `load` do that. With none, `initialize` fills it."""
        worker = self.worker
        if worker.start.resuming and load:
            self.progress = load()
        elif worker.start.resuming:
            self.progress = restore.from_checkpoint(self.state.state(), self._client, worker.run.secret())
        else:
            self.progress = initialize(self.state.state())
            self._client.send(messages.StateLoaded(tiers=[], problems=[], own_step=self.step))
            self._expected = replace(self._expected, fingerprints=self._expected.fingerprints[self.step :])
        self.comparison = proof.Comparison(self._expected, self.step)
        self.state.restored(self.progress.updates)
        self.checkpoints = CheckpointManager(
            self.state, self._settings, self.world, self._client, worker.start, self._refresh
        )
        self._client.mark("compile")
        faults.point("step_begin", session=self)

    def wait_for_snapshot(self) -> None:
        """Call it before writing to the state. On a GPU, the last snapshot's copy overlaps the backward pass."""
        with self.stopwatch("checkpoint"):
            self.checkpoints.join()

    def all_reduce(self, *scalars: Tensor | Sequence[float]) -> list[float]:
        """Sums a step's scalars over the ranks. Call it once, after the update.

        The votes on saving and stopping travel in the same collective, so a step needs only one host sync.
        """
        with self.stopwatch("checkpoint"):
            faults.point("step_computed", session=self)
            # A vote asks for slots. If their size has changed, that drops the snapshot that has been resumed.
            vote = [] if self.comparison.is_pending else self.checkpoints.vote(self.step + 1)
        with self.stopwatch("communication"):
            own = [self._client.stop_requested, self._own_hardware]
            stop, hardware, *sums = self.world.sum_over_ranks(own, *scalars, vote)
        self.stopping, self.hardware = bool(stop), int(hardware)
        self._tally = sums[len(sums) - len(vote) :]
        return sums[: len(sums) - len(vote)]

    def begin_evaluation(self) -> None:
        """Until `end_step`, the hang watchdog allows the time of an evaluation, and not that of a step."""
        self._client.step = self.step + 1
        self._client.mark("evaluation")

    def end_step(self, *, samples: int, last: bool = False, **metrics: Any) -> None:
        """Reports the step, and takes a snapshot if one is due. `samples` counts all that the run has consumed.

        After the `last` step, or once `stopping` is set, the loop must call `finish`, which saves that step.
        """
        if self._tally is None:
            self.all_reduce()
        fingerprint = Fingerprint(metrics.get("loss"), samples, None, proof.hash_of(metrics.get("lr")), self.hardware)
        self.report_step(metrics | {"samples": samples}, fingerprint, samples, last)

    def remember(self, loop: dict[str, Any]) -> None:
        """Sets the loop's own state, as JSON, for later snapshots to save. It must be the same on all ranks."""
        self.progress = replace(self.progress, loop=loop)

    def keep_this_step(self) -> None:
        """Makes the coming `end_step` return only once the step is in shared storage."""
        self._keeps_step = True

    def report_step(self, row: dict[str, Any], fingerprint: Fingerprint, samples: int = 0, last: bool = False) -> None:
        """`end_step`, for a caller that has called `all_reduce`, and has the whole row of metrics."""
        tally, self._tally = self._tally, None
        assert tally is not None
        if verdict := self.comparison.take(fingerprint):
            self.report_verdict(self.explain(verdict))
        self.stopping &= not self.comparison.is_pending
        self.progress = self.progress.after_step(samples)
        self._client.step = self.step
        if self.world.rank == 0:  # before the snapshot, so that no saved step lacks its row
            saved = self.checkpoints.newest_step, self.checkpoints.replication.step
            row = row | {"fingerprint": self._plain(fingerprint)}
            self._client.send(messages.StepDone(self.step, time.time(), row, *saved))
        if last or self.stopping:
            return
        self._client.mark("step")
        with self.stopwatch("checkpoint"):
            faults.point("step_end", session=self)
            if self._keeps_step:
                self.checkpoints.save_now(self.progress)
            elif not self.comparison.is_pending:
                tally = tally or self.world.sum_over_ranks(self.checkpoints.vote(self.step))
                self.checkpoints.after_step(self.progress, tally, proof.STEPS if self.comparison.needs_proof else 0)
        self._keeps_step = False
        faults.point("step_begin", session=self)

    def report_verdict(self, verdict: Verdict) -> None:
        """Does not return if the run is to stop."""
        report = messages.ResumeChecked(verdict.name, verdict.reason, self.comparison.has_proved)
        if verdict.name == "diverged" and self._expected.stops:
            self._client.report_and_wait(report)
        if self.world.rank == 0:
            self._client.send(report)

    def report_step_ahead(self, step: int, fingerprint: Fingerprint) -> None:
        """Records a step that follows `finish` of a stopped attempt. Only its fingerprint is kept."""
        if self.world.rank == 0:
            self._client.send(messages.StepAhead(step, self._plain(fingerprint)))

    def finish(self, *, final: bool, target_met: float | None = None) -> None:
        """Returns once the last step is in shared storage. `final` says that the run is complete, not just stopped."""
        self.checkpoints.finish(self.progress, final)
        self._client.finish(messages.TrainingDone(self.step, final, target_met))

    def _plain(self, fingerprint: Fingerprint) -> dict[str, Any]:
        return fingerprint._asdict() | {"setup": self._expected.setup}
