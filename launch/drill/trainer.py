"""The drill of the built-in trainer: its config, and the comparison of its runs."""

import math
from dataclasses import astuple, replace

from keepstep.checkpoint import manifest
from keepstep.launch import schedulers
from keepstep.launch.config import Launcher
from keepstep.launch.drill import faults
from keepstep.launch.records import checkpoints
from keepstep.run import journal
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Adapter, Config, Data, Model
from keepstep.trainer.config.dims import ParallelDims, fewest_procs
from keepstep.trainer.setup import defaults, layouts, validate
from keepstep.trainer.setup.resolve import resolve


def config_of(given: Config, shrinks: bool) -> Config:
    brief = _brief(_shrunk(given) if shrinks else given)
    schedulers.require(brief.launcher)
    config = defaults.for_trial(resolve(brief))
    if brief.train.global_batch:
        validate.even_batch(config)
    return config


def can_trace_a_flip(config: Config) -> bool:
    """Whether a flipped bit can be traced to one node, which takes replays, and three nodes that can do the same work.

    So each tensor- and context-parallel group must fit on one node. Each pipeline stage needs at least two active
    nodes, and a third that may be a spare.
    """
    if config.recovery.replay_share == 0:
        return False
    dims, per_node = ParallelDims.of(config), config.resolved.procs_per_node
    in_a_stage = dims.data * dims.tp * dims.cp // per_node
    return per_node % (dims.tp * dims.cp) == 0 and in_a_stage >= 2 and in_a_stage + config.launcher.spares >= 3


def compare(undisturbed: RunFolder, faulty: RunFolder) -> tuple[bool, str]:
    """Returns whether the runs match, and a message for the user."""
    expected, found = (manifest.read(checkpoints.pick(run, None)) for run in (undisturbed, faulty))
    if expected.ranks == found.ranks:
        same = expected.files == found.files  # the manifests have a hash of every file
        return same, "The weights match, bit for bit." if same else "The weights DO NOT MATCH."
    losses = [journal.tail(run.metrics)[-1]["loss"] for run in (undisturbed, faulty)]
    said = f"The run went on with fewer nodes, which rounds differently. Last losses: {losses[0]:.6f}, {losses[1]:.6f}."
    return math.isclose(*losses, rel_tol=1e-2), said


def _shrunk(config: Config) -> Config:
    """The same layout, precision, optimizer and recovery rules, at a size for any machine's CPU."""
    was, nodes = config.launcher, min(config.launcher.nodes, 2)
    p, planned = (
        config.parallel,
        replace(config.resolved, procs_per_node=was.procs_per_node or was.gpus or fewest_procs(config)),
    )
    layouts.check_ranks(replace(config, resolved=planned))
    pp, replicas, shards, tp, cp, _ = (min(n, 2) for n in astuple(ParallelDims.of(replace(config, resolved=planned))))
    p = replace(p, ep=1)  # the tiny model is dense
    p = replace(p, tp=tp, cp=cp, pp=pp, stages_per_rank=2, shards=shards if p.kind == "hsdp" else None)
    procs = max(min(planned.procs_per_node, 2), pp * replicas * shards * tp // nodes)
    fewest = was.min_nodes and (max(1, nodes - 1) if was.min_nodes < was.nodes else nodes)
    spares = min(max(was.spares, was.nodes - nodes), 1)  # a third node becomes a spare
    shape = {key: getattr(config.model, key) for key in ("family", "tie_embeddings", "rope_theta", "rope_scaling")}
    return replace(
        config,
        run=replace(config.run, dir=None),
        model=Model(dim=64, n_layers=max(2, p.stages), n_heads=4, n_kv_heads=4 if config.model.gpt else 2, **shape),
        adapter=Adapter(),
        optim=replace(config.optim, groups=[]),  # the groups may name parameters that the small model lacks
        parallel=p,
        precision=replace(config.precision, min_width=None, first_bf16_blocks=None, last_bf16_blocks=None),
        data=Data(seq_len=32),
        train=replace(config.train, global_batch=8, batch_ramp=[], micro_batch=None, compile=False, device="cpu"),
        eval=replace(config.eval, sets={}, prompts=[]),
        checkpoint=replace(config.checkpoint, local=replace(config.checkpoint.local, dir=None)),
        launcher=Launcher(nodes=nodes, spares=spares, min_nodes=fewest, procs_per_node=procs),
    )


def _brief(config: Config) -> Config:
    """Shortens a config of the built-in trainer to the drill's few dozen steps, with deterministic kernels."""
    share = 0 if config.recovery.replay_share == 0 else faults.REPLAY_SHARE
    return replace(
        config,
        recovery=replace(config.recovery, replay_share=share),
        run=replace(config.run, init_from=None),
        checkpoint=replace(config.checkpoint, shared=replace(config.checkpoint.shared, keep_best=None)),
        train=replace(config.train, steps=faults.STEPS, tokens=None, epochs=None, deterministic=True),
        optim=replace(config.optim, warmup_steps=faults.STEPS // 2),
        eval=replace(
            config.eval, every=0, target_loss=None, max_samples=min(config.eval.max_samples, config.train.global_batch)
        ),
    )
