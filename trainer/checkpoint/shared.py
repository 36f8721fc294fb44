"""The shared tier: the `checkpoints` folder of a run. Only the leader changes its names.

Files are written under `.attempt-N/`, and a commit is one rename out of there. A new attempt first removes
the older attempts' folders, so a writer that has been superseded has nothing left to rename.
"""

import re
import shutil
import uuid
from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainer import files
from trainer.checkpoint import manifest
from trainer.checkpoint.manifest import Key, Manifest
from trainer.errors import Damage


class Stored(NamedTuple):
    path: Path
    step: int
    manifest: Manifest | None
    problem: str = ""  # why there is no manifest


def scan(root: Path, run: str) -> list[Stored]:
    """All that is named like a checkpoint, oldest first."""
    found = []
    for path in root.glob("step-*"):
        if match := re.fullmatch(r"step-(\d+)(\.replaced-\w+)?", path.name, re.ASCII):
            try:
                listing = manifest.read(path)
                if listing.run != run:
                    raise Damage(f"{path}: another run made it; branch from it with run.init_from")
                found.append(Stored(path, listing.step, listing))
            except Damage as damage:
                if path.exists():  # else it has just been pruned
                    found.append(Stored(path, int(match[1]), None, str(damage)))
    return sorted(found, key=lambda stored: stored.manifest.key if stored.manifest else (0, stored.step))


def current(stored: Sequence[Stored]) -> list[tuple[Path, Manifest]]:
    """The checkpoints on the run's present line, oldest first: not those that a later attempt went back past."""
    line: list[tuple[Path, Manifest]] = []
    for path, step, listing, _ in stored:
        if listing:
            line = [*(entry for entry in line if entry[1].step < step), (path, listing)]
    return line


def retained(line: Sequence[Manifest], keep: int, keep_every: int | None) -> set[Key]:
    """The last `keep`, the first at or after each multiple of `keep_every`, and each that ended the run."""
    kept = {listing.key for listing in line[-keep:]} | {listing.key for listing in line if listing.final}
    if keep_every:
        firsts = {listing.step // keep_every: listing.key for listing in reversed(line)}
        kept |= {key for multiple, key in firsts.items() if multiple}
    return kept


def staging(root: Path, key: Key) -> Path:
    return root / f".attempt-{key[0]}" / f"step-{key[1]:08d}"


def fence(root: Path, attempt: int | None) -> None:
    """Clears what earlier attempts left, and makes the folder that `attempt` writes in."""
    for path in [*root.glob(".attempt-*"), *root.glob(".trash-*")]:
        if path.name != f".attempt-{attempt}":
            remove(path)
    if attempt is not None:
        make_folder(root / f".attempt-{attempt}")


def make_folder(path: Path) -> None:
    """Never makes the parent, which is the fence. Distributed file systems may report their own mkdir twice."""
    with suppress(FileExistsError):
        path.mkdir()


def commit(root: Path, listing: Manifest) -> None:
    source = staging(root, listing.key)
    target = root / source.name
    files.replace(source / manifest.NAME, listing.text())
    files.sync(source)
    # What has the name now stays in view of `scan` until its successor is in place.
    aside = root / f"{source.name}.replaced-{listing.attempt}"
    with suppress(FileNotFoundError):
        target.rename(aside)
    source.rename(target)
    files.sync(root)
    if aside.exists() and not _foreign(aside, listing.run):
        remove(aside)


def prune(root: Path, run: str, keep: int, keep_every: int | None, damaged: Set[Key]) -> None:
    """For after a commit. What has no valid manifest of this run is never touched."""
    stored = scan(root, run)
    kept = retained([listing for _, listing in current(stored) if listing.key not in damaged], keep, keep_every)
    for path, _, listing, _ in stored:
        if listing and listing.key not in kept:
            remove(path)


def remove(path: Path) -> None:
    """The rename comes first, so that half a folder is never left under its name."""
    with suppress(FileNotFoundError):
        shutil.rmtree(path.rename(path.with_name(f".trash-{uuid.uuid4().hex}")), ignore_errors=True)


def _foreign(folder: Path, run: str) -> bool:
    with suppress(Damage):
        return manifest.read(folder).run != run
    return False
