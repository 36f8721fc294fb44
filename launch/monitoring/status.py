"""Builds a run's status from its run folder, checked against whether its job is really alive."""

import statistics
import time
from pathlib import Path

from keepstep.errors import UserError
from keepstep.launch import schedulers
from keepstep.launch.config import LaunchConfig
from keepstep.launch.monitoring import format, goodput, storage_status
from keepstep.launch.records import agent_errors, configs, exclusions, jobs, parents, rewinds
from keepstep.launch.schedulers.base import JobState
from keepstep.launch.schedulers.liveness import JobWatch
from keepstep.run import files, journal
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.utils import units

_SILENT_SECONDS = 15  # a live leader rewrites state.json every few seconds
_SUSPENDED = "The scheduler has suspended the job. The run goes on when the job is resumed."
_RECENT = 20  # steps


def describe(run: RunFolder, live: bool | None = None, job_state: JobState | None = None) -> JsonDict:
    """The status that `keepstep status --json` prints. Passing `live` and `job_state` saves a scheduler query."""
    if live is None:
        live, job_state = JobWatch(run).look()
    job, config = jobs.latest(run), configs.read(run)
    record = files.read_json(run.state)  # read second, so that a job that ends in between does not count as dead
    ours = job is not None and record.get("job") == job.number
    waiting_for = None
    if job and ours and record["state"] not in jobs.ENDED and (live or job.kind == "manual"):
        waiting_for = storage_status.waiting_for(run, record)
        # A manual job's only sign of life is its writes, so assume that it is alive during an outage.
        live = live or storage_status.write_problem(run) is not None
    if not job or (live and (not ours or job_state == "queued")):
        state, cause = "queued", None
    elif live:
        state, cause = _live_state(record, job_state, waiting_for)
    elif ours and record["state"] in jobs.ENDED:
        state, cause = record["state"], record.get("cause")
    else:
        state, cause = _silent_end(run, job, job_state, has_trained=ours)
    if job and state == "queued" and job_state:
        reason = _SUSPENDED if job_state == "suspended" else schedulers.get(job.kind).why_waiting(job)
        cause = " ".join(filter(None, dict.fromkeys((cause, reason, _about_exclusions(run, config))))) or None
    rows = rewinds.kept_rows(journal.tail(run.metrics), config)
    last, step = rows[-1] if rows else {}, rewinds.last_step(rows, config)
    evaluated = next((row for row in reversed(rows) if any(key.startswith("val_loss/") for key in row)), {})
    tokens = None if not last and config.resolved.rewind else config.workload_info.tokens_at(last)
    parent = parents.read(run, config)
    recent, ledger = rows[-_RECENT:], goodput.of(run, record)
    if state != "finished" and ledger.until:
        ledger.close(time.time(), dead_since=None if live else record.get("time", 0))
    pace = statistics.median(row["seconds"] for row in recent) if rows else None
    steps = config.workload_info.steps()
    in_memory = {"memory": record.get("snapshot"), "peer": record.get("replicated")} if ours else {}
    saved = in_memory | record.get("checkpoints", {})
    if config.checkpoint.remote.url:
        saved["remote"] = record.get("uploaded")
    waiting_since = None
    if job and (state in ("queued", "recovering") or (live and waiting_for)):
        waiting_since = max(job.time, last.get("time", 0))
    return {
        "run": str(run.path),
        "state": state,
        "cause": cause,
        "waiting_for": waiting_for if live else None,
        "waiting_since": waiting_since,
        "traceback": record.get("traceback") if ours and state == "failed" else None,
        "step": step,
        "steps": steps,
        "tokens": tokens,
        "total_tokens": None if tokens is None else config.workload_info.total_tokens(step, tokens),
        "script": config.script_name,
        "parent": parent and {"run": parent.name, "step": parent.step, "tokens": parent.tokens},
        "loss": last.get("loss"),
        "val_loss": next((row["val_loss"] for row in reversed(rows) if "val_loss" in row), None),
        "val_losses": {
            key.removeprefix("val_loss/"): evaluated[key] for key in evaluated if key.startswith("val_loss/")
        },
        **{key: _median(recent, key) for key in ("tokens_per_s", "all_tokens_per_s", "mfu", *format.SPLIT)},
        "memory_gib": last.get("memory_gib"),
        "free_gib": next((min(row["free_gib"]) for row in journal.tail(run.ranks)[-1:]), last.get("free_gib")),
        "seconds_since_step": time.time() - last["time"] if rows else None,
        "seconds_since_output": _since_output(run) if state == "running" and not rows else None,
        "seconds_left": pace * (steps - last["step"]) if pace and steps and state not in jobs.ENDED else None,
        "restarts": record.get("restarts", 0),
        "last_resume": record.get("last_resume"),
        "last_resume_reason": record.get("last_resume_reason"),
        "job_id": job.id if job else None,
        "workers": record["workers"] if state in ("running", "recovering") else [],
        "excluded_nodes": sorted(exclusions.of_run(run, config)),
        "checkpoints": {
            tier: step
            for tier, step in saved.items()
            if step and (tier in ("shared", "remote") or (live and state not in jobs.ENDED))
        },
        "nodes": _nodes(run, config) if state in ("running", "recovering") else {},
        "goodput": ledger.goodput,
        "seconds": ledger.seconds,
        "incidents": list(map(_described, ledger.incidents[-_RECENT:])),
    }


def _described(incident: JsonDict) -> JsonDict:
    unknown = {"seconds": None} if incident.get("steps_lost", 0) is None else {}
    return incident | unknown | {"text": goodput.sentence(incident)}


def _since_output(run: RunFolder) -> float | None:
    """The seconds since any rank printed. For a script that reports no steps, that is the only sign of progress."""
    logs = [path.stat() for path in run.logs.glob("rank-*.log")]
    return min((max(0, time.time() - log.st_mtime) for log in logs if log.st_size), default=None)


def _about_exclusions(run: RunFolder, config: LaunchConfig) -> str | None:
    """A hint that names the excluded nodes.

    A job may be queued because only those nodes are free, and the scheduler would not say so.
    """
    if not (nodes := sorted(exclusions.of_run(run, config))):
        return None
    names = units.show_names(nodes)
    return f"The run keeps off the excluded {names}. If no others are free, see `keepstep nodes release`."


def _live_state(record: JsonDict, job_state: JobState | None, waiting_for: str | None) -> tuple[str, str | None]:
    state, silence = record["state"], time.time() - record["time"]
    if state in jobs.ENDED:
        return state, record.get("cause")
    if job_state == "suspended":
        return "queued", None
    if waiting_for:
        return state, f"Waiting for storage: {waiting_for}."
    if silence > _SILENT_SECONDS and state != "queued":
        return "recovering", f"No leader has updated state.json for {units.show_seconds(silence)}."
    return state, record.get("cause")


def _silent_end(run: RunFolder, job: jobs.Job, job_state: JobState | None, has_trained: bool) -> tuple[str, str]:
    """The state and cause of a job that is over, and has not recorded its end."""
    when = "while the run was not training, or before it could save" if has_trained else "before it could train or save"
    if jobs.is_stop_requested(run, job.number):
        return "stopped", f"Stopped {when}."
    if job_state == "cancelled":
        return "stopped", f"The job was cancelled {when}."
    if errors := agent_errors.read(run, job.number):
        return "failed", errors[min(errors)]
    return "failed", (
        "The job ended without recording why: it was killed, or never started. "
        f"See {schedulers.get(job.kind).where_output_is(job)}. "
        "If it never started, the usual cause is that the nodes cannot see the Python environment or the run folder."
    )


def _median(rows: list[JsonDict], key: str) -> float | None:
    values = [row[key] for row in rows if row.get(key) is not None]
    return statistics.median(values) if values else None


def _nodes(run: RunFolder, config: LaunchConfig) -> dict[str, JsonDict]:
    """The latest telemetry sample of each node that still reports."""
    oldest = time.time() - 3 * max(10, config.launcher.all_nodes)
    return {row.pop("node"): row for row in journal.tail(run.nodes) if row["time"] > oldest}


def runs_in(path: Path) -> list[RunFolder]:
    if RunFolder(path).exists():
        return [RunFolder(path)]
    nested = [marker.parent for depth in ("*", "*/*") for marker in sorted(path.glob(f"{depth}/run.json"))]
    if not (runs := [run for run in map(RunFolder, nested) if run.exists()]):
        raise UserError(f"{path} is not a run folder, and holds none.")
    return runs


def describe_watched(run: RunFolder, watch: JobWatch) -> JsonDict:
    return describe(run, *watch.look())
