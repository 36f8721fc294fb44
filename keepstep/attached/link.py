"""The part of an attached session that exists only within a run: it restores, checks, reports and saves each step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from keepstep import proof
from keepstep.attached import ddp, evidence
from keepstep.attached.data.batches import Batches
from keepstep.attached.forgotten import Forgotten
from keepstep.attached.loop_state import LoopState
from keepstep.attached.loop_watch import Knowledge
from keepstep.attached.metrics import Spikes
from keepstep.attached.pace import Pace
from keepstep.attached.state import ObjectState
from keepstep.attached.updates import Updates
from keepstep.checkpoint.manager import SaveSettings
from keepstep.checkpoint.objects import INTERNAL
from keepstep.checkpoint.progress import Progress
from keepstep.errors import CorruptCheckpointError, UserError
from keepstep.proof import Fingerprint
from keepstep.protocol import messages
from keepstep.session import Session, WorkerContext
from keepstep.utils.stopwatch import Stopwatch

_AHEAD_SECONDS = 20  # the most that a stop is delayed by, after its save, for the steps that will prove its resume
_PENDING = (
    "end_step was called with gradients that no optimizer has applied yet, and a restart would lose them. "
    "With gradient accumulation, call session.end_step() only after optimizer.step()"
)


@dataclass(frozen=True)
class AttachSettings:
    save: SaveSettings
    spike_rise: float  # recovery.spike
    overlap_copy: bool  # script.overlap_copy
    reopened_after: int = 0  # training goes on from a final checkpoint of this attempt or an earlier one
    may_skip: bool = False  # recovery.max_skipped_batches is not 0
    may_diverge: bool = False  # recovery.on_divergence=continue


@dataclass(frozen=True)
class Framework:
    """What differs if the loop is a framework's, and not the script's own."""

    first_step: int  # the steps that the framework has taken before, as by a checkpoint of its own
    roots: Mapping[str, Any]  # further objects to search for forgotten state, such as its callbacks


class RunLink:
    def __init__(
        self,
        worker: WorkerContext,
        settings: AttachSettings,
        objects: Mapping[str, Any],
        batches: Batches,
        loop_state: LoopState,
        framework: Framework | None,
    ) -> None:
        """Restores the objects if the run has a checkpoint."""
        self._settings, self._batches, self._watch = settings, batches, loop_state.watch
        self._evidence = evidence.Evidence(self._watch)
        self._client, self._world, start = worker.client, worker.world, worker.start
        self._is_own_loop = framework is None
        self._first_step = framework.first_step if framework and not start.resuming else 0
        self._forgotten = Forgotten(objects, framework.roots if framework else {})
        objects = {**objects, **self._forgotten.adopted}
        optimizers = [obj for obj in objects.values() if isinstance(obj, torch.optim.Optimizer)]
        self._optimizers = [getattr(obj, "optimizer", obj) for obj in optimizers]  # Accelerate's wrapper has no hooks
        self._overlaps_copy = settings.overlap_copy and self._world.device.type == "cuda" and bool(optimizers)
        self.state = ObjectState({**objects, INTERNAL: loop_state}, worker, self._overlaps_copy)
        self.state.optional = self._forgotten.modules
        if not ddp.fix_buckets() and self._world.size > 2:
            self.warn("With a static graph or sparse gradients, DDP may round differently after a restart.")
        batches.world, batches.ranks, batches.setup = self._world, self._world.size, self.state.setup
        self.session = Session(worker, self.state, settings.save, Stopwatch(torch.device("cpu")), self._refresh)
        self.session.explain = self._evidence.explain
        try:
            self.session.restore(lambda _: Progress(self._first_step, updates=self._first_step), self.state.load)
        except CorruptCheckpointError as error:
            self._client.report_and_wait(messages.CheckpointCorrupt(str(error)))
        if self._overlaps_copy:
            for optimizer in self._optimizers:
                optimizer.register_step_pre_hook(lambda *_: self.session.wait_for_snapshot())
        elif settings.overlap_copy:
            self.warn("script.overlap_copy has no effect: it needs a GPU, and an attached torch.optim optimizer.")
        self._resumed_step = self.session.step
        self._forgotten.watch(self.state.objects, is_first_start=not start.resuming)
        if not start.resuming:
            self._announce(self._forgotten.adopted)
        self._spikes = Spikes(settings.spike_rise if self._world.rank == 0 else 0, start.losses, start.accepted)
        self._updates = Updates(self._optimizers, objects.values(), start.skipped, settings.may_skip)
        self._updates.begin_step(self._resumed_step + 1)
        self.pace = Pace(self._optimizers, self._world.device, self._client)
        self.has_stopped = False  # the attempt has saved its last step, and may take steps that only serve the proof
        self.session.stopwatch.lap()

    def end_step(self, step: int, row: dict[str, Any], knows: Knowledge) -> bool:
        """Returns whether the script is to go on."""
        if self.has_stopped:
            return self._end_step_ahead(step, row)
        session = self.session
        self.pace.end_step(step)
        has_good_gradients = self._updates.end_step()
        self._look(step, knows)
        loss = None if self._updates.is_skipping else row.get("loss")
        is_bad = not (has_good_gradients and math.isfinite(loss or 0))
        own = [False, is_bad, self._spikes.check(step, loss)]
        fingerprint = self._agree(step, session.all_reduce(own, self._own_numbers(row)))
        if self._evidence.is_loop_anew and step == self._resumed_step + 1:  # there may be no step to compare
            session.report_verdict(self._evidence.verdict_on_loop())
        row = {name: value if value is None or math.isfinite(value) else None for name, value in row.items()}
        seconds = sum(session.stopwatch.lap().values())
        session.report_step(row | {"seconds": seconds}, fingerprint)
        if session.stopping:
            session.finish(final=False)
            self.has_stopped = True
            (too_slow,) = self._world.sum_over_ranks([proof.STEPS * seconds > _AHEAD_SECONDS])
            return session.comparison.needs_proof and not too_slow
        if self._world.device.type == "cuda" and not self._overlaps_copy:
            session.wait_for_snapshot()
            torch.cuda.current_stream().synchronize()
        self._updates.begin_step(step + 1)
        self.pace.begin_step()
        return True

    def finish(self) -> None:
        """Takes part in the step's all-reduce, which detects ranks that have ended a different number of steps."""
        if self._is_own_loop and not self._updates.has_updated:
            self._batches.give_back_last()
        self._agree(self.session.step, self.session.all_reduce([True, False, False], self._own_numbers({})))
        self.session.checkpoints.drain()  # `end_step` may be saving this same step
        self.session.finish(final=True)

    def _end_step_ahead(self, step: int, row: dict[str, Any]) -> bool:
        sums = self._world.sum_over_ranks(self._own_numbers(row))
        self.session.report_step_ahead(step, self._evidence.fingerprint(sums, self.session.hardware))
        return step < self.session.step + proof.STEPS

    def _own_numbers(self, row: dict[str, Any]) -> list[float]:
        drawn, self._batches.drawn = self._batches.drawn, []
        rates = evidence.rates_of(self._optimizers, self.state.objects)
        return self._evidence.own_numbers(self._world.rank, evidence.loss_of(row), drawn, rates)

    def _agree(self, step: int, sums: list[float]) -> Fingerprint:
        """Reads the sums of the step's all-reduce. Reports a step that is not finite or has spiked."""
        finishing, bad, spike, *numbers = sums
        if 0 < finishing < self._world.size:
            raise UserError(
                f"After step {self.session.step}, {finishing:.0f} of {self._world.size} ranks called finish, "
                "and the others end_step. All ranks must call end_step equally often."
            )
        if bad or spike:  # a script has no sample numbers, so the step number identifies the batch
            self._client.report_and_wait(messages.AnomalyFound(step, sample=step, spike=not bad, trials=[[]]))
        return self._evidence.fingerprint(numbers, self.session.hardware)

    def _look(self, step: int, knows: Knowledge) -> None:
        """Looks for state that a restart would lose. Most of that happens in the first steps."""
        if step == self._first_step + 1:
            certain, possible = self._forgotten.look_after_first_step(self._batches.loader)
            for text in possible if self._is_own_loop else ():
                self.warn(text)
            for text in certain:
                self._refuse(text)
        if step <= proof.STEPS and self._updates.has_pending_gradients():
            self._refuse(_PENDING)
        if self._is_own_loop and step <= proof.STEPS:
            self._watch.note_early_step(step, has_own_data=self._batches.loader is None)
        if self._is_own_loop and step == self._resumed_step + 1 and self._resumed_step:
            self._evidence.look_after_resume(step, self._batches.epoch, knows)

    def _refresh(self) -> int | None:
        changed = self._forgotten.changed_modules()
        for name, module in changed.items():
            self.state.add(name, module)
        self._announce(changed)
        self._batches.share_seen()
        return self.state.refresh()

    def _announce(self, adopted: Mapping[str, Any]) -> None:
        if adopted and self._world.rank == 0:
            text = f"Also saving {', '.join(adopted)}, which the script trains with and has not attached."
            self._client.event("adopted", text, names=list(adopted))

    def _refuse(self, text: str) -> None:
        if not self._settings.may_diverge:
            cause = f"{text}. Then `keepstep resume RUN --update-code`, or resume with recovery.on_divergence=continue."
            self._client.report_and_wait(messages.WorkerError(cause, is_fatal=True))
        self.warn(f"{text}.")

    def warn(self, text: str) -> None:
        if self._world.rank == 0:
            self._client.event("warning", text)
