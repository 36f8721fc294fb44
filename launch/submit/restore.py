"""Makes a run folder from a run's remote tier, for `keepstep resume URL`."""

import shutil
from dataclasses import replace
from pathlib import Path

from keepstep.errors import UserError, warn
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import configs, project
from keepstep.launch.remote import download
from keepstep.launch.remote.download import RemoteRun
from keepstep.launch.schedulers.base import VOLUME_DEFAULTS
from keepstep.run import journal, storage
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config


def restored(remote: RemoteRun, run: RunFolder, step: int | None) -> bool:
    """Restores the run into its folder. Returns False, and changes nothing, if the folder already has this run."""
    if run.exists():
        if run.id != remote.store.run:
            raise UserError(f"run.dir={run.path} holds another run. Name a new folder.")
        return False
    config = download.restore(remote, run, step)
    exclusions = _unless_volume_default(config.launcher.exclusions)
    config = replace(config, launcher=replace(config.launcher, exclusions=exclusions))
    if isinstance(config, Config):
        config = replace(config, data=replace(config.data, cache_dir=_unless_volume_default(config.data.cache_dir)))
    else:
        config = _with_project(run, config)
    journal.append(run.events, journal.event("restored", f"Restored the run from {remote.url}.", url=remote.url))
    configs.write(run, config)
    return True


def _unless_volume_default(path: str | None) -> str | None:
    """Clears a default path that the scheduler placed on the old cluster's volume. The launch picks a new one."""
    return None if path and Path(path).parent.name == VOLUME_DEFAULTS else path


def _with_project(run: RunFolder, config: LaunchConfig) -> LaunchConfig:
    """If this cluster lacks the script's project or working folder, points the config at a copy of the frozen code."""
    resolved = config.resolved
    root, folder = Path(resolved.script_project), Path(resolved.script_folder)
    if storage.exists(root) and storage.exists(folder):
        project.link(run, config)
        return config
    stand_in = run.path / "project"
    shutil.copytree(run.script, stand_in, dirs_exist_ok=True)

    def moved(path: Path) -> str:
        return str(stand_in / path.relative_to(root) if path.is_relative_to(root) else stand_in)

    Path(moved(folder)).mkdir(parents=True, exist_ok=True)
    command = [moved(Path(resolved.script[0])), *resolved.script[1:]] if resolved.script_is_file else resolved.script
    warn(f"{folder} is not here, so the script runs in {moved(folder)}, with only its code.")
    resolved = replace(resolved, script=command, script_folder=moved(folder), script_project=str(stand_in))
    return replace(config, resolved=resolved)
