"""Estimates checkpoint intervals, interruptions, spares and goodput. docs/guides/planning.md has the formulas."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from keepstep.checkpoint import cadence
from keepstep.trainer.plan.inputs import Work
from keepstep.utils import units

DAY = 86400


class Upkeep(NamedTuple):
    """The expected failures of a run, and what it spends on them: spares, saves and lost time."""

    spares: int
    spares_advised: int
    failures_per_day: float
    job_seconds: float  # a job's mean length
    every: dict[str, float]  # seconds between saves, by tier
    goodput: float


def of(work: Work, nodes: int, step: float, spares: int | None) -> Upkeep:
    """What failures and saves cost a run whose steps take `step` seconds. `spares=None` takes the advised number."""
    config, plan, size = work.config, work.config.plan, work.checkpoint_bytes
    rate, limit = nodes * work.per_node / plan.gpu_days_per_failure / DAY, units.seconds(config.launcher.time)
    node_rate, job_rate = rate * plan.node_share, rate * plan.job_share
    run_out = _poisson_tails(node_rate * limit)  # the chance that a job needs more than 0, 1, 2, ... spares
    advised = next(count for count, chance in enumerate(run_out) if chance <= 1 - plan.spare_cover or count >= nodes)
    spares = advised if spares is None else spares

    # The snapshot's copy to host memory overlaps one step.
    blocked = max(0, size / (nodes * work.per_node) / (1e9 * plan.host_gb_s) - step)
    held, saving = size / nodes * min(2, nodes), size / (1e9 * plan.storage_gb_s)
    wear = 1e12 * plan.disk_tb * config.checkpoint.local.drive_writes_per_day
    auto = {
        "memory": cadence.memory_interval(blocked),
        "local": cadence.local_interval(blocked, held / (1e9 * plan.disk_gb_s), int(held), wear),
        "shared": cadence.shared_interval(saving, nodes, 0, 0),
    }
    every = {}
    for tier in cadence.TIERS:
        given = units.every(getattr(config.checkpoint, tier).every)
        every[tier] = max(step, given.steps * step or given.seconds or (auto[tier] if given.auto else math.inf))
    every["shared"] = max(every["shared"], saving)  # a save that is due while one is under way is skipped

    sending = size / nodes / (1e9 * plan.peer_gb_s)
    every["peer"] = math.inf
    if _has_peer_tier(work, nodes, spares):
        given = units.every(config.checkpoint.peer.every)
        auto["peer"] = max(every["memory"], sending / config.checkpoint.peer.network_share)
        every["peer"] = max(step, sending, given.steps * step or given.seconds or auto["peer"])
    replays = config.recovery.replay_interval(config.is_deterministic or work.cpu)

    # A failure loses, on average, half the save interval of the best tier that survives it. Each job ends with a save.
    shared = min(every["shared"], limit)
    local = min(every["local"], shared) if nodes > 1 else shared
    off_node = min(local, every["peer"] + 2 * sending)  # a replica counts only once it has arrived
    memory = min(every["memory"], every["peer"], every["local"], shared)
    node_timeout = config.recovery.silence_allowed(nodes)
    lost = (rate - node_rate - job_rate) * (memory / 2 + plan.restart_seconds) + job_rate * (shared / 2 + node_timeout)
    lost += node_rate * (off_node / 2 + node_timeout + plan.restart_seconds)
    # A job lasts until its limit, a failure that ends it, or the loss of one node more than it has spares.
    both = node_rate + job_rate
    tails = itertools.islice(_poisson_tails(both * limit), min(spares + 1, int(2 * both * limit) + 30, 10**4))
    job = sum((node_rate / both) ** count * tail for count, tail in enumerate(tails)) / both if both else limit
    training = max(0, job - plan.startup_seconds - saving) / (job + plan.queue_seconds)
    overhead = blocked / memory + (1 / replays if replays else 0)
    return Upkeep(spares, advised, rate * DAY, job, every, training * math.exp(-lost) / (1 + overhead))


def _has_peer_tier(work: Work, nodes: int, spares: int) -> bool:
    """Whether the run would copy snapshots to peer nodes. It does not if the copies exceed the hosts' memory."""
    held = (cadence.MOST_SLOTS + cadence.PEER_BUFFERS) * work.checkpoint_bytes + work.offloaded_bytes
    return work.config.checkpoint.replicates and nodes + spares > 1 and held / nodes <= work.host_bytes


def _poisson_tails(mean: float) -> Iterator[float]:
    """The chance that a Poisson count is above 0, 1, 2, ..."""
    tail = -math.expm1(-mean)
    for count in itertools.count(1):
        yield max(0, tail)
        tail -= math.exp(count * math.log(mean) - mean - math.lgamma(count + 1)) if mean else 0
