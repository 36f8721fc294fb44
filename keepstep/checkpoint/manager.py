"""A worker's side of saving: it agrees with the other ranks on which tiers are due, and takes the snapshots.

Each rank votes with a list of objections. The votes are summed in the step's one all-reduce, so all ranks see the same
tally and make the same choice. A snapshot is written into a *slot*, a buffer of shared memory. It is *sealed* once its
hashes and its header are written. The agents and the leader then copy and commit it.
"""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from keepstep.checkpoint import cadence, manifest, replication
from keepstep.checkpoint.cadence import MOST_SLOTS, TIERS, Clock
from keepstep.checkpoint.manifest import Manifest
from keepstep.checkpoint.progress import Progress
from keepstep.checkpoint.replication import Held, Replication
from keepstep.checkpoint.slot import MappedSlot
from keepstep.checkpoint.snapshot import Snapshots
from keepstep.checkpoint.state import ShardedState
from keepstep.protocol import messages
from keepstep.protocol.client import AgentClient
from keepstep.utils.units import Every
from keepstep.world import World

# Why a slot cannot take a snapshot: a node lacks it, it is being hashed, or a lower tier is copying from it.
_HOLDS = ("absent", "sealing", "local", "shared")
# The objections: this step is not in shared storage, a snapshot would be slow, a tier is not due, a slot is held.
_BALLOT = ["unsaved", "slow", *(f"wait {t}" for t in TIERS), *replication.BALLOT]
_BALLOT += [f"{hold} {slot}" for hold in _HOLDS for slot in range(MOST_SLOTS)]
_REMIND_SECONDS = 60


@dataclass(frozen=True)
class SaveSettings:
    every: Mapping[str, Every]  # by tier
    keep_every: int | None  # steps between the checkpoints that are never pruned
    values: int  # the number of tensor elements in the whole state, over all ranks
    result_settings: dict[str, Any]  # the config keys that affect the training result, for the manifest
    format: int = manifest.FORMAT
    with_regions: bool = False  # ranks hold different columns or layers too, so the manifest lists regions
    network_share: float = 1  # the largest share of the time that the peer tier's automatic cadence may spend sending


class CheckpointManager:
    def __init__(
        self,
        state: ShardedState,
        settings: SaveSettings,
        world: World,
        client: AgentClient,
        start: messages.StartTraining,
        refresh: Callable[[], int | None],
    ) -> None:
        """`refresh` runs on all ranks before each snapshot.

        If the state has changed size, `refresh` returns the new number of tensor elements, and else None.
        """
        self._refresh, self._values = refresh, settings.values
        self._state, self._settings = state, settings
        self._world, self._client, self._start = world, client, start
        self._snapshots = self._new_snapshots()
        self._refresh_seconds = 0.0
        self._began = time.monotonic()
        self._clocks = {
            tier: Clock(settings.every[tier], step, self._began - age) for tier, (step, age) in start.last_saves.items()
        }
        self._copy_seconds = dict(start.copy_seconds)
        self._sealer = ThreadPoolExecutor(1)
        # The sealing task of each slot, oldest first. An entry stays until all ranks have sealed that slot.
        self._sealing: dict[int, Future[None]] = {}
        self._copying: dict[str, dict[int, int]] = {"local": {}, "shared": {}}  # by tier and step: the slot
        self._newest_slot = start.newest_slot  # the slot of the newest snapshot that all ranks hold
        self._steps: dict[int, int] = {}  # by slot: the step that this attempt has saved in it
        self._last_shared = start.last_saves["shared"][0]  # the last step that was sent to the shared tier
        self._durable: int | None = None  # the last step that was committed in the shared tier
        self._skip_reported_at: dict[str, float] = {}
        kept = Held(start.replicated, start.replicated_slot) if start.replicated else None
        every, step = settings.every.get("peer", Every()), start.last_saves["memory"][0]
        self.replication = Replication(every, settings.network_share, step, self._began, kept)
        # The mapping of the slot that the state was loaded from, kept until `slots` reuses it.
        self.loaded_slot: MappedSlot | None = None
        self.before_shared_save: Callable[[int], object] = lambda step: None  # a hook that runs on all ranks

    def join(self) -> None:
        self._snapshots.join()

    @cached_property
    def slots(self) -> messages.SlotsGiven:
        """This rank's slots. They are requested from the agent on first use, after the first step's peak in memory."""
        self._take_new_size()
        self._client.send(messages.NeedSlots(self._snapshots.bytes, self._world.spare_gpu_memory()))
        slots = self._client.receive(messages.SlotsGiven)
        idle = set(range(len(slots.paths))) - {self._newest_slot} - self.replication.slots
        first = min(idle, default=0)  # the slot that is written first
        self._snapshots.attach(
            slots.paths, slots.on_disk, first, partial(self._client.event, "warning"), self.loaded_slot
        )
        self.loaded_slot = None
        return slots

    @property
    def newest_step(self) -> int | None:
        """The newest step in the memory tier."""
        if self._newest_slot not in self._steps or "memory" not in self.slots.tiers:
            return None
        return self._steps[self._newest_slot]

    @property
    def last_shared_step(self) -> int:
        """The last step that was sent to the shared tier."""
        return self._last_shared

    def poll_copies(self) -> bool:
        """Takes in the results of finished saves. Returns whether a lower tier is still copying."""
        for result in self._client.save_results():
            if result.tier == "peer":
                self.replication.hear(result.saved, result.seconds)
                continue
            step, copying = result.key[1], self._copying[result.tier]
            del copying[step]
            if result.saved or not copying:  # else a newer save is already under way
                self._clocks[result.tier].settled(result.saved, time.monotonic())
            if result.saved:
                self._copy_seconds[result.tier] = result.seconds
            if result.saved and result.tier == "shared":
                self._durable = step
        return any(self._copying.values()) or self.replication.is_sending

    def drain(self) -> None:
        """Waits for all saves under way. After that, the current step may be saved once more."""
        self._client.mark("saving")
        for sealed in self._sealing.values():
            sealed.result()
        while self.poll_copies():
            time.sleep(0.02)
        self._durable = None

    def vote(self, step: int) -> list[float]:
        """This rank's objections: a 1 or a 0 for each item of `_BALLOT`."""
        objections = {f"absent {slot}" for slot in range(len(self.slots.paths), MOST_SLOTS)}
        self.poll_copies()
        now = time.monotonic()
        objections |= {f"wait {tier}" for tier in TIERS if not self._due(tier, step, now)}
        objections |= {f"{tier} {slot}" for tier, copies in self._copying.items() for slot in copies.values()}
        objections |= self.replication.objections(step, now, fits="peer" in self.slots.tiers)
        for slot, sealed in self._sealing.items():
            if sealed.done():
                sealed.result()  # re-raises any exception from the sealing thread
            else:
                objections.add(f"sealing {slot}")
        if self._durable != step:
            objections.add("unsaved")
        if self.slots.on_disk or not self._snapshots.attached:
            objections.add("slow")
        return [float(item in objections) for item in _BALLOT]

    def after_step(self, progress: Progress, tally: list[float], keep_behind: int = 0) -> None:
        """Takes a snapshot if the summed votes allow one. If slots suffice, one stays `keep_behind` steps old."""
        objections, held = self._count(tally)
        if keep_behind:
            held["older"] = cadence.older_slots(self._steps, progress.step, keep_behind)
        due = {tier for tier in TIERS if f"wait {tier}" not in objections}
        every = self._settings.keep_every
        is_milestone = bool(every and progress.step // every > self._last_shared // every)
        if is_milestone:
            due.add("shared")
        replicates = "wait peer" not in objections
        if replicates and self.replication.needs_snapshots:
            due.add("memory")
        slot, tiers = cadence.assign(due, is_milestone, held, MOST_SLOTS)
        if slot is not None and self._has_resized():
            return self.after_step(progress, self._world.sum_over_ranks(self.vote(progress.step)), keep_behind)
        for tier in due.difference(tiers):
            self._clocks[tier].skipped(progress.step)
            self._report_skip(tier, progress.step, held)
        if self.replication.is_late(progress.step, time.monotonic()):
            self._report_skip("peer", progress.step, held)
        if slot is not None:
            if "slow" in objections:
                self._client.mark("saving")
            self._take(slot, [*tiers, "peer"] if replicates else tiers, progress)

    def finish(self, progress: Progress, final: bool) -> None:
        """Returns once this step is committed in the shared tier, however many tries that takes."""
        self._clocks["shared"] = Clock(Every(steps=1), -1, 0)
        while True:
            self._client.mark("saving")
            objections, held = self._count(self._world.sum_over_ranks(self.vote(progress.step)))
            if "unsaved" not in objections:
                return
            if "wait shared" not in objections:
                slot, tiers = cadence.assign({"shared"}, True, held, MOST_SLOTS)
                if slot is not None and not self._has_resized():
                    self._take(slot, tiers, progress, final)
            time.sleep(0.02)

    def save_now(self, progress: Progress) -> None:
        """Returns once this step is committed in the shared tier. Unlike after `finish`, training then continues."""
        if progress.step != self._last_shared:
            self.finish(progress, final=False)
            self._clocks["shared"] = Clock(self._settings.every["shared"], progress.step, time.monotonic())

    def _new_snapshots(self) -> Snapshots:
        return Snapshots(self._state.state(), self._world.rank, self._world.device, self._settings.with_regions)

    def _take_new_size(self) -> bool:
        began = time.perf_counter()
        values = self._refresh()
        self._refresh_seconds = time.perf_counter() - began
        if values is not None:
            self._values, self._snapshots = values, self._new_snapshots()
        return values is not None

    def _has_resized(self) -> bool:
        """Whether the state has changed size. If so, waits for all saves and releases the slots.

        The next vote asks the agent for slots of the new size.
        """
        if not self._take_new_size():
            return False
        self.drain()
        self._sealing, self._steps, self._newest_slot = {}, {}, None
        self.replication.forget()
        del self.slots
        return True

    def _due(self, tier: str, step: int, now: float) -> bool:
        slots, clock, blocked = self.slots, self._clocks[tier], self._snapshots.cost() + self._refresh_seconds
        if tier == "shared" and self._remote_is_due(step, now):
            return True
        if tier not in slots.tiers or not (clock.every.steps or self._next_slot_is_ready()):
            return False
        copy = self._copy_seconds.get(tier)
        run_for = self._start.seconds_run + now - self._began
        if tier == "memory":
            interval = cadence.memory_interval(blocked, run_for, self._start.restarts)
        elif tier == "local":
            interval = cadence.local_interval(blocked, copy, slots.bytes_per_save, slots.bytes_per_day)
        else:
            interval = cadence.shared_interval(copy, self._start.nodes, run_for, self._start.restarts)
        return clock.due(step, now, interval)

    def _remote_is_due(self, step: int, now: float) -> bool:
        """Whether the remote tier needs a new shared checkpoint.

        It uploads only those, so its cadence triggers them too.
        """
        last, every = self._clocks["shared"], self._settings.every.get("remote", Every())
        return (
            step > last.step and last.retry_at is None and Clock(every, last.step, last.time).due(step, now, math.inf)
        )

    def _next_slot_is_ready(self) -> bool:
        """Whether the next slot is mapped and pinned.

        A time-based save waits for this, so that training does not block.
        """
        copying = {slot for copies in self._copying.values() for slot in copies.values()}
        busy = {self._newest_slot, *self._sealing, *copying, *self.replication.slots}
        idle = set(range(len(self.slots.paths))) - busy
        return self._snapshots.is_ready(min(idle)) if idle else self._snapshots.attached

    def _count(self, tally: list[float]) -> tuple[set[str], dict[str, set[int]]]:
        """The objections that any rank has made, and the slots that are held, by reason."""
        objections = {item for item, count in zip(_BALLOT, tally, strict=True) if count}
        held = {hold: {slot for slot in range(MOST_SLOTS) if f"{hold} {slot}" in objections} for hold in _HOLDS}
        for slot in [slot for slot in self._sealing if slot not in held["sealing"]]:
            self._newest_slot = slot
            del self._sealing[slot]
        has_memory_tier = self._clocks["memory"].every != Every() and MOST_SLOTS - len(held["absent"]) > 1
        held["newest"] = {self._newest_slot} if has_memory_tier and self._newest_slot is not None else set()
        self.replication.count(objections, time.monotonic())
        held["peer"] = self.replication.slots
        return objections, held

    def _report_skip(self, tier: str, step: int, held: dict[str, set[int]]) -> None:
        now = time.monotonic()
        if self._world.rank == 0 and now - self._skip_reported_at.get(tier, -math.inf) > _REMIND_SECONDS:
            self._skip_reported_at[tier] = now
            why = "it is still copying an earlier step" if held.get(tier) else "no snapshot slot is free"
            text = f"The {tier} tier skipped step {step} on all nodes: {why}. Training goes on."
            self._client.event("checkpoint_skipped", text, tier=tier, step=step)

    def _take(self, slot: int, tiers: list[str], progress: Progress, final: bool = False) -> None:
        if "shared" in tiers:
            self.before_shared_save(progress.step)
        self._client.send(messages.SlotTaken(slot))
        self._steps[slot] = progress.step
        snapshots = self._snapshots
        copied = snapshots.take(slot, self._state.state())
        lower = [tier for tier in tiers if tier != "memory"]
        self._clocks["memory"].taken(progress.step, time.monotonic())
        for tier in self._copying.keys() & tiers:
            self._clocks[tier].taken(progress.step, time.monotonic())
            self._copying[tier][progress.step] = slot
        if "peer" in tiers:
            self.replication.begin((self._start.attempt, progress.step), slot, time.monotonic())
        keep = self.replication.kept.key if self.replication.kept else None
        if "shared" in tiers:
            self._last_shared = progress.step
        without_files = Manifest(
            run=self._start.run_id,
            attempt=self._start.attempt,
            final=final,
            ranks=self._world.size,
            values=self._values,
            format=self._settings.format,
            settings=self._settings.result_settings,
            files=(),
            step=progress.step,
            samples=progress.samples,
            updates=progress.updates,
            loop=progress.loop if self._world.rank == 0 else {},
        )

        def seal() -> None:
            part = replace(without_files, files=(snapshots.seal(slot, copied),))
            self._client.send(messages.SlotSealed(slot, part.plain(), lower, keep))

        self._sealing[slot] = self._sealer.submit(seal)
