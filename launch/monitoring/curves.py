"""The report's training curves: losses, the learning rate, the gradient norm, and evaluation scores."""

from collections import defaultdict
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from keepstep.launch.monitoring.figures import AMBER, BLUE, GREEN, GREY, RED, hover_note, new_figure
from keepstep.launch.monitoring.history import History
from keepstep.launch.records import scores

_MOST_MARKS = 40


def of(run: History) -> dict[str, Any]:
    """The run's charts, by title. A chart that does not apply to the run is left out."""
    by_step = {
        "Loss": _loss(run),
        "Loss of each source and held-out set": _named_losses(run),
        "Learning rate": _line(run, "lr", "rate"),
        "Gradient norm": _line(run, "grad_norm", "norm before clipping"),
        "Batch": _line(run, "global_batch", "sequences") if len(np.unique(run.steps["global_batch"])) > 1 else None,
        "Scores": _scores(run),
    }
    marks = _marks(run)
    figures = {title: _marked(figure, marks) for title, figure in by_step.items() if figure}
    if ancestors := run.ancestors():
        figures = {"Loss, from the parent's start": _with_ancestors(run, ancestors), **figures}
    return figures


def _loss(run: History) -> Any:
    figure = new_figure("step", "loss")
    for key, name, mode, colour in (("loss", "training", "lines", BLUE), ("val_loss", "held out", "markers", GREEN)):
        x, y = run.series("step", key)
        figure.add_scatter(x=x, y=y, name=name, mode=mode, line_color=colour, marker_size=8)
    resumes, losses = run.starts[1:], dict(zip(run.steps["step"], run.steps["loss"], strict=True))
    for name, colour, back in (("restart", AMBER, False), ("rollback", RED, True)):
        chosen = [event for event in resumes if bool(event["steps_lost"]) == back]
        at = [max(1, event["step"]) for event in chosen]
        notes = [hover_note(event["text"]) for event in chosen]
        marker = {"symbol": "triangle-left" if back else "diamond", "size": 12, "color": colour}
        figure.add_scatter(x=at, y=list(map(losses.get, at)), name=name, mode="markers", marker=marker, hovertext=notes)
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "fillcolor": RED, "opacity": 0.08, "line_width": 0}
    for event in resumes[-100:]:
        if event["steps_lost"]:
            figure.add_shape(x0=event["step"], x1=event["step"] + event["steps_lost"], **band)
    return figure


def _line(run: History, key: str, unit: str) -> Any:
    x, y = run.series("step", key)
    figure = new_figure("step", unit, yaxis_rangemode="tozero", yaxis_exponentformat="e")
    return figure.add_scatter(x=x, y=y, mode="lines", name=key, line_color=BLUE) if len(x) else None


def _named_losses(run: History) -> Any:
    figure = new_figure("step", "loss", showlegend=True)
    for key, (x, y) in sorted(run.named().items()):
        figure.add_scatter(x=x, y=y, name=escape(key), mode="lines+markers" if key.startswith("val_") else "lines")
    return figure if figure.data else None


def latest_scores(run: History) -> dict[str, dict[int, float]]:
    """The run's scores, by name and step. A later score of the same step replaces an earlier one."""
    found: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for record in run.kept(scores.read(run.run)):
        for name, value in record["scores"].items():
            found[name][record["step"]] = value
    return {name: dict(sorted(by_step.items())) for name, by_step in found.items()}


def _scores(run: History) -> Any:
    figure = new_figure("step", "score", showlegend=True)
    for name, by_step in latest_scores(run).items():
        figure.add_scatter(x=list(by_step), y=list(by_step.values()), name=escape(name), mode="lines+markers")
    return figure if figure.data else None


def _with_ancestors(run: History, ancestors: list[History]) -> Any:
    figure, offset = new_figure("step, with the parent's", "loss"), 0
    for each in (*ancestors, run):
        if each.parent and not each.config.workload_info.branch_keeps_step:
            offset += each.parent.step or 0
        x, y = each.series("step", "loss")
        colour = BLUE if each is run else GREY
        figure.add_scatter(x=x + offset, y=y, name=escape(each.run.path.name), mode="lines", line_color=colour)
    return figure


def _marks(run: History) -> list[tuple[float, str, str]]:
    """A marker for the start of each training stage and each change of the config.

    Each marker is an x position between two steps, a label and a hover text.
    """
    steps, stages = run.steps["step"], run.steps["stage"]
    begins = np.flatnonzero(np.diff(stages) > 0) + 1
    marks = [(steps[at] - 0.5, f"stage {stages[at]:g}", f"From step {steps[at]:.0f}") for at in begins]
    changes = ({"step": _step_before(run, event), **event} for event in run.events if event["kind"] == "config_changed")
    label = run.config.workload_info.change_label
    marks += [(event["step"] + 0.5, "changed", label or event["text"]) for event in run.kept(changes)]
    return marks[-_MOST_MARKS:]


def _step_before(run: History, event: dict[str, Any]) -> float:
    """The last step that finished before this event, for an event that does not record its step."""
    return float(run.steps["step"][run.steps["time"] < event["time"]].max(initial=0))


def _marked(figure: Any, marks: list[tuple[float, str, str]]) -> Any:
    for x, label, text in marks:
        figure.add_shape(
            type="line", x0=x, x1=x, yref="paper", y0=0, y1=1, line={"color": "#5d6678", "dash": "dot", "width": 1}
        )
        place = {"x": x, "y": 1, "yref": "paper", "xanchor": "left", "yanchor": "top", "showarrow": False}
        figure.add_annotation(text=label, hovertext=hover_note(text), **place)
    return figure
