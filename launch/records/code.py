"""Freezes a copy of the code in the run folder, so that changes to the installed code do not affect the run."""

import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

import xxhash

import conf
import keepstep
import launch
import trainer
from keepstep.run import listing
from trainer.config import Config, Optim
from trainer.folder import RunFolder

_PACKAGES = {module.__name__: Path(module.__path__[0]) for module in (conf, keepstep, launch, trainer)}


def freeze(run: RunFolder, config: Config) -> None:
    draft = run.path / f".code-{uuid.uuid4().hex}"
    for name, source in _PACKAGES.items():
        for path in _sources(source):
            (draft / name / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / path, draft / name / path)
    for path in (*listing.matches(run.code, "*.py"), *own_files(config, prefer_frozen=config.resolved.eval_only)):
        shutil.copyfile(path, draft / path.name)
    shutil.copyfile(_PACKAGES["launch"] / "frozen_main.py", draft / "__main__.py")
    if run.code.exists():
        shutil.rmtree(run.code.rename(f"{draft}-old"), ignore_errors=True)
    draft.rename(run.code)


def digest(run: RunFolder, config: Config, installed: bool = False) -> str:
    """A hash of the run's frozen code or, with `installed`, of what `freeze` would copy now."""
    folders = [Path(), run.code] if installed else [run.code]
    total = xxhash.xxh3_64(b"".join(path.read_bytes() for path in _find_own(config, folders)))
    for name, source in _PACKAGES.items():
        root = source if installed else run.code / name
        for path in _sources(root):
            total.update(bytes(path) + (root / path).read_bytes())
    return total.hexdigest()


def is_running_from(run: RunFolder) -> bool:
    return _PACKAGES["launch"].parent.resolve() == run.code.resolve()


def _sources(root: Path) -> list[Path]:
    return sorted(path.relative_to(root) for path in listing.matches(root, "**") if path.suffix in (".py", ".yaml"))


def own_files(config: Config, prefer_frozen: bool) -> list[Path]:
    """The files of the user's model, loss and optimizer: in this folder, or frozen with the run or its parent."""
    run = [Path(config.run.dir, "code")] if config.run.dir else []
    parent = Path(config.run.init_from) if config.run.init_from else None
    of_parent = [parent / "code", parent.parent.parent / "code"] if parent else []  # it is a run, or a checkpoint
    return _find_own(config, [*run, Path(), *of_parent] if prefer_frozen else [Path(), *run, *of_parent])


def file_of(optim: Optim, folder: Path = Path()) -> Path | None:
    """The Python file in `folder` that defines the custom optimizer, if there is one."""
    return _file_of(optim.custom, folder)


def _find_own(config: Config, folders: list[Path]) -> list[Path]:
    calls = (config.model.custom, config.loss.custom, config.optim.custom)
    found = (next(filter(None, (_file_of(call, folder) for folder in folders)), None) for call in calls)
    return [path for path in found if path]


def _file_of(call: Mapping[str, object], folder: Path) -> Path | None:
    name = re.split("[.:]", str(call.get("_target_", "")))[0]
    return path if name and (path := folder / f"{name}.py").is_file() else None
