"""A run's status in Prometheus's text format."""

import time

from keepstep.proof import VERDICTS
from keepstep.run.files import JsonDict

_STATES = ("queued", "running", "recovering", "finished", "stopped", "failed")
_GAUGES = {
    "step": "The last step that was taken.",
    "steps": "The number of steps that the run will take.",
    "loss": "The training loss of the last step.",
    "val_loss": "The validation loss of the last evaluation.",
    "tokens_per_s": "Training throughput, as the median of recent steps.",
    "mfu": "Model FLOPs utilisation, from 0 to 1.",
    "goodput": "The useful share of the time since submission.",
    "restarts": "The number of restarts after failures.",
}


def text(statuses: list[JsonDict]) -> str:
    """The exposition text for these results of `status.describe`. Unknown values are left out."""
    families: dict[tuple[str, str], list[str]] = {}

    def add(name: str, meaning: str, value: float | None, **labels: str) -> None:
        if value is not None:
            named = ",".join(f'{key}="{_escaped(label)}"' for key, label in labels.items())
            families.setdefault((f"keepstep_{name}", meaning), []).append(f"keepstep_{name}{{{named}}} {float(value)}")

    for status in statuses:
        run = status["run"]
        add("updated_timestamp_seconds", "When this was written.", time.time(), run=run)
        add("excluded_nodes", "Nodes in the run's exclusion list.", len(status["excluded_nodes"]), run=run)
        for key, meaning in _GAUGES.items():
            add(key.replace("per_s", "per_second"), meaning, status[key], run=run)
        for state in _STATES:
            add("state", "1 for the run's current state, else 0.", status["state"] == state, run=run, state=state)
        for verdict in VERDICTS:
            meaning = "1 for the result of checking the last resume, else 0."
            add("last_resume", meaning, status["last_resume"] == verdict, run=run, verdict=verdict)
        for cause, seconds in status["seconds"].items():
            add("wall_seconds", "Time since submission, by cause.", seconds, run=run, cause=cause)
        for tier, step in status["checkpoints"].items():
            add("checkpoint_step", "The newest saved step in each tier.", step, run=run, tier=tier)
    heads = {(name, meaning): [f"# HELP {name} {meaning}", f"# TYPE {name} gauge"] for name, meaning in families}
    return "".join(f"{line}\n" for family, lines in families.items() for line in heads[family] + lines)


def _escaped(label: str) -> str:
    return label.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
