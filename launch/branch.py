"""`run.init_from`: finds the checkpoint that a new run starts from, and holds on to it."""

import json
import os
import shutil
from pathlib import Path

from launch.checkpoints import pick, wrong_sizes
from trainer import files
from trainer.checkpoint import manifest
from trainer.checkpoint.manifest import Manifest
from trainer.config import Config, result_settings
from trainer.data import samples
from trainer.errors import Damage, UserError
from trainer.folder import RunFolder


def parent_of(config: Config) -> Path | None:
    if not config.run.init_from:
        return None
    path = Path(config.run.init_from)
    try:
        if RunFolder(path).exists():
            path = pick(RunFolder(path), None)
        if problems := wrong_sizes(path, listing := manifest.read(path)):
            raise Damage(problems[0])
    except Damage as damage:
        raise UserError(
            f"run.init_from={path} is not a good checkpoint ({damage}). "
            "Give a run folder, or one of the folders under its checkpoints/."
        ) from None
    _same_model(config, path, listing)
    return path


def pin(checkpoint: Path, target: Path) -> None:
    """Links the files, so that the parent run may prune them while this one waits in the queue."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    for name in (manifest.NAME, *(file.name for file in manifest.read(checkpoint).files)):
        try:
            os.link(checkpoint / name, target / name)
        except OSError:  # another file system, or another user's files
            os.symlink(checkpoint / name, target / name)


def _same_model(config: Config, checkpoint: Path, parent: Manifest) -> None:
    ours = samples.tokenizer_folder(config) / "tokenizer.json"
    if (run := RunFolder(checkpoint.parent.parent)).exists():
        theirs = run.config().data.tokenizer
        if theirs != config.data.tokenizer and _vocabulary(run.tokenizer / ours.name) != _vocabulary(ours):
            raise UserError(f"run.init_from was trained with another tokenizer. Set data.tokenizer={theirs}")
    settings = result_settings(Config()) | parent.settings
    custom = [
        {k: v for k, v in s.items() if k.startswith("optim.custom.")} for s in (settings, result_settings(config))
    ]
    if config.run.init_optimizer and custom[0] != custom[1]:
        raise UserError("run.init_from was trained with another optimizer. Add run.init_optimizer=false.")
    differences = [
        f"{key}={json.dumps(settings[key])}"
        for key, value in result_settings(config).items()
        if key.startswith(("model.", "adapter.")) and key != "adapter.dropout" and settings[key] != value
    ]
    if differences:
        raise UserError(
            f"run.init_from holds a model of another shape. Give its own data.tokenizer, and {' '.join(differences)}"
        )


def _vocabulary(tokenizer: Path) -> object:
    return files.read_json(tokenizer).get("model", {}).get("vocab")
