"""Formats a run's status and metrics as text."""

import shlex
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from keepstep.launch.monitoring import goodput
from keepstep.run.files import JsonDict
from keepstep.utils import units
from keepstep.utils.tables import table as table

SPLIT = ("compute_s", "communication_s", "data_s", "checkpoint_s")
_TRAINER_METRICS = ("loss", "grad_norm", "lr", "tokens_per_s")
_INCIDENTS = 5
_LABEL, _WIDTH = 12, 118


def summary(status: JsonDict) -> str:
    losses = [f"{status[key]:.4f}{label}" for key, label in (("loss", ""), ("val_loss", " held out")) if status[key]]
    mfu = maybe("{:.1%}", status["mfu"])
    lines = {  # those with no value are left out
        "run": status["run"],
        "state": status["state"] + (f" (job {status['job_id']})" if status["job_id"] else ""),
        "cause": status["state"] != "finished" and status["cause"],
        "waiting": (since := status.get("waiting_since")) and _waiting(since),
        "script": status.get("script"),
        "parent": status.get("parent") and parent(status),
        "step": (status["step"] or status["steps"]) and f"{steps(status)}{_time_left(status)}",
        "output": status["script"] and status["state"] == "running" and not status["step"] and _last_output(status),
        "tokens": status.get("tokens") and tokens(status),
        "loss": ", ".join(losses),
        "held out": ", ".join(f"{name} {loss:.4f}" for name, loss in status.get("val_losses", {}).items()),
        "speed": status["tokens_per_s"] and f"{speed(status)}, MFU {mfu}",
        "a step": status["compute_s"] and ", ".join(f"{key[:-2]} {status[key]:.3f} s" for key in SPLIT),
        "memory": status["memory_gib"]
        and f"{status['memory_gib']:.1f} GiB on rank 0; the fullest has {status['free_gib']:.1f} GiB free",
        "goodput": (status["step"] or status["seconds"]["useful"]) and _goodput(status),
        "restarts": str(status["restarts"]),
        "last resume": status.get("last_resume") and _last_resume(status),
        "saved": ", ".join(f"step {step:,} ({tier})" for tier, step in status["checkpoints"].items()),
        "nodes": status["workers"] and _nodes(status),
        "excluded": status["excluded_nodes"]
        and f"{', '.join(status['excluded_nodes'])} (keepstep nodes list --run RUN)",
    }
    text = "\n".join(f"{label:<{_LABEL}}{value}" for label, value in lines.items() if value)
    for number, incident in enumerate(status["incidents"][-_INCIDENTS:]):
        when, label = _show_moment(incident["time"]), "" if number else "incidents"
        indents = {"initial_indent": f"{label:<{_LABEL}}", "subsequent_indent": " " * (_LABEL + 2)}
        text += "\n" + textwrap.fill(f"{when}  {incident['text']}", _WIDTH, break_long_words=False, **indents)  # type: ignore[arg-type]
    if step := _next_step(status):
        text += f"\n{'next':<{_LABEL}}{step}"
    return f"{status['traceback']}\n{text}" if status["traceback"] else text


def _next_step(status: JsonDict) -> str | None:
    """The command that a run which has ended calls for."""
    where = shlex.quote(status["run"])
    if status["state"] == "finished":
        return f"keepstep report {where}" if status["script"] else f"keepstep export {where} OUT"
    if status["state"] == "failed" and "--update-code" in (status["cause"] or ""):  # the cause lies in the code
        return f"keepstep resume {where} --update-code"
    if status["state"] == "failed" and "NEW_ARGS" in (status["cause"] or ""):  # as after running out of memory
        return f"keepstep resume {where} -- SCRIPT NEW_ARGS"
    return f"keepstep resume {where}" if status["state"] in ("stopped", "failed") else None


def _last_output(status: JsonDict) -> str:
    seconds = status["seconds_since_output"]
    return "none yet" if seconds is None else f"last printed {goodput.show_time(seconds)} ago"


def _last_resume(status: JsonDict) -> str:
    is_in_cause = status["last_resume_reason"] in (status["cause"] or "")
    return f"{status['last_resume']}" + ("" if is_in_cause else f": {status['last_resume_reason']}")


def _waiting(since: float) -> str:
    return f"since {_show_moment(since)}, for {units.show_seconds(time.time() - since)}"


def _show_moment(moment: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(moment))


def steps(status: JsonDict) -> str:
    """Formats the progress as "STEP of TOTAL", or as "STEP" alone for a script, whose total is unknown."""
    return f"{status['step']:,} of {status['steps']:,}" if status["steps"] else f"{status['step']:,}"


def speed(measured: JsonDict) -> str:
    if every := measured.get("all_tokens_per_s"):
        return f"{measured['tokens_per_s']:,.0f} tokens/s trained, of {every:,.0f} in all"
    return f"{measured['tokens_per_s']:,.0f} tokens/s"


def tokens(status: JsonDict) -> str:
    return f"{status['tokens']:,} of {status['total_tokens']:,}" if status["total_tokens"] else f"{status['tokens']:,}"


def parent(status: JsonDict) -> str:
    origin = status["parent"]
    if origin["step"] is None:
        return str(origin["run"])
    text = f"{origin['run']} at step {origin['step']:,}"
    if status["script"]:  # its steps count on from there
        return text
    return f"{text}; with its steps, this run is at {origin['step'] + status['step']:,}"


def maybe(form: str, value: object) -> str:
    """Formats `value`, or gives "unknown" for None."""
    return "unknown" if value is None else form.format(value)


def _time_left(status: JsonDict) -> str:
    if not status["seconds_left"]:
        return ""
    step_seconds = status["seconds_left"] / (status["steps"] - status["step"])
    if status["state"] == "running" and status["seconds_since_step"] > 10 + 3 * step_seconds:
        return f", and no new step for {units.show_seconds(status['seconds_since_step'])}"
    return f", about {units.show_seconds(status['seconds_left'])} left"


def _goodput(status: JsonDict) -> str:
    wall, rest = sum(status["seconds"].values()), {c: s for c, s in status["seconds"].items() if c != "useful"}
    ranked = sorted(rest, key=rest.__getitem__, reverse=True)
    largest = [cause for cause in ranked[:4] if rest[cause] > max(0.05, wall / 1000)]
    causes = ", ".join(f"{goodput.CAUSES[cause]} {goodput.show_time(rest[cause])}" for cause in largest)
    if status["goodput"] is None:
        share = (
            f"unknown, since the script reports no steps. It ran for {goodput.show_time(status['seconds']['useful'])}"
        )
    else:
        share = f"{status['goodput']:.1%}"
    return f"{share} of {goodput.show_time(wall)}" + (f"; {causes}" if causes else "")


def _nodes(status: JsonDict) -> str:
    names, samples = sorted({worker["node"] for worker in status["workers"]}), status["nodes"]
    count = len(status["workers"])
    text = f"{count} {'workers' if count > 1 else 'worker'} on {units.show_names(names)}"
    if spares := len(samples.keys() - set(names) - set(status["excluded_nodes"])):
        text += f"; {spares} spare"
    heat = [(samples[n]["celsius"], n) for n in names if samples.get(n, {}).get("celsius") is not None]
    use = [(samples[n]["gpu_use"], n) for n in names if samples.get(n, {}).get("gpu_use") is not None]
    hottest = "hottest {1} at {0:.0f} °C".format(*max(heat)) if heat else "temperature unknown"
    idlest = "least GPU use {:.0%} on {}".format(*min(use)) if use else "GPU use unknown"
    return f"{text}; {hottest}, {idlest}"


def row(step: JsonDict) -> str:
    if not all(step.get(key) is not None for key in _TRAINER_METRICS):  # a user's script logs its own set of metrics
        given = (
            f"{key} {maybe('{:.6g}', value)}"
            for key, value in step.items()
            if key not in ("step", "attempt", "time", "fingerprint")
        )
        return "  ".join([f"step {step['step']}", *given])
    held_out = "".join(
        f"  {key} {step[key]:.4f}" for key in step if key.startswith("val_loss") and step[key] is not None
    )
    return (
        f"step {step['step']}  loss {step['loss']:.4f}  grad_norm {step['grad_norm']:.3f}  lr {step['lr']:.2e}  "
        f"{speed(step)}{held_out}"
    )


def runs(root: Path, statuses: list[JsonDict], settings: Sequence[Mapping[str, str]] = ()) -> str:
    """A table of runs. `settings` has each run's values of the keys that differ among them."""
    keys = list(settings[0]) if settings else []
    rows = [("run", "state", "step", *keys, "loss", "held-out loss", "goodput", "restarts")]
    for number, status in enumerate(statuses):
        name = status["run"].removeprefix(f"{root}/")
        losses = (f"{status[key]:.4f}" if status.get(key) else "-" for key in ("loss", "val_loss"))
        progress = f"{status['step']}/{status['steps']}" if status["steps"] else str(status["step"] or "-")
        values = (settings[number][key] for key in keys)
        share = maybe("{:.0%}", status["goodput"])
        rows.append((name, status["state"], progress, *values, *losses, share, str(status["restarts"])))
    return table(rows)
