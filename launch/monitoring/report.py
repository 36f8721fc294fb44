"""`keepstep report`: writes one self-contained HTML page about one or more runs."""

import os
import time
from pathlib import Path

import jinja2
import numpy as np
import yaml
from plotly.offline import get_plotlyjs

from keepstep.errors import UserError
from keepstep.launch.monitoring import charts, curves, format, goodput, sweep
from keepstep.launch.monitoring.history import Array, History
from keepstep.run import files
from keepstep.run.folder import RunFolder

_SMOOTHING = 10  # steps
_INCIDENTS = 200
_GENERATIONS = 200
_SCALING = "scaling efficiency"


def write(folders: list[RunFolder], out: Path, target: float | None) -> None:
    if out.is_dir() or not out.parent.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"Cannot write {out}. Name an .html file in a folder that exists.")
    if target is not None and not 0 < target < 1e9:
        raise UserError("--target-loss must be a number above 0.")
    root = Path(os.path.commonpath([folder.path.parent for folder in folders]))
    runs = {str(folder.path.relative_to(root)): History(folder) for folder in folders}
    sections = [_section(name, run) for name, run in runs.items()]
    comparison = None
    if len(runs) > 1:
        scales = len({(run.config.workload_info.parallelism(), _ranks(run)) for run in runs.values()}) > 1
        results, speeds = _results(runs), _compare(runs, target, scales)
        tables = [speeds, results] if scales else [results, speeds]
        comparison = {"tables": tables, "scales": scales, "figures": _drawn(charts.of_several(runs))}
    page = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    html = page.render(title=", ".join(runs), sections=sections, comparison=comparison, plotly=get_plotlyjs())
    files.replace(out, html)


def _section(name: str, run: History) -> dict[str, object]:
    status = run.status
    facts = {
        "state": status["state"],
        "step": format.steps(status),
        **({"tokens": format.tokens(status)} if status["tokens"] else {}),
        "loss": format.maybe("{:.4f}", status["loss"]),
        "tokens/s": format.maybe("{:,.0f}", run.median("tokens_per_s")),
        **({"all tokens/s": f"{every:,.0f}"} if (every := run.median("all_tokens_per_s")) else {}),
        "MFU": format.maybe("{:.1%}", run.median("mfu")),
        "goodput": format.maybe("{:.1%}", status["goodput"]),
        "wall time": goodput.show_time(sum(status["seconds"].values())),
        "restarts": status["restarts"],
        **({"last resume": status["last_resume"]} if status["last_resume"] else {}),
    }
    incidents = [(time.strftime("%b %d %H:%M:%S", time.gmtime(i["time"])), goodput.sentence(i)) for i in run.incidents]
    figures = charts.of_one(run)
    return {
        "name": name,
        "cause": status["state"] != "finished" and status["cause"],
        "parent": status["parent"] and format.parent(status),
        "facts": facts,
        "scores": _score_table(run),
        "generations": _generations(run),
        "figures": _drawn(figures),
        "unknown": [title for title, figure in figures.items() if figure is None],
        "incidents": incidents[-_INCIDENTS:],
        "earlier": max(0, len(incidents) - _INCIDENTS),
        "config": _config(run),
    }


def _score_table(run: History) -> list[list[str]]:
    """The latest score of each name."""
    latest = {name: [*by_step.items()][-1] for name, by_step in curves.latest_scores(run).items()}
    rows = [[name, f"{step:,}", f"{value:.6g}"] for name, (step, value) in latest.items()]
    return rows and [["score", "step", "value"], *rows]


def _generations(run: History) -> list[list[str]]:
    """A table of the text that the model generated for `eval.prompts`, newest first."""
    events = run.kept(event for event in run.events if event["kind"] == "generation")
    replies = {(event["step"], event["prompt"]): event["reply"] for event in events}  # a replayed step has two
    newest = sorted(replies, key=lambda key: -key[0])[:_GENERATIONS]
    rows = [[f"{step:,}", prompt, replies[step, prompt]] for step, prompt in newest]
    return rows and [["step", "prompt", "reply"], *rows]


def _results(runs: dict[str, History]) -> list[list[str]]:
    """The table of results: the config keys that differ among the runs, and each run's last losses.

    The run with the lowest held-out loss comes first.
    """
    settings = dict(zip(runs, sweep.differences([run.config for run in runs.values()]), strict=True))
    named = sorted({key for run in runs.values() for key in run.named() if key.startswith("val_loss/")})
    rows = [["run", *next(iter(settings.values())), "step", "loss", "held-out loss", *named]]
    for name, run in sorted(runs.items(), key=lambda item: _last(item[1], "val_loss") or np.inf):
        losses = [_last(run, "loss"), _last(run, "val_loss"), *map(run.last_named, named)]
        rows.append(
            [name, *settings[name].values(), format.steps(run.status), *(format.maybe("{:.4f}", x) for x in losses)]
        )
    return rows


def _last(run: History, key: str) -> float | None:
    values = run.values(key)
    return float(values[-1]) if len(values) else None


def _drawn(figures: charts.Figures) -> dict[str, str]:
    return {title: figure.to_json() for title, figure in figures.items() if figure is not None}


def _config(run: History) -> str:
    return yaml.safe_dump(run.config.shareable(), sort_keys=False, allow_unicode=True)


def _compare(runs: dict[str, History], target: float | None, scales: bool) -> list[list[str]]:
    """The table of speeds. Uses validation loss if all runs have it, and else training loss over ten steps."""
    held_out = all(run.median("val_loss") is not None for run in runs.values())
    smoothed = {name: _curve(run, held_out) for name, run in runs.items()}
    if target is None:
        target = max((losses.min() for _, losses in smoothed.values() if len(losses)), default=0)
    loss = "held-out loss" if held_out else "loss"
    rows = [["run", "layout", "devices", f"time to {loss} {target:.4f}", "tokens/s per device"]]
    rows[0] += [_SCALING, "MFU", "peak memory", "GPU energy", "goodput"]
    for name, run in runs.items():
        (times, losses), config, speed = smoothed[name], run.config, _rank_speed(run)
        reached = times[losses <= target][:1]
        comparable = [other for other in runs.values() if _workload(other) == _workload(run) and _rank_speed(other)]
        base = min(comparable, key=_ranks, default=run)
        joules, memory = run.joules(), run.values("memory_gib")
        rows.append(
            [
                *(name, config.workload_info.layout(), str(_ranks(run))),
                goodput.show_time(reached[0]) if len(reached) else "not reached",
                format.maybe("{:,.0f}", speed),
                format.maybe("{:.0%}", speed and speed / (_rank_speed(base) or speed)),
                format.maybe("{:.1%}", run.median("mfu")),
                format.maybe("{:.1f} GiB", memory.max() if len(memory) else None),
                format.maybe("{:.3g} kWh", joules and joules / 3.6e6),
                format.maybe("{:.1%}", run.status["goodput"]),
            ]
        )
    if not scales:  # scaling efficiency would be only noise among runs of the same layout
        column = rows[0].index(_SCALING)
        rows = [[*row[:column], *row[column + 1 :]] for row in rows]
    return rows


def _curve(run: History, held_out: bool) -> tuple[Array, Array]:
    times, losses = run.steps["clock"], run.steps["val_loss" if held_out else "loss"]
    if held_out or len(losses) < _SMOOTHING:
        return times[~np.isnan(losses)], losses[~np.isnan(losses)]
    return times[_SMOOTHING - 1 :], np.convolve(losses, np.ones(_SMOOTHING) / _SMOOTHING, "valid")


def _ranks(run: History) -> int:
    return int(run.starts[-1]["ranks"]) if run.starts else run.config.ranks


def _rank_speed(run: History) -> float | None:
    speed = run.median("tokens_per_s")
    return speed and speed / _ranks(run)


def _workload(run: History) -> dict[str, object]:
    """The settings that two runs must share for their speeds to be comparable."""
    kept = ("model.", "adapter.", "precision.", "data.seq_len")
    return {key: value for key, value in run.config.workload.result_settings().items() if key.startswith(kept)}
