"""Sees to it that what the pods read is on a volume that they share."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from launch.records import exclusions
from launch.schedulers.base import VOLUME_DEFAULTS
from launch.schedulers.kubernetes import template
from trainer.config import Config
from trainer.folder import RunFolder


def with_shared_defaults(config: Config, default_cache: Path) -> Config:
    """The cache and the exclusions are in the home folder by default. If pods lack that, the run's volume serves."""
    folders = template.shared_folders(config.launcher.pod)
    volume = _volume_of(Path(config.run.dir or "runs"), folders)
    if volume and not config.data.cache_dir and not config.script_name and not _volume_of(default_cache, folders):
        config = replace(config, data=replace(config.data, cache_dir=str(volume / VOLUME_DEFAULTS / "cache")))
    if volume and not config.launcher.exclusions and not _volume_of(exclusions.default_file(), folders):
        config = replace(
            config, launcher=replace(config.launcher, exclusions=str(volume / VOLUME_DEFAULTS / "exclusions.json"))
        )
    return config


def warn_of_unshared(run: RunFolder, config: Config) -> None:
    pod, resolved, url = config.launcher.pod, config.resolved, config.checkpoint.remote.url or ""
    written = {
        "the run folder": str(run.path),
        "launcher.exclusions": resolved.exclusions,
        "checkpoint.remote.url": url.removeprefix("file://") if url.startswith("file://") else None,
    }
    read = {
        "data.cache_dir": resolved.cache_dir,
        "the weights of model.source": resolved.weights,
        "the script's working folder": resolved.script_folder,
    }
    missing = _outside(written, template.shared_folders(pod)) + _outside(
        read, template.shared_folders(pod, writable=False)
    )
    if missing:
        problem = f"launcher.pod declares no shared volume for {', '.join(missing)}"
        print(f"Warning: {problem}. Each pod needs those at the same paths, and writes to some.", file=sys.stderr)


def _outside(paths: Mapping[str, str | None], folders: list[Path]) -> list[str]:
    return [f"{what} ({path})" for what, path in paths.items() if path and not _volume_of(Path(path), folders)]


def _volume_of(path: Path, folders: list[Path]) -> Path | None:
    return next((folder for folder in folders if path.resolve().is_relative_to(folder.resolve())), None)
