"""Freezes the config files that a script's arguments name, as in `--config cfg.yaml`, wherever they lie.

The arguments stay as they are: `keepstep.worker.opening` makes the script read the copies.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import xxhash

from keepstep.launch.config import LaunchConfig, secrets
from keepstep.launch.records import config_files
from keepstep.run.folder import RunFolder

_FOLDER = ".keepstep-named"
_SUFFIXES = (".py", *config_files.SUFFIXES)
# A script may read such a file in order to add to it, and must then see what others have added.
_OUTPUT_OPTION = re.compile(r"(?i)(?:^|[\W_])(?:out|output|save|log|report|result|metric)s?(?:$|[\W_]|file|path)")


def places(run: RunFolder, config: LaunchConfig) -> dict[Path, Path]:
    """For each path that may be frozen, where its copy belongs. It reads nothing."""
    folder, found = Path(config.resolved.script_folder), {}
    for name in _names(config):
        original = Path(os.path.normpath(folder / os.path.expanduser(name)))
        # Relative, so that the copy is still found when the run is restored in another place.
        digest = xxhash.xxh32_hexdigest(os.fsencode(os.path.relpath(original, folder)))
        suffix = "" if name.endswith(_SUFFIXES) else ".cfg"  # so that a file of arguments is searched for secrets too
        found[original] = run.script / _FOLDER / f"{digest}-{original.name}{suffix}"
    return found


def freeze(run: RunFolder, config: LaunchConfig, update: bool) -> None:
    """Copies the files that have no copy yet, and with `update` also those that have changed."""
    outdated = changed(run, config) if update else []
    for original, copy in places(run, config).items():
        if original in outdated or (not os.path.lexists(copy) and config_files.is_small(original)):
            copy.parent.mkdir(exist_ok=True)
            config_files.copy(original, copy)


def changed(run: RunFolder, config: LaunchConfig) -> list[Path]:
    """The originals that differ from their copy. One that the script has written has a link in place of its copy."""
    return [
        original
        for original, copy in places(run, config).items()
        if copy.is_file() and config_files.is_small(original) and original.read_bytes() != copy.read_bytes()
    ]


def copies(run: RunFolder) -> list[Path]:
    return [path for path in (run.script / _FOLDER).glob("*") if not path.is_symlink()]


def _names(config: LaunchConfig) -> Iterator[str]:
    """The paths in the forms PATH and OPTION=PATH, and argparse's @PATH."""
    words = [*config.resolved.script_arguments, *config.script.resume_args]
    for before, word in zip(["", *words], words, strict=False):
        option, equals, name = word.partition("=")
        if not equals:
            option, name = before if before.startswith("-") and "=" not in before else "", word
        is_exempt = _OUTPUT_OPTION.search(option) or secrets.is_secret_name(option)
        if word.startswith("@"):
            yield word[1:]
        elif name.endswith(_SUFFIXES) and not is_exempt:
            yield name
