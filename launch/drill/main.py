"""The drill: trains a config briefly twice, undisturbed and under faults, and compares the results."""

import math
import sys
from dataclasses import replace
from pathlib import Path

from keepstep.errors import RunError
from keepstep.faults import MODULE
from keepstep.launch.config import LaunchConfig
from keepstep.launch.drill import faults, script, trainer, trial
from keepstep.launch.monitoring import format
from keepstep.launch.records import configs, exclusions
from keepstep.run import files, journal
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config
from keepstep.trainer.setup import validate
from keepstep.utils import units

_SIGNS = {"damaged checkpoint": ("checkpoint_damaged",), "preemption signal": ("stopping",)}


def drill(home: Path, config: LaunchConfig, report_file: Path | None) -> None:
    """Makes its runs under `home`. Raises RunError if a recovery fails, or the results differ."""
    is_script, flips = not isinstance(config, Config), False
    if isinstance(config, Config):
        validate.space(config, home, 0)
        flips = trainer.can_trace_a_flip(config)
    print(f"Training {faults.STEPS} steps undisturbed ...", file=sys.stderr)
    undisturbed = _train_undisturbed(home / "undisturbed", config)
    steps = script.steps_of(undisturbed) if is_script else faults.STEPS
    single_node = config.launcher.all_nodes == 1
    schedule = faults.schedule(steps, flips)
    planting = f"from keepstep.launch.drill import faults\nfaults.plant({single_node}, {steps}, {flips})\n"
    faulty = _prepare(home / "faults", config, steps, planting)
    print(f"Training them again under {len(schedule)} faults ...", file=sys.stderr)
    status = trial.run_to_end(faulty)
    rows = [_outcome(faulty, step, fault) for step, fault in schedule.items()]
    print(format.table([("fault", "detected", "training again", "steps lost", "resume", "result"), *rows]))
    if not flips and not is_script:
        print("No bit was flipped. That test needs replays, and three data-parallel nodes (one may be a spare).")
    if status["state"] != "finished":
        has_diverged = status["last_resume"] == "diverged"
        reason = f"The results DO NOT MATCH. {status['last_resume_reason']}" if has_diverged else status["cause"]
        same, conclusion = False, str(reason)
    elif is_script:
        same, conclusion = script.compare(undisturbed, faulty, lambda: _train_undisturbed(home / "again", config))
    else:
        same, conclusion = trainer.compare(undisturbed, faulty)
    print(f"\n{conclusion}")
    if report_file:
        from keepstep.launch.monitoring import report

        report.write([faulty], report_file, None)
    if not same or any(row[-1] != "ok" for row in rows):
        raise RunError(f"The drill failed. Its logs: keepstep logs {faulty.path}")


def _train_undisturbed(path: Path, config: LaunchConfig) -> RunFolder:
    run = _prepare(path, config, faults.STEPS, planting="")
    trial.run_to_finish(run, "The run fails with no fault")
    return run


def _prepare(path: Path, config: LaunchConfig, steps: int, planting: str) -> RunFolder:
    """Makes a trial run that excludes the same nodes as the real run.

    `planting` is the Python source that installs the trial's faults.
    """
    run = trial.prepare(path, _with_frequent_saves(config, every=max(1, faults.EVERY * steps // faults.STEPS)))
    with exclusions.editing(exclusions.file_of(run, configs.read(run))) as entries:
        entries |= exclusions.of_run(run, config)
    if not isinstance(config, Config):
        planting += "from keepstep.launch.drill import script_hooks\nscript_hooks.plant()\n"
    if planting:
        (run.code / f"{MODULE}.py").write_text(planting)
    return run


def _with_frequent_saves(config: LaunchConfig, every: int) -> LaunchConfig:
    """Saves to memory at each step, and to the local and shared tiers after `every` steps.

    A disabled memory or local tier stays disabled, but the shared tier is always enabled.
    """
    memory, local, shared = config.checkpoint.memory, config.checkpoint.local, config.checkpoint.shared
    memory = replace(memory, every="never" if memory.every == "never" else 1)
    local = replace(local, every="never" if local.every == "never" else every)
    shared = replace(shared, every=every, keep=2, keep_every=None)
    hang = config.recovery.hang_timeout
    hang = hang if hang == "auto" or units.seconds(hang) <= 300 else "5m"
    return replace(
        config,
        recovery=replace(config.recovery, hang_timeout=hang, on_divergence="stop"),
        checkpoint=replace(config.checkpoint, memory=memory, local=local, shared=shared),
    )


def _outcome(run: RunFolder, step: int, fault: str) -> tuple[str, ...]:
    if not (struck := files.read_json(faults.record(run.path, step))):
        return fault, "-", "-", "-", "-", "NOT REACHED"

    def first(path: Path, *kinds: str) -> JsonDict | None:
        after = (row for row in journal.Follower(path).rows() if row["time"] > struck["time"])
        return next(
            (r for r in after if r.get("kind") in kinds or (not kinds and r["attempt"] > struck["attempt"])), None
        )

    if fault == faults.FLIPPED_BIT:
        return _outcome_of_flip(run, struck["time"])
    noticed = first(run.events, *_SIGNS.get(fault, ("restart", "new_job")))
    back, resumed = first(run.metrics), first(run.events, "resume", "start")
    seconds = [f"{row['time'] - struck['time']:.1f} s" if row else "never" for row in (noticed, back)]
    checked = first(run.events, "resume_checked") or {"last_resume": "-"}
    is_ok = noticed and back and checked["last_resume"] != "diverged"
    lost = str(resumed["steps_lost"]) if resumed else "-"
    return fault, *seconds, lost, checked["last_resume"], "ok" if is_ok else "FAILED"


def _outcome_of_flip(run: RunFolder, struck: float) -> tuple[str, ...]:
    """The table row for the flipped bit.

    The fault counts as detected once a node is blamed, for which a spare may first have to recompute the step.
    """
    events = journal.Follower(run.events).rows()
    blamed = next((event["time"] for event in events if event.get("failure") == "miscomputed"), math.inf)
    resumed = next((e for e in events if e["time"] > blamed and e["kind"] in ("resume", "start")), None)
    back = next((row for row in journal.Follower(run.metrics).rows() if row["time"] > blamed), None)
    if not (resumed and back):
        return faults.FLIPPED_BIT, "never", "never", "-", "-", "FAILED"
    seconds = [f"{moment - struck:.1f} s" for moment in (blamed, back["time"])]
    return faults.FLIPPED_BIT, *seconds, str(resumed["steps_lost"]), "unchecked", "ok"
