"""Which of a user's files count as config files, and how to copy them without exposing a secret."""

import os
import shutil
import stat
from pathlib import Path

from keepstep.launch.config import secrets
from keepstep.run import storage

SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin", ".jinja")
_MOST_BYTES = 2**20  # a larger file with a config suffix is treated as data


def is_small(path: Path) -> bool:
    return os.path.isfile(path) and path.stat().st_size <= _MOST_BYTES


def copy(original: Path, target: Path) -> None:
    target.unlink(missing_ok=True)  # it may be a link to the original
    target.touch(mode=0o600)  # make it private before it has any contents
    shutil.copyfile(original, target)
    if not _holds_secret(target):
        shutil.copymode(original, target)


def is_key(path: Path) -> bool:
    """Whether a config file holds a secret, or has been made private where the umask would have let others read it."""
    if path.suffix not in SUFFIXES or not storage.exists(path):
        return False
    return _holds_secret(path) or (_others_may_read(path.parent) and not _others_may_read(path))


def _holds_secret(path: Path) -> bool:
    return path.suffix in SUFFIXES and secrets.is_key_file(path.read_text(errors="replace"))


def _others_may_read(path: Path) -> bool:
    return bool(path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH))
