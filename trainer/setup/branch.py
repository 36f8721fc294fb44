"""Checks that the built-in trainer can start a branch from the checkpoint of `run.init_from`."""

import json
from pathlib import Path

from keepstep.checkpoint.manifest import FORMAT, Manifest
from keepstep.errors import UserError
from keepstep.launch.records import configs
from keepstep.launch.setup import origin
from keepstep.run import files
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config, result_settings
from keepstep.trainer.data import samples

_MAY_DIFFER = ("adapter.dropout", "model.rope_", "model.init_std")  # these keys affect no tensor's shape


def find(init_from: str) -> tuple[Path, Manifest]:
    path, listing = origin.find(init_from)
    if listing.format != FORMAT:
        raise UserError(f"run.init_from={path} holds a script's state, which the built-in trainer cannot load.")
    return path, listing


def check_model(config: Config, checkpoint: Path, parent: Manifest) -> None:
    ours = samples.tokenizer_folder(config) / "tokenizer.json"
    if (run := RunFolder(checkpoint.parent.parent)).exists():
        theirs = configs.read_as(Config, run).data.tokenizer
        if theirs != config.data.tokenizer and _vocabulary(run.tokenizer / ours.name) != _vocabulary(ours):
            raise UserError(f"run.init_from was trained with another tokenizer. Set data.tokenizer={theirs}")
    settings = result_settings(Config()) | parent.settings
    wanted = result_settings(config)
    optimizer_keys = [key for key in settings | wanted if key.startswith(("optim.kind", "optim.custom."))]
    if config.run.init_optimizer and any(settings.get(key) != wanted.get(key) for key in optimizer_keys):
        raise UserError("run.init_from was trained with another optimizer. Add run.init_optimizer=false.")
    differences = [
        f"{key}={json.dumps(settings.get(key))}"
        for key in wanted | settings
        if key.startswith(("model.", "adapter.")) and not key.startswith(_MAY_DIFFER)
        if settings.get(key) != wanted.get(key)
    ]
    if differences:
        raise UserError(f"run.init_from has another model shape. Leave it out, or give {' '.join(differences)}")


def _vocabulary(tokenizer: Path) -> object:
    return files.read_json(tokenizer).get("model", {}).get("vocab")
