"""Launching, shared by `run` and `resume`: the last checks, then freezing the run and submitting its job."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from keepstep.checkpoint import reader, shared
from keepstep.errors import UserError, warn
from keepstep.launch import processes, schedulers
from keepstep.launch.monitoring import wandb_id
from keepstep.launch.monitoring.display import Display
from keepstep.launch.records import checkpoints, configs, jobs, parents, project
from keepstep.launch.remote import owner, upload
from keepstep.launch.remote.bucket import Bucket
from keepstep.launch.schedulers import liveness, local
from keepstep.launch.setup import identity, origin
from keepstep.launch.setup.validate import secrets_are_given
from keepstep.launch.submit.freeze import CODE_DIFFERS, freeze, note_changed_code
from keepstep.launch.submit.launch import Launch
from keepstep.run import files, journal
from keepstep.run.folder import RunFolder


def warn_of_ineffective(launch: Launch) -> None:
    for text in launch.ineffective_settings():
        warn(text)


def hand_over(folder: RunFolder, command: Sequence[str]) -> int:
    """A run is driven by its own code, since another version may not know our keys, or may write others."""
    print(CODE_DIFFERS, file=sys.stderr)
    code, is_stopped = processes.call(folder, *command)
    local.interrupted += is_stopped  # an interruption ends a sweep
    if code == 2:
        advice = "If it lacks a key or an option that you have given, add --update-code to `keepstep resume`."
        print(f"That error is from the run's frozen code, of another version. {advice}", file=sys.stderr)
    return code


def check(launch: Launch) -> None:
    """Fills in the launch's run.dir, and checks it against the scheduler, the remote tier and the workload's needs."""
    folder = launch.run
    launch.config = config = replace(launch.config, run=replace(launch.config.run, dir=str(folder.path)))
    schedulers.get(config.launcher.kind).check(folder, config)
    if (url := config.checkpoint.remote.url) and not config.launcher.dry_run:
        launch.has_bucket = owner.check(url, folder, launch.takes_over)
        if launch.has_bucket and folder.exists():
            upload.Uploader(folder, configs.read(folder).with_remote(url)).require_up_to_date()
    launch.check(trains=not (config.launcher.dry_run or _is_finished(launch, verify_hashes=False)))


def verify_origins(launches: list[Launch]) -> None:
    """Checks the hashes of each `run.init_from` checkpoint, once. This is the slowest check, so call it last."""
    for checkpoint in dict.fromkeys(filter(None, map(_origin, launches))):
        origin.verify(checkpoint)


def _origin(launch: Launch) -> Path | None:
    """The checkpoint of `run.init_from`, if the job is going to load it."""
    folder, config = launch.run, launch.config
    if launch.handed_over_as or config.launcher.dry_run or not config.run.init_from:
        return None
    if launch.parent_checkpoint:
        return launch.parent_checkpoint
    return None if journal.tail(folder.metrics) or shared.scan(folder.checkpoints, folder.id) else folder.init


def start(launch: Launch, verify_hashes: bool) -> int:
    """Freezes the run and submits its job, unless the run is finished. Returns the command's exit code."""
    folder, config = launch.run, launch.config
    if launch.handed_over_as:
        return hand_over(folder, launch.handed_over_as)
    scheduler = schedulers.get(config.launcher.kind)
    if config.launcher.dry_run:
        _print_notes(launch)
        print(scheduler.dry_run(folder, config.without_secrets(), 1 + max(jobs.numbers(folder), default=0)))
        return 0
    if not launch.brings_back and _is_finished(launch, verify_hashes):
        print(launch.finished_text(files.read_json(folder.state)))
        if not launch.request.update_code:
            note_changed_code(folder, config)
        if config.checkpoint.remote.url:
            upload.catch_up(folder, config)
        if launch.changes or launch.request.update_code:
            print("Nothing was changed.", file=sys.stderr)
        return 0
    secrets_are_given(config, project.lacking(folder) if launch.takes_over else [])
    folder.make()
    wandb_id.record(folder)
    if launch.has_bucket:
        owner.claim(Bucket(str(config.checkpoint.remote.url)), folder, launch.takes_over)
    job = liveness.claim(folder)
    before = configs.read(folder) if folder.exists() else None
    if launch.parent and launch.parent_checkpoint:
        parents.write(folder, launch.parent)
    freeze(folder, config, launch.changes, launch.parent_checkpoint, launch.request.update_code, launch.step)
    _print_notes(launch)
    display = Display(folder, config)
    if scheduler.foreground:
        with display:
            scheduler.submit(folder, config, job, display)
        return display.summarize()
    try:
        job_id = scheduler.submit(folder, config, job, display)
    except UserError:  # the scheduler refused the job, so undo the launch
        jobs.file(folder, job.number).unlink()
        if before:
            freeze(folder, before, identity.changes(config, before), parent=None, update_code=False, step=launch.step)
        else:
            folder.config_file.unlink()  # without it the folder is not a run, and a later launch may take it over
        raise
    if job_id:
        where = folder.for_shell()
        print(f"Submitted job {job_id} for {folder.path}")
        print(f"  keepstep status {where} --watch\n  keepstep logs {where} --follow\n  keepstep stop {where}")
    return 0


def _print_notes(launch: Launch) -> None:
    for note in launch.notes:
        print(note, file=sys.stderr)


def _is_finished(launch: Launch, verify_hashes: bool) -> bool:
    """Whether the run has reached its last step or its target loss, and its last checkpoint is intact."""
    folder = launch.run
    if not folder.exists() or (state := files.read_json(folder.state)).get("state") != "finished":
        return False
    saved = shared.current(shared.scan(folder.checkpoints, folder.id))
    if launch.is_reopened() or (saved and launch.config.abandons(*saved[-1][1].key)):
        return False
    if (last_step := launch.last_step(state)) is None:
        return True
    if not saved or saved[-1][1].step < last_step:
        return False
    return not (reader.verify(saved[-1][0]) if verify_hashes else checkpoints.wrong_sizes(*saved[-1]))
