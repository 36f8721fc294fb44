"""Checks that the paths which the pods use are on a shared volume, and moves default paths onto one."""

from collections.abc import Mapping
from pathlib import Path

from keepstep.errors import warn
from keepstep.launch.config import LaunchConfig
from keepstep.launch.schedulers.base import VOLUME_DEFAULTS
from keepstep.launch.schedulers.kubernetes import template
from keepstep.run.folder import RunFolder


def shared_default(config: LaunchConfig, default: Path, name: str) -> str | None:
    """A path on the run folder's volume to use instead of `default`, if the pods cannot reach `default`.

    Default paths are in the home folder, which pods often do not mount.
    """
    folders = template.shared_folders(config.launcher.pod)
    volume = _volume_of(Path(config.run.dir or "runs"), folders)
    return str(volume / VOLUME_DEFAULTS / name) if volume and not _volume_of(default, folders) else None


def warn_of_unshared(run: RunFolder, config: LaunchConfig) -> None:
    pod, resolved, url = config.launcher.pod, config.resolved, config.checkpoint.remote.url or ""
    written = {
        "the run folder": str(run.path),
        "launcher.exclusions": resolved.exclusions,
        "checkpoint.remote.url": url.removeprefix("file://") if url.startswith("file://") else None,
    }
    read = config.workload.input_folders()
    missing = _outside(written, template.shared_folders(pod))
    missing += _outside(read, template.shared_folders(pod, writable=False))
    if missing:
        problem = f"launcher.pod declares no shared volume for {', '.join(missing)}"
        warn(f"{problem}. Each pod needs those at the same paths, and writes to some.")


def _outside(paths: Mapping[str, str | None], folders: list[Path]) -> list[str]:
    return [f"{what} ({path})" for what, path in paths.items() if path and not _volume_of(Path(path), folders)]


def _volume_of(path: Path, folders: list[Path]) -> Path | None:
    return next((folder for folder in folders if path.resolve().is_relative_to(folder.resolve())), None)
