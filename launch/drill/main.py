"""The drill: trains a config briefly twice, undisturbed and under faults, and compares the results."""

import argparse
import math
import sys
from dataclasses import astuple, replace
from pathlib import Path

from keepstep.checkpoint import manifest
from keepstep.errors import RunError, UserError
from keepstep.faults import MODULE
from keepstep.launch import schedulers
from keepstep.launch.config import LaunchConfig, Launcher
from keepstep.launch.config.schema import key_of
from keepstep.launch.drill import faults, script, trial
from keepstep.launch.monitoring import format
from keepstep.launch.records import checkpoints, configs, exclusions, project
from keepstep.launch.setup import resolve as launcher_keys
from keepstep.launch.submit import script as script_config
from keepstep.run import files, journal
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Adapter, Config, Data, Model
from keepstep.trainer.config.dims import ParallelDims, fewest_procs
from keepstep.trainer.setup import defaults, layouts, validate
from keepstep.trainer.setup.resolve import resolve
from keepstep.utils import units

_SIGNS = {"damaged checkpoint": ("checkpoint_damaged",), "preemption signal": ("stopping",)}


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser("keepstep drill", add_help=False, allow_abbrev=False)
    parser.add_argument("--shrink", action="store_true")
    parser.add_argument("--report", type=Path)
    own_args, command = script_config.split(args)
    flags, overrides = parser.parse_known_args(own_args)
    if not (given := trial.one_config(overrides)):
        return 0
    if command is not None and flags.shrink:
        raise UserError("--shrink is for the built-in trainer. Give your script the arguments for a small model.")
    config = _of_trainer(given, flags.shrink) if command is None else _of_script(given, command, overrides)
    if config.checkpoint.remote.url:
        print("Note: a drill uploads nothing. `keepstep check` tests checkpoint.remote.url.", file=sys.stderr)
    with trial.home(config, "drill") as home:
        _drill(home, config, flags.report)
    return 0


def _of_trainer(given: Config, shrinks: bool) -> Config:
    brief = _brief(_shrunk(given) if shrinks else given)
    schedulers.require(brief.launcher)
    config = defaults.for_trial(resolve(brief))
    if brief.train.global_batch:
        validate.even_batch(config)
    return config


def _of_script(given: Config, command: list[str], overrides: list[str]) -> LaunchConfig:
    config = script_config.with_script(given, command, list(map(key_of, overrides)))
    schedulers.require(config.launcher)
    config = launcher_keys.resolve(config)
    project.sources(config)  # refuses a project that is too large to copy, before anything is written
    warning = f"Warning: {config.script_name} is run several times, and writes its own outputs again."
    print(f"{warning} It must not resume from them, in the drill or after it.", file=sys.stderr)
    return config


def _drill(home: Path, config: LaunchConfig, report_file: Path | None) -> None:
    if isinstance(config, Config):
        validate.space(config, home, 0)
    print(f"Training {faults.STEPS} steps undisturbed ...", file=sys.stderr)
    undisturbed = _train_undisturbed(home / "undisturbed", config)
    steps = script.steps_of(undisturbed) if config.script_name else faults.STEPS
    single_node = config.launcher.nodes + config.launcher.spares == 1
    flips = isinstance(config, Config) and _has_third_node(config) and config.recovery.replay_share != 0
    schedule = faults.schedule(steps, flips)
    planting = f"from keepstep.launch.drill import faults\nfaults.plant({single_node}, {steps}, {flips})\n"
    faulty = _prepare(home / "faults", config, steps, planting)
    print(f"Training them again under {len(schedule)} faults ...", file=sys.stderr)
    status = trial.run_to_end(faulty)
    rows = [_outcome(faulty, step, fault) for step, fault in schedule.items()]
    print(format.table([("fault", "detected", "training again", "steps lost", "result"), *rows]))
    if not flips and not config.script_name:
        print("No bit was flipped. That test needs replays, and three data-parallel nodes (one may be a spare).")
    if status["state"] != "finished":
        same, conclusion = False, str(status["cause"])
    elif _last_checkpoint(undisturbed).ranks != _last_checkpoint(faulty).ranks:
        same, conclusion = _compare_losses(undisturbed, faulty)
    elif config.script_name:
        same, conclusion = script.compare(undisturbed, faulty, lambda: _train_undisturbed(home / "again", config))
    else:
        # The manifests have a hash of every file.
        same = _last_checkpoint(undisturbed).files == _last_checkpoint(faulty).files
        conclusion = "The weights match, bit for bit." if same else "The weights DO NOT MATCH."
    print(f"\n{conclusion}")
    if report_file:
        from keepstep.launch.monitoring import report

        report.write([faulty], report_file, None)
    if not same or any(row[-1] != "ok" for row in rows):
        raise RunError(f"The drill failed. Its logs: keepstep logs {faulty.path}")


def _has_third_node(config: Config) -> bool:
    """Whether a flipped bit can be traced to one node, which takes three nodes that can compute the same work.

    So each tensor- and context-parallel group must fit on one node. Each pipeline stage needs at least two active
    nodes, and a third that may be a spare.
    """
    dims, per_node = ParallelDims.of(config), config.resolved.procs_per_node
    in_a_stage = dims.data * dims.tp * dims.cp // per_node
    return per_node % (dims.tp * dims.cp) == 0 and in_a_stage >= 2 and in_a_stage + config.launcher.spares >= 3


def _train_undisturbed(path: Path, config: LaunchConfig) -> RunFolder:
    run = _prepare(path, config, faults.STEPS, planting="")
    if (status := trial.run_to_end(run))["state"] != "finished":
        raise RunError(f"The run fails with no fault: {status['cause']} Its logs: keepstep logs {run.path}")
    return run


def _prepare(path: Path, config: LaunchConfig, steps: int, planting: str) -> RunFolder:
    """Makes a trial run that excludes the same nodes as the real run.

    `planting` is the Python source that installs the trial's faults.
    """
    run = trial.prepare(path, _with_frequent_saves(config, every=max(1, faults.EVERY * steps // faults.STEPS)))
    with exclusions.editing(exclusions.file_of(run, configs.read(run))) as entries:
        entries |= exclusions.of_run(run, config)
    if config.script_name:
        planting += "from keepstep.launch.drill import script_hooks\nscript_hooks.plant()\n"
    if planting:
        (run.code / f"{MODULE}.py").write_text(planting)
    return run


def _shrunk(config: Config) -> Config:
    """The same layout, precision, optimizer and recovery rules, at a size for any machine's CPU."""
    was, nodes = config.launcher, min(config.launcher.nodes, 2)
    p, planned = (
        config.parallel,
        replace(config.resolved, procs_per_node=was.procs_per_node or was.gpus or fewest_procs(config)),
    )
    layouts.check_ranks(replace(config, resolved=planned))
    pp, replicas, shards, tp, cp = (min(n, 2) for n in astuple(ParallelDims.of(replace(config, resolved=planned))))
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


def _with_frequent_saves(config: LaunchConfig, every: int) -> LaunchConfig:
    """Saves to memory at each step, and to the local and shared tiers after `every` steps.

    A disabled memory or local tier stays disabled, but the shared tier is always enabled.
    """
    memory, local, shared = config.checkpoint.memory, config.checkpoint.local, config.checkpoint.shared
    memory = replace(memory, every="never" if memory.every == "never" else 1)
    local = replace(local, every="never" if local.every == "never" else every)
    shared = replace(shared, every=every, keep=2, keep_every=None)
    hang = config.recovery.hang_timeout
    return replace(
        config,
        recovery=replace(config.recovery, hang_timeout=hang if hang == "auto" or units.seconds(hang) <= 300 else "5m"),
        checkpoint=replace(config.checkpoint, memory=memory, local=local, shared=shared),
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


def _outcome(run: RunFolder, step: int, fault: str) -> tuple[str, ...]:
    if not (struck := files.read_json(faults.record(run.path, step))):
        return fault, "-", "-", "-", "NOT REACHED"

    def first(path: Path, *kinds: str) -> JsonDict | None:
        after = (row for row in journal.Follower(path).rows() if row["time"] > struck["time"])
        return next(
            (r for r in after if r.get("kind") in kinds or (not kinds and r["attempt"] > struck["attempt"])), None
        )

    if fault == faults.FLIPPED_BIT:
        return _outcome_of_flip(run, struck["time"])
    noticed = first(run.events, *_SIGNS.get(fault, ("restart", "new_job")))
    back, resumed = first(run.metrics), first(run.events, "resume", "start")
    seconds = [f"{row['time'] - struck['time']:.1f} s" if row else "never" for row in (noticed, back)]
    return fault, *seconds, str(resumed["steps_lost"]) if resumed else "-", "ok" if noticed and back else "FAILED"


def _outcome_of_flip(run: RunFolder, struck: float) -> tuple[str, ...]:
    """The table row for the flipped bit.

    The fault counts as detected once a node is blamed, for which a spare may first have to recompute the step.
    """
    events = journal.Follower(run.events).rows()
    blamed = next((event["time"] for event in events if event.get("failure") == "miscomputed"), math.inf)
    resumed = next((e for e in events if e["time"] > blamed and e["kind"] in ("resume", "start")), None)
    back = next((row for row in journal.Follower(run.metrics).rows() if row["time"] > blamed), None)
    if not (resumed and back):
        return faults.FLIPPED_BIT, "never", "never", "-", "FAILED"
    seconds = [f"{moment - struck:.1f} s" for moment in (blamed, back["time"])]
    return faults.FLIPPED_BIT, *seconds, str(resumed["steps_lost"]), "ok"


def _last_checkpoint(run: RunFolder) -> manifest.Manifest:
    return manifest.read(checkpoints.pick(run, None))


def _compare_losses(undisturbed: RunFolder, faulty: RunFolder) -> tuple[bool, str]:
    """Compares the last losses of runs that ended on different numbers of ranks.

    Returns whether they are close, and a message for the user.
    """
    if configs.read(undisturbed).script_name:
        return True, "The run went on with fewer nodes, which changes a script's batches. The results are not compared."
    losses = [journal.tail(run.metrics)[-1]["loss"] for run in (undisturbed, faulty)]
    said = f"The run went on with fewer nodes, which rounds differently. Last losses: {losses[0]:.6f}, {losses[1]:.6f}."
    return math.isclose(*losses, rel_tol=1e-2), said
