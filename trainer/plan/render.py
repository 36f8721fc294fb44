"""Renders plans as text: one in full, or several as a table."""

import shlex
import textwrap
from collections.abc import Sequence

from keepstep.launch.monitoring import format
from keepstep.launch.monitoring.format import maybe
from keepstep.run.files import JsonDict
from keepstep.utils.units import show_seconds, show_size

_LABEL, _WIDTH = 13, 118


def one(plan: JsonDict) -> str:
    storage, cost = {key: show_size(count) for key, count in plan["storage"].items()}, plan["cost"]
    step, hardware, assumed = plan["step_seconds"], plan["hardware"], plan["assumptions"]
    parts = ", ".join(
        f"{key} {gib:,.1f}" for key, gib in plan["memory"].items() if abs(gib) >= 0.05 or key == "weights"
    )
    shares = ", ".join(f"{_spaced(key)} {seconds / sum(step.values()):.0%}" for key, seconds in step.items())
    saves = ", ".join(f"{tier} {show_seconds(s) if s else 'never'}" for tier, s in plan["save_every_seconds"].items())
    figures = {key: value for key, value in hardware.items() if key not in ("name", "source", "unsure")}
    marks = {key: f" ({mark})" for key, mark in hardware["unsure"].items()}
    nodes = "1 node" if plan["nodes"] == 1 else f"{plan['nodes']:,} nodes"
    if_it_fitted = "" if plan["fits_memory"] else ", if it fitted"
    offloaded = f", and the optimizer {storage['offloaded_per_node']}" if plan["storage"]["offloaded_per_node"] else ""
    active = f" ({plan['active_parameters']:,} for a token)" if plan["active_parameters"] < plan["parameters"] else ""
    measured = ""
    if assumed["measured_run"]:
        measured = f". The measured run took {plan['correction']:.3g} times as long as modelled"
    lines = {
        "work": f"{plan['model']}, {plan['parameters']:,} parameters{active}, {plan['tokens']:.3g} tokens, "
        f"{plan['precision']}",
        "cluster": f"{plan['gpus']:,} x {hardware['name']}, in {nodes}, and {plan['spares']} spare",
        "layout": f"{_layout(plan)}; a step has {plan['layout']['batch']:,} sequences of {plan['seq_len']:,}",
        "time": f"{_days(plan)} days, {plan['gpu_hours']:,.0f} GPU hours{if_it_fitted}",
        "memory": f"{plan['memory_gib']:,.1f} GiB on each GPU: {parts}. Headroom {plan['headroom_gib']:,.1f}, "
        f"after the reserve. The state is {plan['state_bytes_per_parameter']:.3g} bytes a parameter. "
        f"Snapshots take {storage['host_memory_per_node']} of each host's memory{offloaded}.",
        "speed": f"{plan['tokens_per_s_per_gpu']:,.0f} tokens/s per GPU, MFU {plan['mfu']:.0%}, "
        f"{plan['tokens_per_day']:.3g} tokens a day{measured}",
        "a step": f"{sum(step.values()):,.2f} s: {shares}. Limited by {_spaced(plan['limited_by'])}.",
        "failures": f"{plan['interruptions']:,.1f} interruptions to expect. Hold {plan['spares_advised']} spare. "
        f"Goodput {plan['goodput']:.1%}, in jobs of {plan['job_hours']:.1f} h (launcher.time={plan['time_limit']}).",
        "saves": f"Every: {saves}",
        "storage": f"Tokens {storage['data']}. A checkpoint is {storage['checkpoint']}, and those that are "
        f"kept {storage['checkpoints_kept']}. Shared storage takes {storage['shared_writes_per_day']} a day, "
        f"so at least {storage['shared_bytes_per_s']}/s. "
        f"Each node's disk holds {storage['local_disk_per_node']}, and takes "
        f"{storage['local_writes_per_day_per_node']} a day.",
        "cost": f"Energy {maybe('{:,.3g} MWh', cost['megawatt_hours'])}. Owned, at {assumed['utilisation']:.0%} use: "
        f"{maybe('{:,.0f}', cost['owned'])}. Rented: {maybe('{:,.0f}', cost['rented'])}. {_break_even(cost)}",
        "plan's own": " ".join(f"{key}={value}" for key, value in plan["assumed"].items()),
        "plan.*": " ".join(f"{key}={value:g}" for key, value in assumed.items() if isinstance(value, int | float)),
        "hardware.*": " ".join(f"{key}={maybe('{:g}', value)}{marks.get(key, '')}" for key, value in figures.items()),
        "source": hardware["source"],
    }
    blocks = [_wrapped("", text) for text in plan["problems"] + plan["warnings"]]
    blocks.append("\n".join(_wrapped(f"{label:<{_LABEL}}", text) for label, text in lines.items() if text))
    if plan.get("sources"):
        used = [(s["name"], f"{s['size']:,}", f"{s['tokens']:,}", f"{s['epochs']:,.2f}") for s in plan["sources"]]
        blocks.append(format.table([("source", "size", "tokens", "epochs"), *used]))
    if others := plan["runners_up"]:
        rows = [
            (_layout(p), f"{p['nodes']:,}+{p['spares']}", f"{p['memory_gib']:.1f}", f"{p['mfu']:.0%}", _days(p))
            for p in others
        ]
        blocks.append(format.table([("runners-up", "nodes", "GiB", "MFU", "days"), *rows]))
    if launch := next((p for p in (plan, *others) if p["fits_memory"]), None):
        which = "this plan" if launch is plan else "the first runner-up"
        blocks.append(f"To launch {which}, add your data to:\n  keepstep run {shlex.join(launch['overrides'])}")
    return "\n\n".join(blocks)


def several(plans: Sequence[JsonDict]) -> str:
    """A table of plans, each with a `name`. A plan whose config was refused has only `name` and `problems`."""
    rows = [("", "fits", "GPUs", "layout", "GiB", "tokens/s/GPU", "MFU", "goodput", "days", "MWh", "owned", "rented")]
    notes = []
    for p in plans:
        notes += [_wrapped("", f"{p['name']}: {text}") for text in p["problems"]]
        if "cost" in p:
            if unsure := sorted(set(p["hardware"]["unsure"].values())):
                notes.append(f"{p['name']}: some of its figures are {' or '.join(unsure)}.")
            money = (maybe("{:,.0f}", p["cost"][key]) for key in ("megawatt_hours", "owned", "rented"))
            about = p["name"], "yes" if p["fits"] else "no", f"{p['gpus']:,}", _layout(p), f"{p['memory_gib']:.1f}"
            speed = f"{p['tokens_per_s_per_gpu']:,.0f}", f"{p['mfu']:.0%}", f"{p['goodput']:.1%}", _days(p)
            rows.append((*about, *speed, *money))  # type: ignore[arg-type]
    return "\n".join([format.table(rows), "", *notes, "Plan one alone to see its assumptions and its command."])


def _layout(plan: JsonDict) -> str:
    layout = plan["layout"]
    dims = "".join(f" x {key} {layout[key]}" for key in ("ep", "cp", "tp", "pp") if layout[key] > 1)
    stages = f" ({layout['stages']} stages each)" if layout["stages"] > 1 else ""
    return f"{layout['kind']}{dims}{stages}, micro-batch {layout['micro']}, recompute {layout['recompute']}"


def _break_even(cost: JsonDict) -> str:
    if cost["owned"] is None or cost["rented"] is None:
        return "Give hardware.node_price, .node_rent_per_month and .watts to compare."
    share = cost["break_even_utilisation"]
    return f"Owning pays above {share:.0%} use." if share and share <= 1 else "Owning never pays."


def _days(plan: JsonDict) -> str:
    return f"{plan['days']:,.1f}" if plan["days"] >= 1 else f"{plan['days']:.2g}"


def _spaced(key: str) -> str:
    return key.replace("_", " ").replace("inside", "collectives inside").replace("between", "collectives between")


def _wrapped(label: str, text: str) -> str:
    indents = {"initial_indent": label, "subsequent_indent": " " * len(label)}
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]
