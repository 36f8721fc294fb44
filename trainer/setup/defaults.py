"""Chooses the settings whose default depends on the machine. An existing run keeps the values that it began with."""

import re
from dataclasses import replace

from keepstep.launch import gpu_health
from keepstep.launch.records import configs
from keepstep.launch.setup import identity
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config

# GPU names as clusters spell them.
_WITHOUT_BF16 = re.compile(r"(?<![a-z])(v100|p100|p40|t4|titan|rtx_?20[678]0)", re.IGNORECASE)


def for_run(config: Config, member: str | None) -> Config:
    """Applies the machine's defaults to a resolved config of `keepstep run`. A branch keeps its parent's precision."""
    if not (config.resolved.precision_is_named or config.run.init_from):
        config = _with_precision(config, _precision_so_far(config, member) or _best_precision(config))
    folder = RunFolder(identity.folder_of(config, member))
    if config.train.deterministic is None and folder.exists():
        frozen = configs.read_as(Config, folder)
        config = replace(config, train=replace(config.train, deterministic=frozen.train.deterministic))
    return config


def for_trial(config: Config) -> Config:
    """The config with the precision that a new run would get."""
    if config.resolved.precision_is_named:
        return config
    return _with_precision(config, _best_precision(config))


def _precision_so_far(config: Config, member: str | None) -> str | None:
    """The precision of the run that this same command started earlier, if there is one.

    A run's default folder name depends on its precision, so the folder for each precision is tried.
    """
    for kind in ("fp32", "bf16"):
        folder = RunFolder(identity.folder_of(_with_precision(config, kind), member))
        if folder.exists() and (frozen := configs.read_as(Config, folder)).precision.kind == kind:
            is_named = frozen.resolved.precision_is_named
            if is_named is None:  # stored by an older release, whose default was always fp32
                is_named = kind != "fp32"
            if config.run.dir or not is_named:
                return kind
    return None


def _best_precision(config: Config) -> str:
    launcher = config.launcher
    if not on_gpus(config):
        return "fp32"
    if launcher.kind == "local":
        return "fp32" if gpu_health.older_than((8, 0)) else "bf16"
    return "fp32" if _WITHOUT_BF16.search(f"{launcher.gpus_per_node} {launcher.constraint}") else "bf16"


def on_gpus(config: Config) -> bool:
    """Whether the run will train on GPUs, as far as its launch can tell."""
    launcher, device = config.launcher, config.train.device
    if device != "auto":
        return device == "cuda"
    if launcher.kind == "local":
        return bool(gpu_health.gpus())
    asks_sbatch = any("gpu" in f"{option} {value}" for option, value in launcher.sbatch.items())
    return launcher.gpus > 0 or asks_sbatch or (launcher.kind == "manual" and bool(gpu_health.gpus()))


def _with_precision(config: Config, kind: str) -> Config:
    return replace(config, precision=replace(config.precision, kind=kind))  # type: ignore[arg-type]
