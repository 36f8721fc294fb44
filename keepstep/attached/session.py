"""The session of a user's own training loop."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from keepstep.attached import advice, ddp
from keepstep.attached.batches import Batches
from keepstep.attached.loop_state import LoopState
from keepstep.attached.metrics import Spikes, number
from keepstep.attached.pace import Pace
from keepstep.attached.state import ObjectState
from keepstep.checkpoint.manager import SaveSettings
from keepstep.checkpoint.objects import INTERNAL
from keepstep.checkpoint.progress import Progress
from keepstep.errors import CorruptCheckpointError, UserError
from keepstep.protocol import messages
from keepstep.session import Session, WorkerContext
from keepstep.utils.stopwatch import Stopwatch

T = TypeVar("T")


@dataclass(frozen=True)
class AttachSettings:
    save: SaveSettings
    spike_rise: float  # recovery.spike
    overlap_copy: bool  # script.overlap_copy
    reopened_after: int = 0  # training goes on from a final checkpoint of this attempt or an earlier one


class AttachedSession:
    """Returned by `keepstep.attach`.

    Under plain python or torchrun it saves nothing, and only counts steps and epochs.
    """

    def __init__(self, objects: dict[str, Any]) -> None:
        for name, obj in objects.items():
            if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
                raise UserError(
                    f"attach({name}=...) got a {type(obj).__name__}, which lacks state_dict or load_state_dict."
                )
        if INTERNAL in objects:
            raise UserError(f"The name {INTERNAL} is taken. Attach that object under another.")
        self._objects = objects
        self._batches = Batches(self._warn)
        self._loop_state = LoopState(self._batches)
        self._session: Session | None = None
        self._step = 0
        self._knows_place = False  # the script has read `step` or `epoch`, or passed `epochs`, so its loop can resume
        self._passes_asked = 0
        self._phase = "compile"  # for the hang watchdog
        self._was_finished = False  # the restored checkpoint was saved by `finish`
        self._reopened_at: int | None = None  # the step of such a checkpoint, if training is to go on from it
        self.is_finished = False

    @property
    def step(self) -> int:
        """The number of finished steps."""
        self._knows_place = True
        return self._step

    @property
    def epoch(self) -> int:
        """The number of finished passes of `batches`."""
        self._knows_place = True
        return self._batches.epoch

    def connect(self, worker: WorkerContext, settings: AttachSettings) -> None:
        """Restores the objects if the run has a checkpoint."""
        device, start = worker.world.device, worker.start
        optimizers = [obj for obj in self._objects.values() if isinstance(obj, torch.optim.Optimizer)]
        optimizers = [getattr(obj, "optimizer", obj) for obj in optimizers]  # Accelerate's wrapper has no hooks
        self._overlaps_copy = settings.overlap_copy and device.type == "cuda" and bool(optimizers)
        self._state = state = ObjectState({**self._objects, INTERNAL: self._loop_state}, worker, self._overlaps_copy)
        state.check()
        are_buckets_fixed = ddp.fix_buckets()
        self._session = session = Session(worker, state, settings.save, Stopwatch(torch.device("cpu")), state.refresh)
        try:
            session.restore(lambda _: Progress(), state.load)
        except CorruptCheckpointError as error:
            worker.client.report_and_wait(messages.CheckpointCorrupt(str(error)))
        if self._overlaps_copy:
            for optimizer in optimizers:
                optimizer.register_step_pre_hook(lambda *_: session.wait_for_snapshot())
        elif settings.overlap_copy:
            self._warn("script.overlap_copy has no effect: it needs a GPU, and an attached torch.optim optimizer.")
        if not are_buckets_fixed and worker.world.size > 2:
            self._warn("With a static graph or sparse gradients, DDP may round differently after a restart.")
        self._step = session.step
        if state.final_attempt is not None:
            self._was_finished = state.final_attempt > settings.reopened_after
            self._reopened_at = None if self._was_finished else session.step
        self._spikes = Spikes(settings.spike_rise if worker.world.rank == 0 else 0, start.losses, start.accepted)
        self._pace = Pace(optimizers, device, worker.client)
        session.stopwatch.lap()

    def batches(self, loader: Iterable[T], epochs: int | None = None) -> Iterator[T]:
        """Yields the loader's batches, starting after those of the last saved step, until `epochs` epochs are done.

        With `epochs=None`, it stops at the end of the current epoch.
        """
        self._loop_state.restore_generators_again()
        if self._was_finished:
            self._warn("The script had already called finish, so `batches` gives no more batches.")
            return iter(())
        self._knows_place |= epochs is not None
        self._passes_asked += 1
        if self._passes_asked > 1 or self._batches.epoch > 0:
            self._require_place("for epoch in range(session.epoch, N)")
        return self._batches.passes(loader, self._batches.epoch + 1 if epochs is None else epochs)

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Marks work that is not a training step, such as an evaluation.

        Each name gets its own hang timeout, which is measured on rank 0.
        """
        outer = self._phase
        self._mark(f"'{name}'")
        try:
            with self._pace.paused() if self._session else nullcontext():
                yield
        finally:
            self._mark("step" if self._phase == "step" else outer)  # a step may have ended inside

    def end_step(self, **metrics: Any) -> None:
        """Ends a step, on all ranks, and records rank 0's metrics. May take a snapshot, or raise SystemExit to stop."""
        if self.is_finished or self._was_finished:
            raise UserError(f"end_step was called, but finish has ended this run's training at step {self._step}.")
        row = {name: number(name, value) for name, value in metrics.items()}
        if not self._passes_asked:
            self._require_place("for step in range(session.step, N)")
        self._step += 1
        self._phase = "step"
        self._loop_state.forget_restored_generators()
        if session := self._session:
            self._pace.end_step(self._step)
            if self._step == 1 and session.world.rank == 0:
                for text in advice.warnings(self._objects, self._batches.loader):
                    self._warn(text)
            self._agree(session, row.get("loss"), is_finishing=False)
            row = {name: value if value is None or math.isfinite(value) else None for name, value in row.items()}
            session.report_step(row | {"seconds": sum(session.stopwatch.lap().values())})
            if session.stopping:
                session.finish(final=False)
                self.is_finished = True
                raise SystemExit(0)
            if session.world.device.type == "cuda" and not self._overlaps_copy:
                session.wait_for_snapshot()
                torch.cuda.current_stream().synchronize()
            self._pace.begin_step()

    def finish(self) -> None:
        """Call it on all ranks after the last step. Returns once the state is in shared storage."""
        if self._session and not self.is_finished:
            # The final checkpoint already includes what the script does before `finish`. The restarted script has now
            # done it a second time, so load the checkpoint again.
            if self._was_finished or self._reopened_at == self._step:
                self._state.load()
            self._agree(self._session, None, is_finishing=True)
            self._session.checkpoints.drain()  # `end_step` may be saving this same step
            self._session.finish(final=True)
            self._mark("exit")
        self.is_finished = True

    def _agree(self, session: Session, loss: float | None, is_finishing: bool) -> None:
        """Runs the step's one all-reduce, and reports a loss that is not finite or has spiked.

        `finish` takes part too, which detects ranks that have called `end_step` a different number of times.
        """
        is_bad = loss is not None and not math.isfinite(loss)
        bad, spike, finishing = session.all_reduce([is_bad], [self._spikes.check(self._step, loss)], [is_finishing])
        if 0 < finishing < session.world.size:
            raise UserError(
                f"After step {session.step}, {finishing:.0f} of {session.world.size} ranks called finish, "
                "and the others end_step. All ranks must call end_step equally often."
            )
        if bad or spike:  # a script has no sample numbers, so the step number identifies the batch
            anomaly = messages.AnomalyFound(self._step, sample=self._step, spike=not bad, trials=[[]])
            session.worker.client.report_and_wait(anomaly)

    def _require_place(self, remedy: str) -> None:
        """Warns if the loop seems not to resume. It is no error, since an attached object may keep the count."""
        if not self._knows_place:
            self._warn(f"The loop seems to start anew after a restart, and so to train too long. Use `{remedy}`.")
        self._knows_place = True

    def _mark(self, phase: str) -> None:
        self._phase = phase
        if self._session:
            self._session.worker.client.mark(phase)

    def _warn(self, text: str) -> None:
        if self._session and self._session.world.rank == 0:
            self._session.worker.client.event("warning", text)
