"""The step that an attempt starts from: chooses it, tells the workers where it is, and reports how the load went."""

import logging
import time
from functools import partial

from keepstep.checkpoint import shared
from keepstep.checkpoint.cadence import TIERS
from keepstep.checkpoint.manifest import Key, Manifest
from keepstep.errors import CorruptCheckpointError
from keepstep.protocol import messages
from keepstep.run.files import JsonDict
from launch.leader.context import Context
from launch.records import checkpoints
from launch.recovery.catalog import NEARNESS, Catalog
from trainer.config import result_settings

log = logging.getLogger(__name__)


class ResumePoint:
    listing: Manifest | None  # None: there is nothing to resume from

    def __init__(self, context: Context) -> None:
        self._context, nodes, corrupt = context, context.nodes, context.corrupt
        self._peers = {name: member.replicas for name, member in nodes.members.items()}
        replies = nodes.ask(dict.fromkeys(context.recovery.roster, messages.ListHoldings()))
        rewound_after = context.config.resolved.rewind.attempt if context.config.resolved.rewind else 0
        holdings = {
            node: [held for held in reply.files if held["part"]["attempt"] > rewound_after]
            for node, reply in replies.items()
        }
        choose = partial(context.run.while_mounted, partial(self._choose, holdings))
        stored = context.waiter.retry(f"reading {context.run.checkpoints}", choose, final=())
        for entry in stored:
            if entry.problem and entry.step >= self.step and (0, entry.step) not in corrupt:
                self._give_up_on((0, entry.step), entry.problem)
        had = context.record.state["checkpoints"].get("shared")
        if not self.listing and (corrupt or had):
            found = "; ".join(corrupt.values()) or f"step {had} was saved, and {context.run.checkpoints} is now empty"
            raise CorruptCheckpointError(
                f"No checkpoint of this run is good: {found}. Put back a good one, or start afresh in a new run.dir."
            )
        self._newest = self.step
        last = context.recovery.failures[-1:]
        if last and last[0].kind == "anomaly" and not last[0].recurred and self._has_present_settings():
            # A bad update shows only in the step after it, so that update is replayed too.
            self.listing = self.catalog.newest(corrupt.keys(), before=last[0].step) or self.listing
        self._on_disk = self.catalog.best_on_disk(corrupt.keys())
        self._loaded: list[messages.StateLoaded] = []
        on_disk = self._on_disk and self._on_disk[1]
        log.info(
            "The newest whole step is %d. On the nodes' disks: %s. Shared: %d.", self._newest, on_disk, self.last_shared
        )

    def _has_present_settings(self) -> bool:
        """False if the run was changed at this step. Earlier steps would then be replayed with another result."""
        config = self._context.config
        return bool(config.script_name or (self.listing and self.listing.settings == result_settings(config)))

    def _choose(self, holdings: dict[str, list[JsonDict]]) -> list[shared.Stored]:
        """Raises OSError if a checkpoint that is unavailable may be newer than all that can be read."""
        context = self._context
        stored, unavailable = shared.survey(context.run.checkpoints, context.run.id)
        stored = checkpoints.not_abandoned(stored, context.config)
        self._line = shared.current(stored)
        self.catalog = Catalog(holdings, self._line, context.attempt)
        self.listing = self.catalog.newest(context.corrupt.keys())
        self._lacks_shared_copy = self.step in unavailable
        for step, error in unavailable.items():
            if step > self.step or (step == self.step and step in context.awaited):
                raise error
        return stored

    @property
    def step(self) -> int:
        return self.listing.step if self.listing else 0

    @property
    def last_shared(self) -> int:
        usable = (m.step for _, m in self._line if m.step <= self.step and m.key not in self._context.corrupt)
        return max(usable, default=0)

    @property
    def slot(self) -> int | None:
        return self.catalog.slot(self.listing.key) if self.listing else None

    def last_saves(self) -> dict[str, tuple[int, float]]:
        """By tier: its last step, and that save's age in seconds."""
        steps = {"memory": self.step, "local": self._on_disk[1] if self._on_disk else 0, "shared": self.last_shared}
        return {tier: (steps[tier], time.monotonic() - self._context.saved_at[tier]) for tier in TIERS}

    def answer(self, need: messages.NeedCheckpoint) -> None:
        assert self.listing
        own = need.rank if need.own_file else None
        found = self.catalog.source(self.listing.key, need.node, need.rows, self._peers, own, need.regions)
        self._context.nodes.tell(need.node, messages.CheckpointFiles(need.rank, found["manifest"], found["places"]))

    def mark_corrupt(self, cause: str) -> None:
        if not self.listing:
            raise CorruptCheckpointError(f"The checkpoint of run.init_from is damaged: {cause}")
        if self._lacks_shared_copy:  # that one may be good
            self._context.awaited.add(self.step)
        else:
            self._give_up_on(self.listing.key, cause)

    def loaded(self, message: messages.StateLoaded, device: str) -> None:
        self._loaded.append(message)
        if len(self._loaded) == self._context.ranks:
            self._announce(device)
            self._context.nodes.tell_all(messages.PruneLocal((0, 0), (self._context.attempt, -1), keep=self._on_disk))

    def _announce(self, device: str) -> None:
        record, ranks, step = self._context.record, self._context.ranks, self.step
        for problem in sorted({problem for message in self._loaded for problem in message.problems}):
            record.event(
                "checkpoint_damaged", f"Took another copy of step {step}: {problem}.", step=step, cause=problem
            )
        lost = max(0, record.last_step - step)
        about = {"attempt": self._context.attempt, "step": step, "ranks": ranks, "device": device, "steps_lost": lost}
        where = f"{ranks} {device.upper()} {'ranks' if ranks > 1 else 'rank'}"
        again = f" Steps to take again: {lost}." if lost else ""
        if self.listing:
            far = max((tier for message in self._loaded for tier in message.tiers), key=NEARNESS.index)
            replicas = sorted(message.rank for message in self._loaded if "replica" in message.tiers)
            tier = "local" if far == "replica" else far
            note = f" ({len(replicas)} of them from another node's copy)" if replicas else ""
            text = f"Resumed from step {step}, from the {tier} tier, on {where}{note}.{again}"
            record.event("resume", text, **about, tier=tier, replica_ranks=replicas)
        else:
            config = self._context.config
            fresh = "the script's own initial state" if config.script_name else "fresh weights"
            origin = config.run.init_from or (config.model.source if config.model.is_pretrained else fresh)
            unsaved = " No step had been saved." if lost else ""
            record.event("start", f"Started from {origin} on {where}.{unsaved}{again}", **about)
        if (rewind := self._context.config.resolved.rewind) and step < rewind.step:
            text = f"The run was to go on from step {rewind.step}. Its changes now apply from step {step} on."
            record.event("warning", text)
        if step > record.last_step:
            first = record.last_step + 1
            text = f"The metrics lack steps {first} to {step}: the job ended before it could write them."
            record.event("warning", text, first_step=first, last_step=step)
        for tier, had in record.state["checkpoints"].items():
            if had > self._newest:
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
