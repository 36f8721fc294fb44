"""Validates the parallel layout and the precision. Each error suggests the nearest setting that works."""

import math
import re
from dataclasses import replace

from keepstep.errors import UserError
from keepstep.launch import gpu_health
from keepstep.trainer.config import Config, dims

_NO_FP8 = re.compile(r"(?<![a-z0-9])(a100|a800|a[1346]0|a[456]000|v100s?|p100|t4|mi[12]\d\dx?)(?![a-z0-9])", re.I)


def check(config: Config) -> None:
    model, p, per_node = config.model, config.parallel, config.resolved.procs_per_node
    if p.kind == "zero3" and p.tp * p.pp > 1:
        raise UserError("parallel=zero3 needs parallel.tp=1 parallel.pp=1. Try parallel=fsdp, which shards as much.")
    if p.kind == "zero3" and p.cp > 1:
        raise UserError("parallel=zero3 takes no context parallelism. Try parallel=fsdp, which shards as much.")
    if p.offload_optimizer and p.kind != "zero3":
        raise UserError("Only parallel=zero3 offloads its optimizer. Try that, or parallel.offload_optimizer=false.")
    if p.shards and p.kind != "hsdp":
        raise UserError("Only parallel=hsdp takes parallel.shards. Try that, or parallel.shards=null.")

    if p.ep > 1:
        _check_experts(config)

    split = {"model.n_heads": model.n_heads, "model.n_kv_heads": model.kv_heads, "model.ffn_dim": model.ffn}
    split["data.seq_len"] = config.data.seq_len
    if model.is_external:  # an external model's sizes are checked by its survey
        _check_external(config)
        split = {}
    max_tp = math.gcd(per_node if config.launcher.procs_per_node or config.launcher.gpus else 0, *split.values())
    for key, size in split.items():
        if size % p.tp:
            tp = nearest_divisor(max_tp, p.tp)
            raise UserError(f"parallel.tp={p.tp} does not divide {key}={size}. Try parallel.tp={tp}.")
    if p.cp > 1 and (seq_len := config.data.seq_len) % (parts := p.cp * p.tp):
        problem = f"parallel.cp={p.cp} x parallel.tp={p.tp} does not divide data.seq_len={seq_len}"
        raise UserError(f"{problem}. Try data.seq_len={-(-seq_len // parts) * parts}.")
    check_ranks(config, max_tp)
    if p.stages > model.n_layers:
        pp = nearest_divisor(config.ranks // p.tp, p.pp, model.n_layers * p.pp // p.stages)
        remedy = "parallel.schedule=1f1b" if p.pp <= model.n_layers else f"parallel.pp={pp}"
        raise UserError(f"model.n_layers={model.n_layers} cannot fill {p.stages} pipeline stages. Try {remedy}.")
    if config.precision.kind == "fp8":
        _check_fp8(config)
    elif config.precision.is_block_scaled:
        _check_block_scaled(config)


def check_ranks(config: Config, max_tp: int = 0) -> None:
    """Checks that the layout divides the ranks. A suggested parallel.tp also divides `max_tp`, unless that is 0."""
    p, per_node = config.parallel, config.resolved.procs_per_node
    if per_node % p.tp:
        more = "" if config.launcher.gpus else f", or launcher.procs_per_node={p.tp}"
        raise UserError(
            f"A tensor group stays inside a node, and parallel.tp={p.tp} does not divide a node's {per_node} workers. "
            f"Try parallel.tp={nearest_divisor(math.gcd(max_tp, per_node), p.tp)}{more}."
        )
    if (groups := config.ranks // p.tp) % p.pp:
        pp = nearest_divisor(groups, p.pp, config.model.n_layers * p.pp // p.stages)
        layout = f"parallel.tp={p.tp} x parallel.pp={p.pp}"
        raise UserError(f"{layout} does not divide the {config.ranks} ranks. Try parallel.pp={pp}.")
    if (rest := groups // p.pp) % p.cp:
        problem = f"parallel.cp={p.cp} does not divide the {rest} ranks that parallel.tp and parallel.pp leave"
        raise UserError(f"{problem}. Try parallel.cp={nearest_divisor(rest, p.cp)}.")
    if p.shards and (data := groups // p.pp) % p.shards:
        remedy = f"Try parallel.shards={nearest_divisor(data, p.shards)}."
        raise UserError(f"parallel.shards={p.shards} does not divide the {data} data-parallel ranks. {remedy}")


def _check_experts(config: Config) -> None:
    """Before an external model's survey, it checks only what does not depend on the model."""
    p, survey = config.parallel, config.resolved.survey
    if config.model.implementation != "transformers" or (survey and not survey.experts_per_token):
        raise UserError("parallel.ep divides a mixture's experts, and this model is dense. Try parallel.ep=1.")
    if survey and not survey.has_standard_experts:
        raise UserError(
            "parallel.ep needs transformers' standard experts module, which this model lacks. Try parallel.ep=1."
        )
    if p.kind == "zero3":
        raise UserError("parallel=zero3 takes no expert parallelism. Try parallel=fsdp, which shards as much.")
    if p.tp > 1:
        raise UserError("Expert parallelism takes no tensor parallelism. Try parallel.tp=1.")
    if survey:
        _check_expert_groups(config, survey.experts)


def _check_expert_groups(config: Config, experts: int) -> None:
    ep = config.parallel.ep
    for count, name in ((experts, "experts"), (config.ranks, "ranks")):
        if count % ep:
            nearest = nearest_divisor(math.gcd(experts, config.ranks), ep)
            raise UserError(f"parallel.ep={ep} does not divide the {count} {name}. Try parallel.ep={nearest}.")


def _check_external(config: Config) -> None:
    p, kind = config.parallel, config.precision.kind
    name = "A model of your own" if config.model.custom else "A model of transformers"
    for key, size in {"pp": p.pp, "cp": p.cp, "tp": p.tp if config.model.custom else 1}.items():
        if size > 1:
            problem = f"{name} takes no parallel.{key}, since keepstep cannot see how to divide its forward pass"
            raise UserError(f"{problem}. Try parallel=fsdp parallel.{key}=1.")
    if config.precision.is_block_scaled:
        raise UserError(f"precision={kind} is only for keepstep's decoder. Try precision=fp8.")


def _check_fp8(config: Config) -> None:
    is_known = config.resolved.survey or not config.model.is_external
    if is_known and not dims.fp8_layers(config):
        raise UserError(
            "precision=fp8 would change no layer: it takes those that are at least precision.min_width wide, with "
            "sizes in multiples of 16 on each rank. Try precision=bf16."
        )
    if config.train.device == "cpu":
        return
    launcher, seq_len = config.launcher, config.data.seq_len
    named = f"{launcher.gpus_per_node} {launcher.constraint}"
    if gpus := gpu_health.without_fp8() if launcher.kind == "local" else _NO_FP8.findall(named):
        raise UserError(f"The GPU {gpus[0]} has no FP8 arithmetic. Try precision=bf16.")
    if seq_len % (unit := 16 * config.parallel.cp):
        raise UserError(f"FP8 needs sequences in multiples of {unit}. Try data.seq_len={-(-seq_len // unit) * unit}.")


def _check_block_scaled(config: Config) -> None:
    kind = config.precision.kind
    if config.parallel.tp > 1:
        raise UserError(f"precision={kind} takes no tensor parallelism. Try parallel.tp=1, or precision=fp8.")
    if not dims.narrow_layers(config):
        raise UserError(
            f"precision={kind} would change no layer: it takes those that are at least precision.min_width wide, with "
            f"sizes in multiples of {dims.SCALE_BLOCKS[kind]}. Try precision=bf16."
        )
    if not dims.narrow_blocks(config):
        raise UserError(
            f"precision={kind} would change no layer: all {config.model.n_layers} blocks would stay in BF16. "
            "Try precision.first_bf16_blocks=0 precision.last_bf16_blocks=0."
        )


def uneven_batch(config: Config) -> str | None:
    """Why the global batch would need padding, or None if it divides evenly."""
    batch, micro, data = config.train.global_batch, config.train.micro_batch, dims.ParallelDims.of(config).data
    if batch == next_even_batch(config):
        return None
    if batch % (data * (micro or 1)):
        ranks = f"{data} data-parallel ranks" if data < config.ranks else f"{data} ranks"
        times = f" x train.micro_batch={micro}" if micro else ""
        return f"train.global_batch={batch} does not divide among {ranks}{times}"
    need = "a multiple of" if config.parallel.interleaved else "at least"
    count = batch // (data * dims.micro_batch(config))
    return f"train.global_batch={batch} makes {count} micro-batches, and a pipeline takes {need} {config.parallel.pp}"


def next_even_batch(config: Config) -> int:
    """The next global batch that needs no padding."""
    data, micro = dims.ParallelDims.of(config).data, config.train.micro_batch or 1
    return data * micro * dims.passes(replace(config, train=replace(config.train, micro_batch=micro)), data)


def nearest_divisor(of: int, near: int, most: int = 4096) -> int:
    return min((n for n in range(1, min(max(1, most), 4096) + 1) if of % n == 0), key=lambda n: abs(n - near))
