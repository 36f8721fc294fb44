"""Builds the report's charts of time and hardware, as Plotly figures. `curves` has the training curves."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from xml.sax.saxutils import escape

from keepstep.launch.monitoring import curves, format, goodput
from keepstep.launch.monitoring.figures import AMBER, BLUE, GREEN, GREY, RED, hover_note, new_figure
from keepstep.launch.monitoring.history import History

Figures = dict[str, Any]  # by title

_CAUSE_COLOURS = (GREEN, AMBER, "#7fb8e8", BLUE, GREY, "#8d96a7", "#9b7fd6", RED, "#f08a7e", "#3d4350")
_GAUGES = {
    "GPU use": "gpu_use",
    "GPU power (W)": "watts",
    "GPU temperature (°C)": "celsius",
    "Network, received (bytes/s)": "received_per_s",
    "Network, sent (bytes/s)": "sent_per_s",
}
_MOST_NODES = 48


def of_one(run: History) -> Figures:
    if not len(run.steps["step"]):
        figures = {"Where the time went": _time_by_cause({"": run})}
        if not run.config.workload.traits.always_attaches and run.starts:
            figures |= {"Nodes and incidents": _timeline(run)} | {
                title: _gauge(run, key) for title, key in _GAUGES.items()
            }
        return figures
    figures = {
        **curves.of(run),
        "Where the time went": _time_by_cause({"": run}),
        "Nodes and incidents": _timeline(run),
        "Throughput": _throughput(run),
        "A step of rank 0": _step_breakdown(run),
        "Each rank's own time in a step": _rank_heatmap(run),
    }
    return figures | {title: _gauge(run, key) for title, key in _GAUGES.items()}


def of_several(runs: dict[str, History]) -> Figures:
    by_tokens, by_time = new_figure("tokens", "loss"), new_figure("minutes in jobs", "loss")
    for name, run in runs.items():
        (tokens, losses), (times, _) = run.series("tokens", "loss"), run.series("clock", "loss")
        if run.parent and run.parent.tokens:  # a branch goes on from its parent's curve
            tokens = tokens + run.parent.tokens
        if run.config.workload_info.tokens_at({}) is not None:
            by_tokens.add_scatter(x=tokens, y=losses, name=escape(name))
        by_time.add_scatter(x=times / 60, y=losses, name=escape(name))
    return {"Loss by tokens": by_tokens, "Loss by time": by_time, "Where the time went": _time_by_cause(runs)}


def _time_by_cause(runs: dict[str, History]) -> Any:
    walls = [sum(run.status["seconds"].values()) for run in runs.values()]
    unit, per = ("hours", 3600) if max(walls) > 7200 else ("seconds", 1)
    figure = new_figure(unit, "", barmode="stack", height=max(300, 120 + 40 * len(runs)), yaxis_type="category")
    if len(runs) == 1:
        seconds = next(iter(runs.values())).status["seconds"]
        values = [seconds[cause] / per for cause in goodput.CAUSES]
        shares = [f"{seconds[cause] / (walls[0] or 1):.1%}" for cause in goodput.CAUSES]
        is_unknown = next(iter(runs.values())).status["goodput"] is None
        labels = list((goodput.CAUSES | ({"useful": "the script ran"} if is_unknown else {})).values())
        figure.add_bar(x=values, y=labels, text=shares, orientation="h", marker_color=_CAUSE_COLOURS)
        return figure.update_yaxes(autorange="reversed")
    for (cause, label), colour in zip(goodput.CAUSES.items(), _CAUSE_COLOURS, strict=True):
        values = [run.status["seconds"][cause] / per for run in runs.values()]
        figure.add_bar(x=values, y=list(map(escape, runs)), name=label, orientation="h", marker_color=colour)
    return figure


def _timeline(run: History) -> Any:
    """Charts each node's role over time, with the incidents.

    For a large job it shows the nodes that had incidents, and others up to `_MOST_NODES`.
    """
    failures = [incident for incident in run.incidents if "seconds" in incident]
    named = [node for incident in failures for node in incident["nodes"]]
    stints = run.stints(named, _MOST_NODES)
    shown = sorted(list(dict.fromkeys([*named, *(stint.node for stint in stints)]))[:_MOST_NODES])
    rows = ["the run", *map(escape, shown)]
    figure = new_figure("UTC", "", height=max(300, 100 + 18 * len(rows)), xaxis_type="date", barmode="overlay")
    for role, colour in (("training", "#a9c4f2"), ("spare", "#e1e5ec")):
        in_role = [stint for stint in stints if stint.role == role]
        lengths, starts = [1000 * (s.end - s.start) for s in in_role], _dates([s.start for s in in_role])
        y = [escape(stint.node) for stint in in_role]
        figure.add_bar(x=lengths, base=starts, y=y, name=role, orientation="h", marker_color=colour, hoverinfo="y+name")
    marks = [(i, escape(node)) for i in failures for node in [n for n in i["nodes"] if n in shown] or ["the run"]]
    notes = [hover_note(goodput.sentence(incident)) for incident, _ in marks]
    x, marker = _dates([incident["time"] for incident, _ in marks]), {"symbol": "x", "size": 11, "color": RED}
    figure.add_scatter(
        x=x, y=[row for _, row in marks], name="incident", mode="markers", marker=marker, hovertext=notes
    )
    return figure.update_yaxes(type="category", categoryorder="array", categoryarray=rows[::-1])


def _throughput(run: History) -> Any:
    figure = new_figure("step", "tokens/s", yaxis_rangemode="tozero", showlegend=True)
    x, y = run.series("step", "tokens_per_s")
    figure.add_scatter(x=x, y=y, name="tokens/s", mode="lines", line_color=BLUE)
    x, y = run.series("step", "mfu")
    if not len(x):
        return figure.update_traces(name="tokens/s (MFU is unknown)")
    figure.add_scatter(x=x, y=y, name="MFU", mode="lines", yaxis="y2", line={"color": AMBER, "dash": "dot"})
    axis = {"title": "MFU", "overlaying": "y", "side": "right", "tickformat": ".0%", "range": [0, 1], "showgrid": False}
    return figure.update_layout(yaxis2=axis | {"tickmode": "auto"})


def _step_breakdown(run: History) -> Any:
    figure = new_figure("step", "seconds")
    for key, colour in zip(format.SPLIT, (BLUE, AMBER, RED, "#9b7fd6"), strict=True):
        x, y = run.series("step", key)
        figure.add_scatter(x=x, y=y, name=key[:-2], stackgroup="step", line={"color": colour, "width": 0.5})
    return figure if run.median("compute_s") is not None else None


def _rank_heatmap(run: History) -> Any:
    """Each rank's time per step. The colour scale ignores the slowest cells, or first steps would dominate it."""
    steps, ranks, cells = run.heat()
    if not cells.size:
        return None
    measured = sorted(cells[cells == cells].tolist())  # without NaNs
    top = max(measured[len(measured) * 9 // 10], 1.5 * measured[len(measured) // 2])
    figure = new_figure("step", "rank", yaxis_dtick=1 if len(ranks) < 16 else None)
    return figure.add_heatmap(x=steps, y=ranks, z=cells, zmin=0, zmax=top, colorscale="Blues", colorbar_title="s")


def _gauge(run: History, key: str) -> Any:
    figure = new_figure("UTC", "", yaxis_rangemode="tozero")
    for node, samples in sorted(run.samples.items())[:_MOST_NODES]:
        if measured := [sample for sample in samples if sample[key] is not None][:: 1 + len(samples) // 500]:
            figure.add_scatter(x=_dates([s["time"] for s in measured]), y=[s[key] for s in measured], name=escape(node))
    return figure.update_layout(showlegend=len(figure.data) <= 8) if figure.data else None


def _dates(times: Sequence[float]) -> list[str]:
    return [datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S.%f") for time in times]
