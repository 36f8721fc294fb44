"""Chooses the step that an attempt resumes from, tells the workers where its files are, and records the result."""

import logging
import time
from functools import partial
from pathlib import Path

from keepstep.checkpoint import shared
from keepstep.checkpoint.cadence import TIERS
from keepstep.checkpoint.manifest import Key, Manifest
from keepstep.errors import CorruptCheckpointError
from keepstep.launch.leader.checkpoints import proof
from keepstep.launch.leader.state.context import Context
from keepstep.launch.records import checkpoints
from keepstep.launch.recovery.catalog import NEARNESS, Catalog
from keepstep.proof import STEPS
from keepstep.protocol import messages
from keepstep.run import storage
from keepstep.run.files import JsonDict

log = logging.getLogger(__name__)

_BRIEF_SCAN_SECONDS = 1  # how long to wait for shared storage if it only has another copy of the step in memory
_PROOF_SECONDS = 60  # the most training that a proof may cost, if it has to go back to a checkpoint on a disk


class ResumePoint:
    manifest: Manifest | None  # the manifest of the chosen step; None if there is nothing to resume from

    def __init__(self, context: Context) -> None:
        self._context, nodes, corrupt = context, context.nodes, context.corrupt
        self._peers = {name: member.replicas for name, member in nodes.members.items()}
        replies = nodes.ask(dict.fromkeys(context.recovery.roster, messages.ListHeldFiles()))
        held_files = {node: list(filter(self._counts, reply.unpacked())) for node, reply in replies.items()}
        self.catalog = Catalog(held_files, context.claim)
        self.manifest = self.catalog.newest(corrupt.keys())
        had = context.record.state["checkpoints"].get("shared")
        last = context.recovery.failures[-1:]
        # A bad optimizer update shows only in the next step's loss, so go back far enough to repeat that update too.
        goes_back = bool(last and last[0].kind == "anomaly" and not last[0].recurred)
        # The shared tier's valid checkpoints, oldest first. None until that tier has been read.
        self._history: list[tuple[Path, Manifest]] | None = None
        self._tainted: list[tuple[Path, Manifest]] = []
        self._lacks_shared_copy = had == self.step
        if goes_back or self._goes_back_for_taint or not self._is_newest_in_memory(had or 0):
            stored = context.waiter.retry(f"reading {context.run.checkpoints}", self._read_shared, final=())
        else:
            stored = self._scan_shared_briefly() if had == self.step else []
        for entry in stored:
            if entry.problem and entry.step >= self.step and (0, entry.step) not in corrupt:
                self._give_up_on((0, entry.step), entry.problem)
        if not self.manifest and (corrupt or had):
            self._refuse_to_start_again(had)
        self._newest = self.step
        if goes_back and self._has_present_settings():
            self.manifest = self.catalog.newest(corrupt.keys(), before=last[0].step) or self.manifest
        self.to_keep = self.manifest  # if the job ends. Going back for a proof does not put the later step in doubt.
        if not goes_back and proof.is_needed(context):
            self.manifest = self._for_proof(may_start_anew=not (corrupt or had))
        self.expected, self._why_unchecked = proof.expected_after(context, self.manifest.key if self.manifest else None)
        self._on_disk = self.catalog.best_on_disk(corrupt.keys())
        self._loaded: list[messages.StateLoaded] = []
        on_disk = self._on_disk and self._on_disk[1]
        log.info(
            "The newest whole step is %d. On the nodes' disks: %s. Shared: %d.", self._newest, on_disk, self.last_shared
        )

    def _for_proof(self, may_start_anew: bool) -> Manifest | None:
        """The newest checkpoint after which enough steps are on record to prove a resume, if it is not too far back."""
        context, newest = self._context, self.manifest
        if not newest or newest.final or proof.expected_after(context, newest.key)[0].can_prove:
            return newest
        last_step, state = context.record.last_step, context.record.state
        older = self.catalog.newest(context.corrupt.keys(), before=min(newest.step, last_step - STEPS + 1))
        if not older:
            is_first_resume = state["last_resume"] is None  # else a run that keeps failing early would never advance
            return None if may_start_anew and is_first_resume and last_step <= STEPS else newest
        is_near = (newest.step - older.step) * state["step_seconds"] <= _PROOF_SECONDS
        is_worth_it = is_near or self.catalog.is_in(older.key, "memory") or state["last_resume"] == "diverged"
        return older if is_worth_it and proof.expected_after(context, older.key)[0].can_prove else newest

    def _has_present_settings(self) -> bool:
        """Whether the chosen step was saved with the current settings.

        If not, going further back would repeat steps under other settings, and change their result.
        """
        return bool(self.manifest and self.manifest.settings == self._context.config.workload.checkpoint_settings())

    def _counts(self, held_file: JsonDict) -> bool:
        attempt, rewind = held_file["part"]["attempt"], self._context.config.resolved.rewind
        is_rewound = rewind is not None and attempt <= rewind.attempt
        return not (is_rewound or self._context.recovery.is_tainted(attempt, held_file["part"]["step"]))

    def _is_newest_in_memory(self, last_shared: int) -> bool:
        """Whether the run can go on from memory, with no wait for shared storage."""
        if not self.manifest or self.step < last_shared or self.step in self._context.awaited:
            return False
        return self.catalog.is_in(self.manifest.key, "memory", "peer")

    def _scan_shared_briefly(self) -> list[shared.Stored]:
        try:
            return self._take_shared(*storage.within(_BRIEF_SCAN_SECONDS, self._survey))
        except OSError as error:
            log.info("Going on from memory, without the shared tier's copy: %s.", storage.reason(error))
            return []

    def _read_shared(self) -> list[shared.Stored]:
        """Reads the shared tier. Raises OSError if an unavailable checkpoint may be the best one to resume from."""
        stored, unavailable = self._survey()
        stored = self._take_shared(stored, unavailable)
        for step, error in unavailable.items():
            if step > self.step or (step == self.step and step in self._context.awaited):
                raise error
        return stored

    def _survey(self) -> tuple[list[shared.Stored], dict[int, OSError]]:
        run = self._context.run
        return run.while_mounted(partial(shared.survey, run.checkpoints, run.id))

    def _take_shared(self, stored: list[shared.Stored], unavailable: dict[int, OSError]) -> list[shared.Stored]:
        context = self._context
        stored = checkpoints.not_abandoned(stored, context.config)
        found = [(entry.path, entry.manifest) for entry in stored if entry.manifest]
        self._tainted = [(path, manifest) for path, manifest in found if context.recovery.is_tainted(*manifest.key)]
        tainted_paths = {path for path, _ in self._tainted}
        self._history = shared.current([entry for entry in stored if entry.path not in tainted_paths])
        self.catalog.add_stored(self._history)
        self.manifest = self.catalog.newest(context.corrupt.keys())
        self._lacks_shared_copy = self.step in unavailable
        return stored

    def _refuse_to_start_again(self, had: int | None) -> None:
        """Raises CorruptCheckpointError, since a run that has had checkpoints must not silently start from scratch.

        It returns only if silent corruption may have begun before the run's first checkpoint. Starting again is then
        correct.
        """
        context = self._context
        found, remedy = "; ".join(context.corrupt.values()), "Put back a good one, or start afresh in a new run.dir."
        if url := context.config.checkpoint.remote.url:
            remedy = f"Go on from the remote tier: keepstep resume {url} run.dir=NEW_FOLDER."
        if context.recovery.tainted:
            trusted = context.recovery.tainted[-1][1]
            if not found and (context.record.state["first_saved"] or 0) > trusted:
                return
            found = f"the steps after {trusted} may hold wrong numbers, and {found or 'no earlier one is left'}"
            remedy += " `keepstep resume --step N` goes on from a later one all the same."
        found = found or f"step {had} was saved, and {context.run.checkpoints} is now empty"
        raise CorruptCheckpointError(f"No checkpoint of this run is good: {found}. {remedy}")

    @property
    def step(self) -> int:
        return self.manifest.step if self.manifest else 0

    @property
    def trusted_step(self) -> int:
        """The last step that is not suspected of silent corruption.

        When a finished run is extended, its final checkpoint is trusted, since no earlier one was kept for a rollback.
        """
        if self.manifest and self.manifest.final:
            return self.step
        return min(self.step, int(self._context.record.state["trusted"]))

    @property
    def _goes_back_for_taint(self) -> bool:
        """Whether this resume is a rollback after silent corruption: nothing has been saved since it was detected."""
        tainted = self._context.recovery.tainted
        return bool(tainted) and (not self.manifest or self.manifest.attempt <= tainted[-1][0])

    @property
    def last_shared(self) -> int:
        if self._history is None:
            return min(self.step, int(self._context.record.state["checkpoints"].get("shared", 0)))
        usable = (m.step for _, m in self._history if m.step <= self.step and m.key not in self._context.corrupt)
        return max(usable, default=0)

    def is_in_shared_tier(self, step: int) -> bool:
        if self._history is None:
            return step <= int(self._context.record.state["checkpoints"].get("shared", 0))
        return any(m.step == step and m.key not in self._context.corrupt for _, m in self._history)

    @property
    def slot(self) -> int | None:
        return self.catalog.slot(self.manifest.key) if self.manifest else None

    @property
    def replicated(self) -> Key | None:
        """The replicated step that the peer tier must keep until it has a newer one."""
        return self.catalog.best_replicated(self.manifest.key, self._context.corrupt.keys()) if self.manifest else None

    def last_saves(self) -> dict[str, tuple[int, float]]:
        """For each tier: the last step saved there, and the age of that save in seconds."""
        steps = {"memory": self.step, "local": self._on_disk[1] if self._on_disk else 0, "shared": self.last_shared}
        return {tier: (steps[tier], time.monotonic() - self._context.saved_at[tier]) for tier in TIERS}

    def answer(self, asked: messages.NodeNeedsCheckpoint) -> None:
        assert self.manifest
        answers = []
        for need in asked.needs:
            own = need.rank if need.own_file else None
            found = self.catalog.source(self.manifest.key, asked.node, need.rows, self._peers, own, need.regions)
            answers.append(messages.CheckpointFiles(need.rank, found["manifest"], found["places"]))
        self._context.nodes.tell(asked.node, messages.Bundle.of(answers))

    def mark_corrupt(self, cause: str) -> None:
        if not self.manifest:
            raise CorruptCheckpointError(f"The checkpoint of run.init_from is damaged: {cause}")
        if self._lacks_shared_copy:  # the shared tier's copy could not be read yet, and may be good
            self._context.awaited.add(self.step)
        else:
            self._give_up_on(self.manifest.key, cause)

    def loaded(self, message: messages.StateLoaded, device: str) -> None:
        self._loaded.append(message)
        if len(self._loaded) == self._context.ranks:
            self._withdraw_tainted()
            self._announce(device)
            self._context.nodes.tell_all(messages.PruneLocal((0, 0), (self._context.attempt, -1), keep=self._on_disk))

    def _withdraw_tainted(self) -> None:
        """Withdraws the checkpoints that may hold silent corruption. Call it only after an earlier state has loaded.

        If a checkpoint cannot be withdrawn, recovery still skips it, but commands such as `export` would use it.
        """
        record = self._context.record
        for path, manifest in self._tainted:
            try:
                shared.withdraw(path, manifest)
            except OSError as error:
                record.event("warning", f"{path} may hold wrong numbers, and could not be removed: {error}")
        if self._goes_back_for_taint and not self.manifest:
            record.update(first_saved=None)
        earlier = filter(None, [self.manifest, *(manifest for _, manifest in self._tainted)])
        settings = self._context.config.workload.checkpoint_settings()
        if self._goes_back_for_taint and any(manifest.settings != settings for manifest in earlier):
            text = f"The run's settings were changed after step {self.step}. They now apply from that step on."
            record.event("warning", f"{text} This changes the result.")
        record.update(trusted=self.trusted_step)

    def _announce(self, device: str) -> None:
        record, ranks, step = self._context.record, self._context.ranks, self.step
        for problem in sorted({problem for message in self._loaded for problem in message.problems}):
            record.event(
                "checkpoint_damaged", f"Took another copy of step {step}: {problem}.", step=step, cause=problem
            )
        own_step = self._loaded[0].own_step
        step = own_step or step
        lost = max(0, record.last_step - step)
        details = {"attempt": self._context.attempt, "step": step, "ranks": ranks, "device": device, "steps_lost": lost}
        where = f"{ranks} {device.upper()} {'ranks' if ranks > 1 else 'rank'}"
        again = f" Steps to take again: {lost}." if lost else ""
        if self.manifest:
            far = max((tier for message in self._loaded for tier in message.tiers), key=NEARNESS.index)
            replicas = sorted(message.rank for message in self._loaded if {"peer", "replica"} & set(message.tiers))
            tier = "local" if far == "replica" else far
            note = f" ({len(replicas)} of them from another node's copy)" if replicas else ""
            text = f"Resumed from step {step}, from the {tier} tier, on {where}{note}.{again}"
            record.event("resume", text, **details, tier=tier, replica_ranks=replicas)
        else:
            origin = self._context.config.workload_info.origin()
            origin = f"the script's own checkpoint of step {own_step}" if own_step else origin
            unsaved = " No step had been saved." if lost and not (own_step or self._goes_back_for_taint) else ""
            record.event("start", f"Started from {origin} on {where}.{unsaved}{again}", **details)
        if self.manifest or lost:
            proof.note_start(self._context, self._why_unchecked)
        if (rewind := self._context.config.resolved.rewind) and step < rewind.step:
            text = f"The run was to go on from step {rewind.step}. Its changes now apply from step {step} on."
            record.event("warning", text)
        if self.step > record.last_step:
            first = record.last_step + 1
            text = f"The metrics lack steps {first} to {step}: the job ended before it could write them."
            record.event("warning", text, first_step=first, last_step=step)
        for tier, had in record.state["checkpoints"].items():
            if had > self._newest and not self._goes_back_for_taint:
                record.event(
                    "checkpoint_lost", f"Step {had} of the {tier} tier is gone or damaged.", tier=tier, step=had
                )
        record.update(
            state="running", checkpoints={t: min(had, step) for t, had in record.state["checkpoints"].items()}
        )

    def _give_up_on(self, key: Key, cause: str) -> None:
        self._context.corrupt[key] = cause
        text = f"Step {key[1]} is damaged: {cause}."
        self._context.record.event("checkpoint_damaged", text, step=key[1], cause=cause)
