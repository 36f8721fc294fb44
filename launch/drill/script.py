"""The drill of a user's script: its config, and the comparison of the hashes that `script_hooks` has recorded."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from keepstep.checkpoint import manifest
from keepstep.errors import RunError, warn
from keepstep.launch import schedulers
from keepstep.launch.config import LaunchConfig
from keepstep.launch.drill.script_hooks import digests_folder
from keepstep.launch.records import checkpoints, configs, project
from keepstep.launch.setup.resolve import resolve
from keepstep.run import files, journal
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder

_FEWEST_STEPS = 10  # with this many, each fault has a step of its own, with a checkpoint before it
_UNSEEDED_DATA = "Their batches differ. Seed the generators that the data set and its sampler make for themselves."
_NOT_REPEATABLE = (
    "If the script resumes from its own earlier output, turn that off. Else seed the generators that it makes for "
    "itself, and on a GPU add train.deterministic=true."
)
_UNSAVED_DATA = (
    "The batches differ first, so the data draws from a generator that is not saved. Make it an attribute of the data "
    "set or of the collator, or use a global one."
)
_NOT_ATTACHED = (
    "Attach what the update of that object reads. keepstep.variables attaches counters, tensors and generators. "
    "Take the data from session.batches, or derive it from session.step."
)


class Difference(NamedTuple):
    step: int
    rank: int
    names: list[str]

    def __str__(self) -> str:
        return f"in {', '.join(self.names)} at step {self.step}, on rank {self.rank}"


def config_of(given: LaunchConfig) -> LaunchConfig:
    schedulers.require(given.launcher)
    config = resolve(given)
    project.sources(config)  # refuses a project that is too large to copy, before anything is written
    repeats = f"{config.workload_info.name()} is run several times, and writes its own outputs again."
    warn(f"{repeats} It must not resume from them, in the drill or after it.")
    return config


def steps_of(undisturbed: RunFolder) -> int:
    """How many steps the drill has. Raises RunError if they are too few."""
    steps, name = _last_step(undisturbed), configs.read(undisturbed).workload_info.name()
    if not steps:
        raise RunError(f"{name} reports no steps. The drill needs keepstep.attach and end_step, or a Trainer.")
    if steps < _FEWEST_STEPS:
        raise RunError(f"{name} ends after {steps} steps, and the drill needs {_FEWEST_STEPS}. Have it train longer.")
    return steps


def compare(undisturbed: RunFolder, faulty: RunFolder, train_again: Callable[[], RunFolder]) -> tuple[bool, str]:
    """Returns whether the runs match, and a message for the user.

    If they differ, this trains once more without faults, to find out whether the script is deterministic at all.
    """
    if len({manifest.read(checkpoints.pick(run, None)).ranks for run in (undisturbed, faulty)}) > 1:
        return True, "The run went on with fewer nodes, which changes a script's batches. The results are not compared."
    steps = [_last_step(run) for run in (undisturbed, faulty)]
    difference = _first_difference(undisturbed, faulty)
    if not difference and steps[0] == steps[1]:
        return (True, f"All attached objects match, bit for bit, at each of the drill's {steps[0]} steps.")
    how = f"first {difference}" if difference else f"in their length: {steps[0]} steps undisturbed, and {steps[1]}"
    said = f"The results DO NOT MATCH. They differ {how}."
    print("Training undisturbed once more, to see whether the script repeats itself ...", file=sys.stderr)
    again = train_again()
    if without_faults := _first_difference(undisturbed, again):
        advice = _UNSEEDED_DATA if _batches_differ(undisturbed, again) else _NOT_REPEATABLE
        return False, f"{said}\nTwo undisturbed runs differ too, first {without_faults}. {advice}"
    advice = _UNSAVED_DATA if _batches_differ(undisturbed, faulty) else _NOT_ATTACHED
    return False, f"{said}\nTwo undisturbed runs are the same, so a restart loses some state. {advice}"


def _batches_differ(reference: RunFolder, other: RunFolder) -> bool:
    """Whether the first step whose fingerprints differ has other samples or another batch."""
    expected = {row["step"]: row["fingerprint"] for row in journal.tail(reference.metrics)}
    rows = sorted(journal.tail(other.metrics), key=lambda row: row["step"])
    for row in rows:
        then, now = expected.get(row["step"]), row["fingerprint"]
        if then and then != now:
            return any(then[part] != now[part] for part in ("samples", "batch"))
    return False


def _last_step(run: RunFolder) -> int:
    rows = journal.tail(run.metrics)
    return rows[-1]["step"] if rows else 0


def _first_difference(reference: RunFolder, other: RunFolder) -> Difference | None:
    expected = {(row["step"], row["rank"]): row["digests"] for row in _digests(reference)}
    # `session.finish` records hashes for one more step, which a run that is cut short lacks.
    last, found = _last_step(reference), []
    for row in _digests(other):
        if row["step"] <= last:
            digests = expected[row["step"], row["rank"]]
            if names := [name for name, digest in row["digests"].items() if digest != digests.get(name, digest)]:
                found.append(Difference(row["step"], row["rank"], names))
    return min(found, default=None)


def _digests(run: RunFolder) -> list[JsonDict]:
    return [files.read_json(path) for path in digests_folder(run.path).glob("*.json")]
