"""Freezes a copy of a script's project in the run folder, as `script/`.

Source and config files are copied. Everything else beside them becomes a symbolic link to the original, so a script
still finds its data relative to `__file__`. What the script itself writes into the copy is never touched.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import xxhash

from keepstep.errors import UserError
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import config_files, named_files
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder
from keepstep.utils import units

_INDEX = ".keepstep.json"  # a file in the copy that holds the hash of each copied file
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".distcp", ".pkl", ".npz")
_MOST_FILES = 200_000  # the most files that are scanned in a project


def root_of(script: Path) -> Path:
    """The git repository that tracks or would track this file or folder, or else the folder that it is in."""
    folder = script if script.is_dir() else script.parent
    top = _git(folder, "rev-parse", "--show-toplevel")
    is_ignored = _git(folder, "check-ignore", str(script)) is not None
    return Path(top.rstrip("\n")).resolve() if top and not is_ignored else folder


def sources(config: LaunchConfig) -> dict[str, str]:
    """The hash of each file to copy, by its path in the project. Raises UserError if they are too many or too large."""
    root, found, total = Path(config.resolved.script_project), {}, 0
    is_not_code = cache(_is_not_code)
    for count, path in enumerate(_candidates(root)):
        if count > _MOST_FILES:
            raise UserError(f"{root} has over {_MOST_FILES:,} files. Make it a git repository that ignores the data.")
        if not _is_source(path, config) or any(map(is_not_code, _parents(path, root))):
            continue
        total += path.stat().st_size
        if total > units.size(config.script.max_code_size):
            raise UserError(
                f"The source and config files in {root} exceed script.max_code_size={config.script.max_code_size}, "
                f"at {path}. Have git ignore what is not code, or raise the limit."
            )
        found[str(path.relative_to(root))] = xxhash.xxh3_64_hexdigest(path.read_bytes())
    return found


def changes(run: RunFolder, config: LaunchConfig) -> list[Path]:
    """The originals that were edited, added or removed since they were frozen. A project that is gone has none."""
    root, old = Path(config.resolved.script_project), files.read_json(run.script / _INDEX)
    try:
        new = sources(config) if storage.exists(root) else old
    except UserError:  # it has outgrown the limits, which matters only if it is copied again
        return [root]
    names = [name for name in old | new if old.get(name) != new.get(name)]
    return list(dict.fromkeys([*named_files.changed(run, config), *(root / name for name in names)]))


def edited(run: RunFolder, config: LaunchConfig) -> list[Path]:
    """Those of the `changes` that the run has an older copy of. A new file may well be one of the script's outputs."""
    root = Path(config.resolved.script_project)
    copied = {root / name for name in files.read_json(run.script / _INDEX)} - named_files.places(run, config).keys()
    outdated = {root, *copied, *named_files.changed(run, config)}
    return [path for path in changes(run, config) if path in outdated]


def freeze(run: RunFolder, config: LaunchConfig) -> None:
    """Makes the copy, or brings it up to date."""
    root, copy = Path(config.resolved.script_project), run.script
    old, new = files.read_json(copy / _INDEX), sources(config)
    for name in old.keys() - new.keys():
        (copy / name).unlink(missing_ok=True)
    for folder in sorted(_folders(run, config, new)):
        if (copy / folder).is_symlink():
            (copy / folder).unlink()
        (copy / folder).mkdir(parents=True, exist_ok=True)
    for name in new:
        if new[name] != old.get(name):
            config_files.copy(root / name, copy / name)
    files.replace(copy / _INDEX, json.dumps(new))
    named_files.freeze(run, config, update=True)
    link(run, config)


def link(run: RunFolder, config: LaunchConfig) -> None:
    """Adds a link to each original that the copy lacks."""
    root, copy = Path(config.resolved.script_project), run.script
    for folder in _folders(run, config, files.read_json(copy / _INDEX)):
        (copy / folder).mkdir(parents=True, exist_ok=True)
        for name in storage.names(root / folder):
            original, place = root / folder / name, copy / folder / name
            # A link to a folder that contains the run folder would make a loop.
            if name != "__pycache__" and not os.path.lexists(place) and not run.path.is_relative_to(original):
                place.symlink_to(original)


def frozen_files(run: RunFolder) -> list[Path]:
    """The copied files and their index, without links, files with credentials, or files that the script wrote."""
    paths = [run.script / name for name in files.read_json(run.script / _INDEX)] + named_files.copies(run)
    return [run.script / _INDEX, *(path for path in paths if not config_files.is_key(path))]


def frozen_sources(run: RunFolder) -> list[Path]:
    """The copy's Python files."""
    return [run.script / name for name in files.read_json(run.script / _INDEX) if name.endswith(".py")]


def lacking(run: RunFolder) -> list[Path]:
    """The files that the index lists and the copy lacks.

    A copy restored from a bucket lacks the files with credentials.
    """
    paths = [run.script / name for name in files.read_json(run.script / _INDEX)]
    return [path for path in paths if not storage.exists(path)]


def _folders(run: RunFolder, config: LaunchConfig, names: Iterable[str]) -> set[Path]:
    """The folders that are real directories in the copy, and not symbolic links. Paths are relative to the project."""
    root = Path(config.resolved.script_project)
    folders = {Path(), *(folder for name in names for folder in Path(name).parents)}
    folders.add(Path() if config.resolved.script_is_file else Path(config.resolved.script_folder).relative_to(root))
    # The ancestors of the run folder cannot be links, since that would make a loop. So their other contents need links
    # of their own.
    if run.path.is_relative_to(root):
        folders.update(run.path.relative_to(root).parents)
    return folders


def _candidates(root: Path) -> Iterator[Path]:
    """The files that git does not ignore, those of submodules included. Outside git, all that are not hidden."""
    is_repository = storage.exists(root / ".git")
    listed = _git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard") if is_repository else None
    if listed is None:
        names = [name for name in storage.names(root) if not name.startswith(".")]
    else:
        names = list(filter(None, listed.split("\0")))
    for path in (root / name for name in names):
        if not path.is_dir():
            yield path
        elif not path.is_symlink() and not _is_not_code(path):
            yield from _candidates(path)


def _is_source(path: Path, config: LaunchConfig) -> bool:
    if path.suffix == ".py" or str(path) == config.resolved.script[0]:
        return path.is_file()
    return path.suffix in config_files.SUFFIXES and config_files.is_small(path)


def _parents(path: Path, root: Path) -> list[Path]:
    return [root / folder for folder in path.relative_to(root).parents[:-1]]


def _is_not_code(folder: Path) -> bool:
    """Whether it is a run folder, even one that is being set up, a Python environment, or a folder of saved weights."""
    names = storage.names(folder)
    suffixes = {Path(name).suffix for name in names}
    has_weights = ".py" not in suffixes and not suffixes.isdisjoint(_WEIGHTS_SUFFIXES)
    return has_weights or {"run.json", "jobs"} <= set(names) or "pyvenv.cfg" in names or "conda-meta" in names


def _git(folder: Path, *args: str) -> str | None:
    """What the command prints. None if it fails, as it does outside a repository, or if git is not installed."""
    if not shutil.which("git"):
        return None
    done = subprocess.run(["git", "-C", folder, *args], capture_output=True)
    return os.fsdecode(done.stdout) if done.returncode == 0 else None
