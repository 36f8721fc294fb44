"""The closed formulas against a simulation, in which the real recovery rules answer random failures."""

import itertools
import random
from dataclasses import replace

import pytest

from keepstep.launch.recovery.policy import Failure, Limits, RecoveryState, decide
from keepstep.launch.submit import compose
from keepstep.trainer.plan import failures
from keepstep.trainer.plan.inputs import Work
from keepstep.utils import units

STEP = 10


def simulate(config, nodes, spares, every, saving, jobs=1500):
    """Goodput, the mean length of a job, and the share of jobs that ran out of spares."""
    plan, chance, names = config.plan, random.Random(0), map(str, itertools.count())
    limits, limit = Limits(nodes, nodes, 10, 0, False), units.seconds(config.launcher.time)
    between = plan.gpu_days_per_failure * 86400 / (8 * nodes)
    useful = held = short = step = 0
    for _ in range(jobs):
        known = RecoveryState(tuple(itertools.islice(names, nodes)), tuple(itertools.islice(names, spares)))
        now = plan.startup_seconds
        while (trained := chance.expovariate(1 / between)) + now < limit - saving:
            now, step, node, draw = now + trained, step + 1, chance.choice(known.active), chance.random()
            if draw < plan.job_share:
                tier, failure = "shared", Failure("lost", step, "a switch", known.active)
            elif draw < plan.job_share + plan.node_share:
                tier, failure = "local", Failure("lost", step, "a node", (node,))
            else:
                tier, failure = "memory", Failure("unknown", step, "software")
            useful += trained - trained % every[tier]
            now += config.recovery.silence_allowed(nodes) * (failure.kind == "lost")
            known, action = decide(known, failure, limits, now)
            if action.action == "new_job":
                now, short = now + saving * (tier == "local"), short + (tier == "local")
                break
            now += plan.restart_seconds
        else:
            useful, now = useful + max(0, limit - saving - now), limit
        held += now
    return useful / (held + jobs * plan.queue_seconds), held / jobs, short / jobs


@pytest.mark.parametrize(
    ("nodes", "spares", "overrides"),
    [
        (64, 0, "launcher.time=7d plan.queue_seconds=20000"),
        (256, 2, "launcher.time=2d plan.queue_seconds=3600 checkpoint.local.every=never checkpoint.peer.every=never"),
        (512, None, "launcher.time=1d plan.restart_seconds=2400 plan.spare_cover=0.9"),
    ],
)
def test_goodput_and_spares_match_the_simulation(nodes, spares, overrides):
    config = compose.compose(["model=llama3-70b", "recovery.replay_share=0", *overrides.split()])[0][0]  # as simulated
    work = Work(replace(config, resolved=replace(config.resolved, procs_per_node=8)))
    upkeep = failures.of(work, nodes, STEP, spares)
    every = upkeep.every | {"local": min(upkeep.every[tier] for tier in ("peer", "local", "shared"))}
    goodput, job, short = simulate(config, nodes, upkeep.spares, every, 12 * work.trained / 20e9)
    assert goodput < 0.97 and 1 - upkeep.goodput == pytest.approx(1 - goodput, rel=0.1)
    assert upkeep.job_seconds == pytest.approx(job, rel=0.06)
    if spares is None:
        assert short < 0.1 < simulate(config, nodes, upkeep.spares - 2, every, 0, 300)[2]


def test_replicas_in_memory_save_time_and_replays_cost_their_share():
    def goodput(*overrides):
        config = compose.compose(["model=llama3-70b", "launcher.time=7d", *overrides])[0][0]
        work = Work(replace(config, resolved=replace(config.resolved, procs_per_node=8)))
        return failures.of(work, 256, STEP, None).goodput

    assert goodput() > goodput("checkpoint.peer.every=never") == goodput("hardware.host_gib=16")
    assert goodput("train.deterministic=false") / goodput() == pytest.approx(1.0025)
