"""Fills in what the launcher's keys leave open: absolute paths, the workers on each node, the list of exclusions."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from keepstep.errors import UserError, warn
from keepstep.launch import gpu_health, schedulers
from keepstep.launch.config import LaunchConfig
from keepstep.launch.config.urls import is_url
from keepstep.launch.records import exclusions
from keepstep.launch.setup import validate

C = TypeVar("C", bound=LaunchConfig)


def resolve(config: C) -> C:
    """Validates and completes the launcher's keys."""
    config = absolute(config)
    validate.job(config.launcher)
    validate.no_credentials(config)
    listed = config.launcher.exclusions or (None if config.launcher.kind == "local" else str(exclusions.default_file()))
    hooks = {"recovery.on_event": config.recovery.on_event, "checkpoint.on_commit": config.checkpoint.on_commit}
    for key, hook in hooks.items():
        if hook and not shutil.which(hook[0]):
            warn(f"{key} names {hook[0]}, which is not found on this machine.")
    if listed:
        exclusions.read(Path(listed))
    return replace(config, resolved=replace(config.resolved, procs_per_node=_procs_per_node(config), exclusions=listed))


def full_path(path: str | None) -> str | None:
    return path and os.path.abspath(os.path.expanduser(path))


def absolute(config: C) -> C:
    run, local = config.run, config.checkpoint.local
    hook = [*config.checkpoint.on_commit]
    if hook and os.sep in hook[0]:
        hook[0] = str(full_path(hook[0]))
    scratch = local.dir if (local.dir or "").startswith("$") else full_path(local.dir)  # each node expands variables
    parent = run.init_from if is_url(run.init_from or "") else full_path(run.init_from)
    config = replace(
        config,
        run=replace(run, dir=full_path(run.dir), init_from=parent),
        monitor=replace(config.monitor, prometheus_file=full_path(config.monitor.prometheus_file)),
        checkpoint=replace(config.checkpoint, local=replace(local, dir=scratch), on_commit=hook),
    )
    scheduler = schedulers.get(config.launcher.kind)
    listed = full_path(config.launcher.exclusions)
    listed = listed or scheduler.shared_default(config, exclusions.default_file(), "exclusions.json")
    config = replace(config, launcher=replace(config.launcher, exclusions=listed))
    return config.with_remote((config.checkpoint.remote.url or "").rstrip("/") or None)


def _procs_per_node(config: LaunchConfig) -> int:
    launcher, device = config.launcher, config.train.device
    is_local = launcher.kind == "local"
    gpus = launcher.gpus if device != "cpu" else 0
    if is_local and launcher.share_gpus and device != "cpu" and gpu_health.gpus():
        return launcher.procs_per_node or config.workload.fewest_procs()
    if is_local and device != "cpu":
        gpus = len(gpu_health.gpus()) // launcher.all_nodes
    procs = launcher.procs_per_node or gpus or config.workload.fewest_procs()
    if procs > gpus and (gpus or (is_local and (device == "cuda" or (device == "auto" and gpu_health.gpus())))):
        raise UserError(
            f"Each node has {gpus} GPUs for {procs} workers. "
            "Lower launcher.procs_per_node or launcher.nodes, or set train.device=cpu."
        )
    return procs
