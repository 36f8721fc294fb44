"""Lists this node's GPUs, and checks them and their links. `node` combines what the other modules read."""

import logging
import time
from collections.abc import Callable

from keepstep.launch.gpu_health.nvidia import card as card
from keepstep.launch.gpu_health.nvidia import gpus as gpus
from keepstep.launch.gpu_health.nvidia import handle as handle
from keepstep.launch.gpu_health.nvidia import older_than as older_than
from keepstep.launch.gpu_health.nvidia import without_fp8 as without_fp8
from keepstep.protocol.messages import Unhealthy

log = logging.getLogger(__name__)

_POLL_SECONDS = 20
_POLLS = 3  # bad polls in a row before a report, so that brief throttling does not move the run


def watch(report: Callable[[Unhealthy], None], find_problems: Callable[[], list[str]]) -> None:
    """Polls forever, and reports problems that persist."""
    in_a_row = 0
    while True:  # keep polling even if NVML shows no GPU, since that error may be transient
        time.sleep(_POLL_SECONDS)
        try:
            problems = find_problems()
        except Exception as error:  # pynvml raises more than its own errors, and one must not end the watch
            log.warning("Could not read the GPUs' health: %r. Trying again in %s s.", error, _POLL_SECONDS)
            continue
        in_a_row = in_a_row + 1 if problems else 0
        if in_a_row >= _POLLS:
            report(Unhealthy("; ".join(problems), settle_seconds=1.5 * _POLL_SECONDS))
