"""How long before a job's end the last save starts."""

from keepstep.launch.config import LaunchConfig, Launcher
from keepstep.run.files import JsonDict
from keepstep.utils import units

_LEAST_GRACE_SECONDS = 60  # a leader also waits for its exporters and hooks


def lead_time(launcher: Launcher, state: JsonDict) -> float:
    """How many seconds before the time limit to start the last save.

    The automatic value allows for a step, a save that is already running, and the last save itself.
    """
    if launcher.lead_time != "auto":
        return units.seconds(launcher.lead_time)
    if (save := state.get("copy_seconds", {}).get("shared")) is None:
        return min(300, units.seconds(launcher.time) / 4)
    return float(15 + 2 * state.get("step_seconds", 0) + 3 * save)  # the 15 s and the factors are a safety margin


def grace_period(config: LaunchConfig, state: JsonDict) -> float:
    """Seconds that a node needs between SIGTERM and SIGKILL: for the save, its upload, and a script's own exit."""
    seconds = lead_time(config.launcher, state)
    if config.launcher.lead_time != "auto":
        return seconds
    script = units.seconds(config.script.stop_timeout) if config.workload.traits.exit_when_done else 0
    return max(_LEAST_GRACE_SECONDS, seconds + script + 2 * float(state.get("copy_seconds", {}).get("remote", 0)))
