"""Freezes a copy of the code in the run folder, so that changes to the installed code do not affect the run."""

import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import xxhash

import keepstep
from keepstep.run import listing, storage
from keepstep.run.folder import RunFolder

_PACKAGE = Path(keepstep.__file__).parent
_STAMP = "version.txt"


def freeze(run: RunFolder, own_files: Sequence[Path] = ()) -> None:
    """Copies keepstep's code into the run folder, with `own_files`: the user's modules that the workers import."""
    draft = run.path / f".code-{uuid.uuid4().hex}"
    for path in _sources(_PACKAGE):
        (draft / "keepstep" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_PACKAGE / path, draft / "keepstep" / path)
    for path in (*listing.matches(run.code, "*.py"), *own_files):
        shutil.copyfile(path, draft / path.name)
    shutil.copyfile(_PACKAGE / "launch/frozen_main.py", draft / "__main__.py")
    (draft / _STAMP).write_text(keepstep.__version__)
    if run.code.exists():
        shutil.rmtree(run.code.rename(f"{draft}-old"), ignore_errors=True)
    draft.rename(run.code)


def is_of_another_version(run: RunFolder) -> bool:
    """Whether the run's frozen code is from another version of keepstep. Versions before 0.2.0 recorded no version."""
    if not storage.exists(run.code) or is_running_from(run):
        return False
    stamp = run.code / _STAMP
    return not storage.exists(stamp) or storage.retry_briefly(stamp.read_text).strip() != keepstep.__version__


def frozen_digest(run: RunFolder, own_files: Sequence[Path]) -> str:
    return _digest(run.code / "keepstep", own_files)


def installed_digest(own_files: Sequence[Path]) -> str:
    """A hash of what `freeze` would copy now."""
    return _digest(_PACKAGE, own_files)


def is_running_from(run: RunFolder) -> bool:
    return _PACKAGE.parent.resolve() == run.code.resolve()


def _digest(package: Path, own_files: Sequence[Path]) -> str:
    total = xxhash.xxh3_64(b"".join(path.read_bytes() for path in own_files))
    for path in _sources(package):
        total.update(bytes(path) + (package / path).read_bytes())
    return total.hexdigest()


def _sources(root: Path) -> list[Path]:
    return sorted(path.relative_to(root) for path in listing.matches(root, "**") if path.suffix in (".py", ".yaml"))
