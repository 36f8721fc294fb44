"""`keepstep status` and `stop`: views of the run folder, checked against what is really alive."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launch import exclusions, jobs, journal
from trainer import files, units
from trainer.errors import UserError
from trainer.folder import RunFolder
from trainer.wire import Message

_SILENT_SECONDS = 120  # a leader rewrites state.json every few


def describe(run: RunFolder, job_is_over: bool = False) -> Message:
    live, job, config = not job_is_over and jobs.live(run), jobs.latest(run), run.config()
    record = files.read_json(run.state)  # after that look, so a job that ends in between is not taken for dead
    state, cause = record.get("state"), record.get("cause")
    ours = job is not None and record.get("job") == job.number
    if not job or (live and (not ours or (job.kind == "slurm" and jobs.slurm_state(job) == "PENDING"))):
        state, cause = "queued", None
    elif live and state not in jobs.ENDED and (silence := time.time() - record["time"]) > _SILENT_SECONDS:
        state, cause = "recovering", f"No leader has been heard of for {units.show_seconds(silence)}."
    elif not live and not (ours and state in jobs.ENDED):
        if jobs.file(run, job.number, "stop").exists():
            state, cause = "stopped", "Stopped before it could train or save."
        elif job.kind == "slurm" and jobs.slurm_state(job, over=True) == "CANCELLED":
            state, cause = "stopped", "The job was cancelled before it could train or save."
        else:
            state, cause = (
                "failed",
                "The job ended without a word: it was killed, or never started. See `keepstep logs`.",
            )
    rows = journal.tail(run.metrics)
    last = rows[-1] if rows else {}
    seconds = dict(record.get("seconds", {"useful": 0.0, "replayed": 0.0}))
    began = jobs.read(run, jobs.numbers(run)[0]).time if job else time.time()
    wall = max((time.time() if live else record.get("time", began)) - began, sum(seconds.values()))
    seconds["other"] = wall - sum(seconds.values())
    return {
        "run": str(run.path),
        "state": state,
        "cause": cause,
        "traceback": record.get("traceback") if ours and state == "failed" else None,
        "step": last.get("step", 0),
        "steps": config.steps,
        "loss": last.get("loss"),
        "val_loss": next((row["val_loss"] for row in reversed(rows) if "val_loss" in row), None),
        "tokens_per_s": _speed(rows[-20:]),
        "restarts": record.get("restarts", 0),
        "job_id": job.id if job else None,
        "workers": record["workers"] if state in ("running", "recovering") else [],
        "excluded_nodes": sorted(exclusions.of_run(run, config)),
        "checkpoints": {t: s for t, s in record.get("checkpoints", {}).items() if t == "shared" or live},
        "goodput": seconds["useful"] / wall if wall else 0.0,
        "seconds": seconds,
    }


def _speed(rows: list[Message]) -> float | None:
    return len(rows) / sum(1 / row["tokens_per_s"] for row in rows) if rows else None


def show(about: Message) -> str:
    losses = [f"{about[key]:.4f}{label}" for key, label in (("loss", ""), ("val_loss", " held out")) if about[key]]
    nodes = sorted({worker["node"] for worker in about["workers"]})
    lines = {
        "run": about["run"],
        "state": about["state"] + (f" (job {about['job_id']})" if about["job_id"] else ""),
        "cause": about["state"] != "finished" and about["cause"],
        "step": f"{about['step']:,} of {about['steps']:,}",
        "loss": ", ".join(losses),
        "speed": about["tokens_per_s"] and f"{about['tokens_per_s']:,.0f} tokens/s",
        "goodput": about["step"] and f"{about['goodput']:.0%}",
        "restarts": str(about["restarts"]),
        "workers": nodes and f"{len(about['workers'])} on {', '.join(nodes[:8])}{', ...' * (len(nodes) > 8)}",
        "excluded": ", ".join(about["excluded_nodes"]),
        "saved": ", ".join(f"step {step:,} ({tier})" for tier, step in about["checkpoints"].items()),
    }
    text = "\n".join(f"{label:<12}{value}" for label, value in lines.items() if value)
    return f"{about['traceback']}\n{text}" if about["traceback"] else text


def show_row(row: Message) -> str:
    held_out = f"  val_loss {row['val_loss']:.4f}" if "val_loss" in row else ""
    return (
        f"step {row['step']}  loss {row['loss']:.4f}  grad_norm {row['grad_norm']:.3f}  lr {row['lr']:.2e}  "
        f"{row['tokens_per_s']:,.0f} tokens/s{held_out}"
    )


def main(path: Path, as_json: bool, watch: bool) -> None:
    single = RunFolder(path).exists()
    nested = [marker.parent for depth in ("*", "*/*") for marker in sorted(path.glob(f"{depth}/run.json"))]
    runs = [RunFolder(path)] if single else [run for run in map(RunFolder, nested) if run.exists()]
    if not runs:
        raise UserError(f"{path} is not a run folder, and holds none.")
    while True:
        abouts = [describe(run) for run in runs]
        if as_json:
            print(json.dumps(abouts[0] if single else abouts, indent=None if watch else 2), flush=True)
        else:
            _draw(show(abouts[0]) if single else _table(path.resolve(), abouts), watch)
        if not watch or all(about["state"] in jobs.ENDED for about in abouts):
            return
        time.sleep(2)


def _draw(text: str, watch: bool) -> None:
    print(("\x1b[H\x1b[J" if sys.stdout.isatty() else "\n") * watch + text, flush=True)


def _table(root: Path, abouts: list[Message]) -> str:
    rows = [("run", "state", "step", "loss", "restarts")]
    for about in abouts:
        name, loss = about["run"].removeprefix(f"{root}/"), f"{about['loss']:.4f}" if about["loss"] else "-"
        rows.append((name, about["state"], f"{about['step']}/{about['steps']}", loss, str(about["restarts"])))
    return table(rows)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def amend(run: RunFolder, **fields: Any) -> None:
    """For a launcher whose agents are gone: state.json has one writer at a time."""
    state = {"workers": [], **files.read_json(run.state), **fields, "time": time.time()}
    files.replace(run.state, json.dumps(state))


def stop(run: RunFolder) -> int:
    if not jobs.live(run):
        print(f"{run.path} is not running: it is {describe(run)['state']}.")
        return 0
    print("Waiting for the run to save and stop ...", flush=True)
    first = jobs.numbers(run)[-1]
    while jobs.live(run) and (job := jobs.latest(run)) and (job.number == first or job.follows_step is not None):
        jobs.file(run, job.number, "stop").touch()
        if job.kind == "slurm":
            state = files.read_json(run.state)
            leaderless = state.get("job") == job.number and time.time() - state["time"] > _SILENT_SECONDS
            subprocess.run(["scancel", "--quiet", *["--state=PENDING"] * (not leaderless), str(job.id)], check=False)
        time.sleep(1 if job.kind == "slurm" else 0.1)
    about = describe(run)
    print(about["cause"])
    return int(about["state"] == "failed")
