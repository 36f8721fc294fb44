"""Builds a config's plan, as the plain data that `keepstep plan --json` prints."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from keepstep.errors import UserError
from keepstep.launch.config.schema import key_of
from keepstep.launch.records import configs
from keepstep.run import journal
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config, length
from keepstep.trainer.config.dims import fewest_procs
from keepstep.trainer.plan import advice, cost, hardware, mix, overrides
from keepstep.trainer.plan.inputs import Layout, Work
from keepstep.trainer.plan.search import Outcome, Search
from keepstep.trainer.plan.speed import Speed
from keepstep.trainer.setup import external, layouts, pretrained, validate

_RUNNERS_UP = 3
_LIKE_SIZE = "Plan one of like size, with model.dim, model.n_layers and the other sizes."


def of(config: Config, args: Sequence[str]) -> JsonDict:
    """Sizes a cluster for `plan.days`, or else estimates the configured layout. `args` are the config's overrides."""
    named = set(map(key_of, args))
    config, assumed = _with_assumptions(config, named)
    work, plan, train = Work(config), config.plan, config.train
    ramped = replace(config, train=replace(train, global_batch=train.global_batch or 32))
    tokens = plan.tokens or train.tokens or length.advance(ramped, length.Point(), to_step=train.steps or 0).tokens
    if not tokens:
        assumed["plan.tokens"] = tokens = 10**8 if config.model.is_pretrained or work.frozen else 20 * config.parameters
    given_batch = train.global_batch != Config().train.global_batch or "train.global_batch" in named or work.cpu
    fixed: dict[str, Any] = {"batch": train.global_batch} if given_batch and train.global_batch else {}
    if not plan.days or "launcher.spares" in named:
        fixed["spares"] = config.launcher.spares
    correction = _measured_correction(config)
    free = Search(work, tokens, fixed, correction)

    if plan.days:
        held = overrides.named_fields(config.parallel, train, named)
        found = Search(work, tokens, fixed | held, correction).smallest(plan.days) or free.smallest(plan.days)
        chosen, others = found[0] if found else free.with_least_memory(), found[1:]
        kept = all(getattr(chosen.layout, field) == value for field, value in held.items() if field != "stages")
        problems = [advice.late(work, chosen, bool(held) and kept)] if found and chosen.days > plan.days else []
        if found and not kept:
            problems.append("No layout fits with the layout keys that you set, so the plan overrides them.")
    else:
        chosen, problems = _as_configured(config, free, fixed), []
        others = [other for other in free.on(chosen.nodes) if other.layout != chosen.layout]
        others = others or ([] if chosen.fits else free.smallest())
    if not chosen.fits:
        problems.append(advice.too_large(work, chosen, free.room, others))
    if "batch" not in fixed:
        assumed["train.global_batch"] = chosen.batch

    kinds: dict[tuple[Any, ...], Outcome] = {}  # the best for each kind and sizes; the rest differ little
    for outcome in (chosen, *others) if plan.days else others:
        layout = outcome.layout
        kinds.setdefault((layout.kind, layout.tp, layout.cp, layout.pp, layout.ep), outcome)
    runners_up = [outcome for outcome in kinds.values() if outcome is not chosen][:_RUNNERS_UP]
    sources, source_warnings = mix.of(config, tokens, chosen.batch)
    return _figures(work, chosen, tokens, args) | {
        "fits": not problems,
        "problems": problems,
        "warnings": advice.warnings(work, chosen) + source_warnings,
        "sources": sources,
        "model": config.model.source or config.model.name,
        "parameters": config.parameters,
        "active_parameters": config.parameters - round(config.model.n_layers * (work.experts - work.used_experts)),
        "tokens": tokens,
        "precision": config.precision.kind,
        "seq_len": work.seq_len,
        "memory": {key: value / 2**30 for key, value in chosen.memory._asdict().items()},
        "headroom_gib": (free.room - sum(chosen.memory)) / 2**30,
        "state_bytes_per_parameter": work.state_bytes / config.parameters,
        "step_seconds": chosen.step._asdict(),
        "limited_by": max(chosen.step._fields, key=chosen.step._asdict().__getitem__),
        "correction": correction,
        "interruptions": chosen.upkeep.failures_per_day * chosen.days,
        "spares_advised": chosen.upkeep.spares_advised,
        "job_hours": chosen.upkeep.job_seconds / 3600,
        "save_every_seconds": {tier: s if s < 1e99 else None for tier, s in chosen.upkeep.every.items()},
        "storage": cost.storage(work, chosen, tokens),
        "cost": cost.cost(work, chosen),
        "runners_up": [_figures(work, outcome, tokens, args) for outcome in runners_up],
        "hardware": asdict(config.hardware),
        "assumed": assumed,
        "assumptions": {key: value for key, value in asdict(plan).items() if key not in ("tokens", "days")},
        "time_limit": config.launcher.time,
    }


def _with_assumptions(config: Config, named: set[str]) -> tuple[Config, dict[str, Any]]:
    """Fills in the hardware, and replaces defaults that suit only a CPU. Also returns what was assumed."""
    if "hardware" in named and not config.hardware.name:  # a user's own file inherits no built-in figures
        config = replace(config, hardware=replace(config.hardware, name="custom"))
    config, assumed = hardware.filled(config), dict[str, Any]()
    launcher, cpu = config.launcher, config.train.device == "cpu"
    if "hardware" not in named:
        assumed["hardware"] = config.hardware.name
    if not cpu and config.precision.kind == "fp32" and not config.resolved.precision_is_named:
        config, assumed["precision"] = replace(config, precision=replace(config.precision, kind="bf16")), "bf16"
    if not cpu and config.data.seq_len == Config().data.seq_len and "data.seq_len" not in named:
        assumed["data.seq_len"] = length = min(4096, config.model.max_positions or 4096)
        config = replace(config, data=replace(config.data, seq_len=length))
    if config.model.custom:
        raise UserError(f"The planner does not know a model of your own. {_LIKE_SIZE}")
    # The source's tokenizer need not be at hand.
    without_tokenizer = replace(config, data=replace(config.data, tokenizer="bytes")) if config.model.source else config
    config = replace(pretrained.describe_any(without_tokenizer, adapter_needs_source=False), data=config.data)
    if config.model.is_external:
        config = external.outlined(config)
    if not config.model.vocab_size:
        assumed["model.vocab_size"] = vocab = 257 if config.data.tokenizer == "bytes" else 128256
        config = replace(config, model=replace(config.model, vocab_size=vocab))
    gpus = launcher.gpus or config.hardware.gpus_per_node
    per_node = launcher.procs_per_node or (fewest_procs(config) if cpu else gpus)
    config = replace(config, resolved=replace(config.resolved, procs_per_node=per_node))
    if not config.model.is_external:
        validate.sizes(replace(config, train=replace(config.train, micro_batch=None)))
    validate.adapter(config)
    if config.plan.node_share + config.plan.job_share > 1:
        raise UserError("plan.node_share and plan.job_share are shares of all failures. Together they must not pass 1.")
    if config.precision.kind == "fp8" and not config.hardware.fp8_tflops:
        raise UserError(f"The {config.hardware.name} has no FP8 arithmetic. Try precision=bf16.")
    p = config.parallel
    # With plan.days the node count is not chosen yet. Validate with a count that the parallel sizes divide.
    nodes = p.pp * p.cp * p.ep * (p.shards or 1) if config.plan.days else launcher.nodes
    layouts.check(replace(config, launcher=replace(launcher, kind="slurm", nodes=nodes, procs_per_node=per_node)))
    return config, assumed


def _as_configured(config: Config, search: Search, fixed: dict[str, Any]) -> Outcome:
    config = replace(config, train=replace(config.train, global_batch=search.batch))
    if "batch" not in fixed:
        config = replace(config, train=replace(config.train, global_batch=Layout.of(config).batch))
    else:
        validate.even_batch(config)
    return search.evaluate(Layout.of(config), config.train.global_batch)


def _measured_correction(config: Config) -> float:
    """The ratio of measured to modelled step time for `plan.measured_run`, or 1 if there is none."""
    if not config.plan.measured_run:
        return 1
    run = RunFolder.open(config.plan.measured_run)
    ran = replace(configs.read_as(Config, run), plan=config.plan, hardware=config.hardware)
    if ran.script_name:
        raise UserError(f"plan.measured_run={run.path} runs a script. Give a run of the built-in trainer.")
    if ran.model.is_external:
        if not (ran.resolved.survey and (sizes := ran.resolved.survey.sizes)):
            raise UserError(f"plan.measured_run={run.path} trains a model whose sizes the planner does not know.")
        ran = replace(ran, model=replace(ran.model, **sizes))  # type: ignore[arg-type]
    if len(rows := journal.tail(run.metrics)[1:]) < 3:
        raise UserError(f"plan.measured_run={run.path} has too few steps to measure. Let it take four or more.")
    devices = [event["device"] for event in journal.tail(run.events) if "device" in event]
    if devices[-1:] == ["cpu"] and config.train.device != "cpu":
        raise UserError(f"plan.measured_run={run.path} ran on a CPU. Give a run that used the {config.hardware.name}.")
    modelled = sum(Speed(Work(ran)).of(Layout.of(ran)))
    return float(statistics.median(row["seconds"] for row in rows)) / modelled


def _figures(work: Work, outcome: Outcome, tokens: int, args: Sequence[str]) -> JsonDict:
    config, layout = work.config, outcome.layout
    speed = outcome.batch * work.seq_len / sum(outcome.step) / layout.gpus
    return {
        "fits": outcome.fits and outcome.days <= (config.plan.days or outcome.days),
        "fits_memory": outcome.fits,
        "gpus": layout.gpus,
        "nodes": outcome.nodes,
        "spares": outcome.upkeep.spares,
        "layout": layout._asdict() | {"batch": outcome.batch},
        "memory_gib": sum(outcome.memory) / 2**30,
        "tokens_per_s_per_gpu": speed,
        "tokens_per_day": tokens / outcome.days,
        "mfu": speed * config.flops_per_token / (1e12 * (config.hardware.bf16_tflops or 1)),
        "goodput": outcome.upkeep.goodput,
        "days": outcome.days,
        "gpu_hours": 24 * outcome.node_days * work.per_node,
        "overrides": overrides.to_launch(config, outcome, tokens, args),
    }
