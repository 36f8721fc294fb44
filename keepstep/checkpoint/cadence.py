"""Decides when each checkpoint tier is due, and which slot takes the snapshot. Pure: the time is passed in."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass

from keepstep.utils.units import Every

TIERS = ("memory", "local", "shared")  # the tiers that the leader manages. For the peer tier, see replication.py.
SLOTS = 4  # the newest snapshot, the next one, and one for each lower tier to copy from
MOST_SLOTS = SLOTS + 1  # with the peer tier, which keeps the last snapshot that it has replicated
PEER_BUFFERS = 2  # replica buffers per rank on the receiving node: the last snapshot, and the one that is arriving

_DAY = 86400
_FIRST_SAVE = 10  # seconds. An early save measures a tier's cost, and shows that it works.
_NODE_LIFE = 264 * _DAY  # Llama 3: 419 unplanned interruptions in 54 days on 2,048 nodes (arXiv 2407.21783)


def memory_interval(blocked: float, seconds_run: float = 0, failures: int = 0) -> float:
    """Seconds between snapshots that each stall training for `blocked` seconds, so that they cost 1% of the time.

    In a run that fails very often, Young and Daly's formula gives a shorter interval, which loses less in all.
    """
    if failures:
        return min(100 * blocked, math.sqrt(2 * blocked * seconds_run / failures))
    return 100 * blocked


def local_interval(blocked: float, copy: float | None, bytes_per_save: int, bytes_per_day: float) -> float:
    """Seconds between local saves: copying takes at most a tenth of the time, and disk wear stays within budget."""
    if copy is None:
        return _FIRST_SAVE
    return max(10 * copy, memory_interval(blocked), _DAY * bytes_per_save / bytes_per_day)


def shared_interval(copy: float | None, nodes: int, seconds_run: float, failures: int) -> float:
    """Seconds between shared saves, by Young and Daly's formula. This run's failures update a prior for the MTBF.

    The prior is a day at most, since people and schedulers end jobs too.
    """
    if copy is None:
        return _FIRST_SAVE
    between_failures = (min(_DAY, _NODE_LIFE / nodes) + seconds_run) / (1 + failures)
    return min(1800, math.sqrt(2 * copy * between_failures))


@dataclass
class Clock:
    every: Every
    step: int  # the step at which the tier was last saved or skipped
    time: float
    failures: int = 0  # consecutive failed saves
    retry_at: float | None = None

    def due(self, step: int, now: float, auto_interval: float) -> bool:
        if self.retry_at is not None:
            return now >= self.retry_at
        if self.every.steps:
            return step // self.every.steps > self.step // self.every.steps
        return now - self.time >= (auto_interval if self.every.auto else self.every.seconds or math.inf)

    def taken(self, step: int, now: float) -> None:
        self.step, self.time, self.retry_at = step, now, None

    def skipped(self, step: int) -> None:
        """Records a skipped save.

        A cadence in steps waits for its next multiple, while a cadence in seconds stays due.
        """
        self.step = step

    def settled(self, saved: bool, now: float) -> None:
        self.failures = 0 if saved else self.failures + 1
        if not saved:
            self.retry_at = now + min(30, 2.0 ** min(5, self.failures - 2))


def assign(
    due: Set[str], urgent: bool, held: Mapping[str, Set[int]], slots: int = SLOTS
) -> tuple[int | None, list[str]]:
    """The slot for this step's snapshot, if any, and the tiers that get it.

    `held` has the slots that are unavailable on any rank, by reason. A tier that is still copying is skipped, so
    work never piles up. Only an `urgent` save (a milestone, a stop) may queue behind another. The shared
    tier may take a slot that the local or the peer tier holds: that copy then fails its hashes, and is dropped. The
    slots that are held as `older` are taken last.
    """
    usable = set(range(slots)) - held["absent"] - held["newest"] - held["sealing"] - held["shared"]
    idle = usable - held["local"] - held.get("peer", set())
    can_save = {
        "memory": bool(idle),
        "local": bool(idle) and not held["local"],
        "shared": bool(usable) and len(held["shared"]) < (2 if urgent else 1),
    }
    tiers = [tier for tier in TIERS if tier in due and can_save[tier]]
    return (min(idle - held.get("older", set()) or idle or usable) if tiers else None), tiers


def older_slots(steps: Mapping[int, int], step: int, behind: int) -> set[int]:
    """The slots to leave alone at `step`, so that some snapshot is always at least `behind` steps old.

    `steps` has the step of each slot's snapshot.
    """
    oldest_needed = max((saved for saved in steps.values() if saved <= step - behind), default=0)
    return {slot for slot, saved in steps.items() if saved >= oldest_needed}
