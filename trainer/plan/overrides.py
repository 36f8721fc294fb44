"""Converts between layouts and command-line overrides."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from keepstep.launch import gpu_health
from keepstep.launch.config.schema import key_of
from keepstep.trainer.config import Config, Parallel, Train
from keepstep.trainer.plan.inputs import Layout
from keepstep.trainer.plan.search import Outcome

_FIELDS = {
    "parallel": "kind",
    "parallel.kind": "kind",
    "parallel.tp": "tp",
    "parallel.cp": "cp",
    "parallel.ep": "ep",
    "parallel.pp": "pp",
    "parallel.schedule": "stages",
    "parallel.stages_per_rank": "stages",
    "parallel.shards": "shards",
    "train.recompute": "recompute",
    "train.micro_batch": "micro",
}


def named_fields(p: Parallel, train: Train, named: Collection[str]) -> dict[str, Any]:
    """The `Layout` fields that the `named` keys set, with their values."""
    stages = p.stages_per_rank if p.schedule == "interleaved" else 1
    values: dict[str, Any] = {"kind": p.kind, "tp": p.tp, "pp": p.pp, "stages": stages, "shards": p.shards}
    values |= {"cp": p.cp, "ep": p.ep, "recompute": train.recompute, "micro": train.micro_batch}
    fields = {_FIELDS.get(key) for key in named} | ({"kind"} if p.offload_optimizer else set())
    return {field: value for field, value in values.items() if field in fields and value}


def of_layout(p: Parallel, layout: Layout) -> dict[str, Any]:
    """The overrides that select `layout`. Keys at their default in both it and `p` are left out."""
    settings: dict[str, Any] = {"parallel": layout.kind}
    for key, size in (("ep", layout.ep), ("tp", layout.tp), ("cp", layout.cp), ("pp", layout.pp)):
        if size > 1 or getattr(p, key) > 1:
            settings[f"parallel.{key}"] = size
    if layout.stages > 1:
        settings |= {"parallel.schedule": "interleaved", "parallel.stages_per_rank": layout.stages}
    elif p.schedule != "1f1b":
        settings["parallel.schedule"] = "1f1b"
    if p.shards:
        settings["parallel.shards"] = layout.shards if layout.kind == "hsdp" else "null"
    return settings | {"train.recompute": layout.recompute, "train.micro_batch": layout.micro}


def to_launch(config: Config, outcome: Outcome, tokens: int, args: Sequence[str]) -> list[str]:
    """The arguments for `keepstep run`: the user's overrides, with the plan's choices added or in their place."""
    launcher, train = config.launcher, config.train
    settings = of_layout(config.parallel, outcome.layout) | {"precision": config.precision.kind}
    settings |= {"data.seq_len": config.data.seq_len, "train.global_batch": outcome.batch}
    if config.plan.tokens or not (train.epochs or (config.model.is_pretrained and not (train.steps or train.tokens))):
        settings["train.tokens"] = tokens
        settings |= {f"train.{key}": "null" for key in ("steps", "epochs") if getattr(train, key)}
    if (launcher.min_nodes or 0) > outcome.nodes:
        settings["launcher.min_nodes"] = "null"
    settings |= {"launcher.nodes": outcome.nodes, "launcher.spares": outcome.upkeep.spares}
    if launcher.kind == "local" and train.device != "cpu" and outcome.layout.gpus > _gpus_here():
        settings["launcher"] = "slurm"
    if train.device != "cpu" and not launcher.gpus_per_node:
        settings["launcher.gpus_per_node"] = config.resolved.procs_per_node
    replaced = {*settings, *(f"{key}.kind" for key in settings), "plan.tokens", "plan.days", "plan.max_nodes"}
    return [arg for arg in args if key_of(arg) not in replaced] + as_arguments(settings)


def as_arguments(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


@cache
def _gpus_here() -> int:
    return len(gpu_health.gpus())
