"""Runs the short trial jobs of `keepstep check`, `eval` and `drill`, each in a temporary run folder."""

import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from keepstep.errors import RunError, UserError, warn
from keepstep.launch import schedulers
from keepstep.launch.config import LaunchConfig, Wandb
from keepstep.launch.monitoring import status
from keepstep.launch.monitoring.display import Display
from keepstep.launch.records import code, configs, jobs, project
from keepstep.launch.schedulers import liveness, local
from keepstep.launch.schedulers.liveness import JobWatch
from keepstep.launch.submit import compose, freeze
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config
from keepstep.trainer.data import samples


def one_config(args: list[str]) -> Config | None:
    """Composes the trial's config. Returns None if a flag such as --help has been handled instead."""
    configs = [config for config, _ in compose.compose(args)]
    if len(configs) > 1:
        raise UserError("This command takes one config, and not a sweep. Give each key a single value.")
    if any(config.launcher.kind == "manual" for config in configs):
        raise UserError("This command starts its own job, so it needs launcher=local, slurm or kubernetes.")
    if any(config.launcher.dry_run for config in configs):
        raise UserError("launcher.dry_run is only for `keepstep run`. Leave it out.")
    return configs[0] if configs else None


@contextmanager
def home(config: LaunchConfig, name: str) -> Iterator[Path]:
    """Yields a temporary folder beside the run folder, and so on the same storage.

    After an error the folder is kept, for its logs.
    """
    parent = Path(config.run.dir).parent if config.run.dir else Path("runs").absolute()
    made = not parent.exists()
    parent.mkdir(parents=True, exist_ok=True)
    yield (path := Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent)))
    shutil.rmtree(path)
    if made:
        with suppress(OSError):  # another run has used the folder since
            parent.rmdir()


def prepare(path: Path, config: LaunchConfig) -> RunFolder:
    """Makes the trial's run folder, with the hooks, uploads, W&B and Prometheus off, and a private exclusion list."""
    folder = RunFolder(path)
    folder.make()
    code.freeze(folder, freeze.own_files(config))
    if not isinstance(config, Config):
        project.freeze(folder, config)
    run, recovery = replace(config.run, dir=str(folder.path)), replace(config.recovery, on_event=[])
    if isinstance(config, Config) and config.resolved.prompts:
        shutil.copytree(samples.tokenizer_folder(config), folder.tokenizer)
    config = replace(config, checkpoint=replace(config.checkpoint, on_commit=[]))
    if not config.resolved.check_only:
        config = config.with_remote(None)
    config = replace(config, wandb=Wandb(), monitor=replace(config.monitor, prometheus_file=None))
    configs.write(
        folder, replace(config, run=run, recovery=recovery, resolved=replace(config.resolved, exclusions=None))
    )
    return folder


def run_to_finish(folder: RunFolder, failure: str) -> None:
    """Like `run_to_end`, but raises RunError unless the trial finishes. `failure` begins the error's text."""
    ended = run_to_end(folder)
    if ended["state"] != "finished":
        raise RunError(f"{failure}: {ended['cause']} Its logs: keepstep logs {folder.path}")


def run_to_end(folder: RunFolder) -> dict[str, object]:
    """Submits the trial, waits for its end, and returns its status. Ctrl-C cancels the job."""
    config, job = configs.read(folder), liveness.claim(folder)
    scheduler = schedulers.get(config.launcher.kind)
    scheduler.check(folder, config)
    job_id = scheduler.submit(folder, config, job, Display(folder, config, quiet=True))
    if scheduler.foreground:
        if local.interrupted:
            raise KeyboardInterrupt
        return status.describe(folder, live=False)
    print(f"Waiting for job {job_id} ...", file=sys.stderr)
    watch = JobWatch(folder)
    try:
        while watch.look().live:
            time.sleep(0.5)
    except KeyboardInterrupt:
        if (last := jobs.latest(folder)) and last.id and not scheduler.cancel(last):
            warn(f"Job {last.id} could not be cancelled.")
        raise
    return status.describe(folder)
