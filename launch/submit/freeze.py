"""Writes a run's frozen inputs into its folder: code, tokenizer, the checkpoint that it branches from, and config."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from keepstep.checkpoint import manifest, shared
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import code, configs, named_files, project
from keepstep.launch.setup import identity, origin
from keepstep.run import files, journal, storage
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config
from keepstep.trainer.data import samples
from keepstep.trainer.setup import own_code

CODE_DIFFERS = "Note: the run keeps its frozen code. `keepstep resume RUN --update-code` takes the installed version."
_MOST_NAMES = 5


def freeze(
    run: RunFolder,
    config: LaunchConfig,
    changes: identity.Changes,
    parent: Path | None,
    update_code: bool,
    step: int = 0,
) -> None:
    """Writes the run's inputs into its folder, and logs changes of code and config as events.

    The config is written last, since its presence marks the folder as a run. The changes apply after step `step`.
    """
    is_new = not run.exists()
    _freeze_code(run, config, is_new, update_code)
    if not isinstance(config, Config):
        _freeze_project(run, config, is_new, update_code)
    elif is_new or "resolved.data" in changes:
        if storage.exists(run.tokenizer):
            shutil.rmtree(run.tokenizer)
        shutil.copytree(samples.tokenizer_folder(config), run.tokenizer)
    if is_new:  # a branch whose job was refused may have left its first checkpoint here
        for entry in shared.scan(run.checkpoints, run.id):
            if entry.manifest and entry.manifest.attempt == 0:
                shared.remove(entry.path)
    if parent and isinstance(config, Config):
        origin.pin(parent, run.init)
    elif parent:
        _adopt(run, parent)
    if not is_new:
        note_changed_code(run, config)
    if changes:
        _note(run, "config_changed", f"Changed on record:\n{identity.show(changes)}", changes=changes, step=step)
    configs.write(run, config)


def note_changed_code(run: RunFolder, config: LaunchConfig) -> None:
    """Says so if the code that is here now differs from the run's frozen code."""
    if storage.exists(run.code) and len(set(_digests(run, config))) > 1:
        print(CODE_DIFFERS, file=sys.stderr)
    if not isinstance(config, Config) and (changed := project.edited(run, config)):
        print(
            f"Note: your code has changed since the run froze it: {_listed(changed, config)}. The run keeps its copy. "
            "To take your changes, resume with --update-code, or start a new run in another run.dir.",
            file=sys.stderr,
        )


def own_files(config: LaunchConfig) -> list[Path]:
    """The user's modules that are frozen with keepstep's code. A script's project has a copy of its own."""
    return own_code.own_files(config, prefer_frozen=config.resolved.eval_only) if isinstance(config, Config) else []


def _freeze_code(run: RunFolder, config: LaunchConfig, is_new: bool, update_code: bool) -> None:
    if is_new or not storage.exists(run.code):
        code.freeze(run, own_files(config))
    elif update_code:
        old, installed = _digests(run, config)
        if old != installed:
            code.freeze(run, own_files(config))
            _note(run, "code_updated", f"Updated the run's code from {old} to {installed}.", old=old, new=installed)


def _digests(run: RunFolder, config: LaunchConfig) -> tuple[str, str]:
    """The hashes of the frozen code and of the installed code."""
    frozen_files = own_code.find(config, [run.code]) if isinstance(config, Config) else []
    return code.frozen_digest(run, frozen_files), code.installed_digest(own_files(config))


def _freeze_project(run: RunFolder, config: LaunchConfig, is_new: bool, update_code: bool) -> None:
    if is_new or not storage.exists(run.script):
        project.freeze(run, config)
    elif update_code and (changed := project.changes(run, config)):
        project.freeze(run, config)
        _note(run, "code_updated", f"Updated the run's copy of {_listed(changed, config)}.")
    else:
        named_files.freeze(run, config, update=False)  # new arguments may name new files


def _listed(paths: list[Path], config: LaunchConfig) -> str:
    names = [os.path.relpath(path, config.resolved.script_folder) for path in paths[:_MOST_NAMES]]
    return ", ".join(names) + (f" and {len(paths) - len(names)} more" if len(paths) > len(names) else "")


def _adopt(run: RunFolder, checkpoint: Path) -> None:
    """Makes the parent's checkpoint the first of a script's branch, which then resumes from it like any run."""
    listing = replace(manifest.read(checkpoint), run=run.id, attempt=0)
    target = run.checkpoints / shared.staging(run.checkpoints, listing.key).name
    origin.pin(checkpoint, target)
    files.replace(target / manifest.NAME, listing.text())


def _note(run: RunFolder, kind: str, text: str, **details: object) -> None:
    journal.append(run.events, journal.event(kind, text, **details))
    print(text, file=sys.stderr)
