"""Tests the nodes after a failure on GPUs, since an error message does not show which node is at fault."""

import logging
from dataclasses import replace

from keepstep.launch.leader.health.node_test import NodeTest
from keepstep.launch.leader.state.context import Context
from keepstep.launch.recovery import diagnosis
from keepstep.launch.recovery.policy import Failure

log = logging.getLogger(__name__)

_NOT_OF_GPUS = ("storage", "lost", "unfit", "paused", "miscomputed", "disputed", "mismatch")


def with_findings(context: Context, failure: Failure, had_gpus: bool, may_blame: bool) -> Failure:
    """Returns the failure, updated with the tests' findings. `had_gpus` is True if this job has trained on GPUs.

    All active nodes are tested at once, since the first to report an error is often only a victim of it.
    """
    config, nodes, active = context.config, context.nodes, context.recovery.active
    if config.train.device == "cpu" or failure.kind in _NOT_OF_GPUS:
        return failure
    needs_gpus = had_gpus or config.train.device == "cuda"
    test = NodeTest(config, nodes, "retest", needs_gpus)
    healths = test.check_drivers(active)
    if not (needs_gpus or any(health.gpus for health in healths.values())):
        return failure
    if not test.faults:  # otherwise the cause is known, and the restart need not wait
        test.check_product(list(healths))
    unfit = test.faults
    log.info("Tested %d nodes after the failure. Those that failed: %s.", len(healths), unfit)
    tested = diagnosis.with_node_tests(failure, unfit, healths, may_blame)
    if tested.kind == "unfit":  # a test loads torch's libraries, so a storage outage can make a good node fail it
        return replace(tested, excused=tuple(node for node in tested.nodes if node in context.outages.waiting()))
    return tested
