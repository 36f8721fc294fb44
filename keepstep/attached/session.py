"""The session of a user's own training loop."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from keepstep.attached.data.batches import Batches
from keepstep.attached.link import AttachSettings, Framework, RunLink
from keepstep.attached.loop_state import LoopState
from keepstep.attached.loop_watch import Knowledge
from keepstep.attached.metrics import number
from keepstep.attached.variables import Variables
from keepstep.checkpoint.objects import INTERNAL
from keepstep.errors import UserError
from keepstep.proof import Verdict
from keepstep.session import WorkerContext

T = TypeVar("T")


def check_objects(objects: dict[str, Any]) -> None:
    for name, obj in objects.items():
        if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
            raise UserError(
                f"attach({name}=...) got a {type(obj).__name__}, which lacks state_dict or load_state_dict. "
                "For plain variables there is keepstep.variables."
            )
    if INTERNAL in objects:
        raise UserError(f"The name {INTERNAL} is taken. Attach that object under another.")


class AttachedSession:
    """Returned by `keepstep.attach`.

    Under plain python or torchrun it saves nothing, and only counts steps and epochs.
    """

    def __init__(self, objects: dict[str, Any]) -> None:
        check_objects(objects)
        self._objects = objects
        self._batches = Batches(self._warn, self._diverge)
        self._loop_state = LoopState(self._batches)
        self._link: RunLink | None = None
        self._step = 0
        # The script has read `step` or `epoch`, passed `epochs` or attached variables, so its loop can resume.
        self._knows_place = any(isinstance(obj, Variables) for obj in objects.values())
        self._knows_epoch = self._has_warned_of_place = False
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
        self._knows_place = self._knows_epoch = True
        return self._batches.epoch

    def connect(self, worker: WorkerContext, settings: AttachSettings, framework: Framework | None = None) -> None:
        """Restores the objects if the run has a checkpoint."""
        self._link = link = RunLink(worker, settings, self._objects, self._batches, self._loop_state, framework)
        self._step = link.session.step
        if link.state.final_attempt is not None:
            self._was_finished = link.state.final_attempt > settings.reopened_after
            self._reopened_at = None if self._was_finished else self._step
        self._loop_state.note_generators()

    def batches(self, loader: Iterable[T], epochs: int | None = None) -> Iterator[T]:
        """Yields the loader's batches, starting after those of the last saved step, until `epochs` epochs are done.

        With `epochs=None`, it stops at the end of the current epoch.
        """
        self._loop_state.restore_generators_again()
        if self._was_finished:
            self._warn("The script had already called finish, so `batches` gives no more batches.")
            return iter(())
        self._knows_place |= epochs is not None
        self._knows_epoch |= epochs is not None
        self._passes_asked += 1
        if self._passes_asked > 1 or self._batches.epoch > 0:
            self._require_place("for epoch in range(session.epoch, N)")
        return self._passes(loader, self._batches.epoch + 1 if epochs is None else epochs)

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Marks work that is not a training step, such as an evaluation.

        Each name gets its own hang timeout, which is measured on rank 0.
        """
        outer = self._phase
        self._mark(f"'{name}'")
        try:
            with self._link.pace.paused() if self._link else nullcontext():
                yield
        finally:
            self._mark("step" if self._phase == "step" else outer)  # a step may have ended inside
            self._loop_state.note_generators()

    def end_step(self, **metrics: Any) -> None:
        """Ends a step, on all ranks, and records rank 0's metrics. May take a snapshot, or raise SystemExit to stop."""
        link = self._link
        if (self.is_finished or self._was_finished) and not (link and link.has_stopped):
            raise UserError(f"end_step was called, but finish has ended this run's training at step {self._step}.")
        row = {name: number(name, value) for name, value in metrics.items()}
        if not self._passes_asked:
            self._require_place("for step in range(session.step, N)")
        self._step += 1
        self._phase = "step"
        self._loop_state.forget_restored_generators()
        if link:
            may_know_step = self._knows_place or self._passes_asked > 0 or self._has_custom_object()
            goes_on = link.end_step(self._step, row, Knowledge(may_know_step, self._knows_epoch))
            self.is_finished = link.has_stopped
            if not goes_on:
                raise SystemExit(0)
            self._loop_state.note_generators()

    def finish(self) -> None:
        """Call it on all ranks after the last step. Returns once the state is in shared storage."""
        if self._link and self._link.has_stopped:
            raise SystemExit(0)
        if self._link and not self.is_finished:
            # The final checkpoint already includes what the script does before `finish`. The restarted script has now
            # done it a second time, so load the checkpoint again.
            if self._was_finished or self._reopened_at == self._step:
                self._link.state.load()
            self._link.finish()
            self._mark("exit")
        self.is_finished = True

    def _passes(self, loader: Iterable[T], epochs: int) -> Iterator[T]:
        yield from self._batches.passes(loader, epochs)
        self._loop_state.note_generators()

    def _has_custom_object(self) -> bool:
        """Whether an attached object is not one of torch's, and so may keep the loop's count."""
        usual = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.GradScaler
        return not all(isinstance(obj, usual) for obj in self._objects.values())

    def _require_place(self, remedy: str) -> None:
        """Warns if the loop seems not to resume. It is no error, since an attached object may keep the count."""
        if not (self._knows_place or self._has_warned_of_place):
            self._has_warned_of_place = True
            self._warn(
                f"The loop seems to start anew after a restart, and so to train too long. Use `{remedy}`, or attach "
                "its counter with keepstep.variables."
            )

    def _diverge(self, reason: str) -> None:
        assert self._link
        self._link.session.report_verdict(Verdict("diverged", f"{reason}."))

    def _mark(self, phase: str) -> None:
        self._phase = phase
        if self._link:
            self._link.session.worker.client.mark(phase)

    def _warn(self, text: str) -> None:
        if self._link:
            self._link.warn(text)
