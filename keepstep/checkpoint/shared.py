"""Commits, lists and prunes checkpoints in shared storage: the run's `checkpoints` folder. Only the leader renames.

Files are staged under `.attempt-N/`, and `commit` is one rename out of there. A new attempt first removes the older
attempts' folders (`fence`), so a writer that has been superseded has nothing left to rename. A checkpoint that is *set
aside* is renamed to `aside-step-...`: the run no longer uses it, but it is not deleted.
"""

import re
import shutil
import uuid
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from keepstep.checkpoint import manifest as manifests
from keepstep.checkpoint.manifest import Key, Manifest
from keepstep.errors import CorruptCheckpointError
from keepstep.run import files, storage

_HOLD = ".hold"


class Stored(NamedTuple):
    path: Path
    step: int
    manifest: Manifest | None
    problem: str = ""  # why there is no manifest


def scan(root: Path, run: str, milestones: dict[str, Stored] | None = None) -> list[Stored]:
    """Every folder that is named like a checkpoint, oldest first. Raises OSError if any of them is unavailable."""
    stored, unavailable = survey(root, run, milestones)
    if unavailable:
        raise unavailable[max(unavailable)]
    return stored


def survey(
    root: Path, run: str, milestones: dict[str, Stored] | None = None
) -> tuple[list[Stored], dict[int, OSError]]:
    """Like `scan`, but returns the error of each unavailable step in place of raising it.

    `milestones` is a cache that this function fills, by folder name and without the lists of files, so that their
    manifests are not read again.
    """
    found, unavailable = [], {}
    for name in storage.names(root):
        if milestones and name in milestones:
            found.append(milestones[name])
        elif match := re.fullmatch(r"step-(\d+)(\.replaced-\w+)?", name, re.ASCII):
            path, step = root / name, int(match[1])
            try:
                manifest = manifests.read(path)
                if manifest.run != run:
                    raise CorruptCheckpointError(f"{path}: another run made it; branch from it with run.init_from")
                found.append(Stored(path, manifest.step, manifest))
                if milestones is not None and manifest.milestone:
                    milestones[name] = Stored(path, manifest.step, replace(manifest, files=()))
            except CorruptCheckpointError as error:
                if storage.exists(path):  # else it has just been pruned
                    found.append(Stored(path, step, None, str(error)))
            except OSError as error:
                unavailable[step] = error
    return sorted(found, key=_age), unavailable


def _age(stored: Stored) -> tuple[Key, bool]:
    """The sort key. A repeated commit may leave two copies of one step: the one without `.replaced` is the newer."""
    return stored.manifest.key if stored.manifest else (0, stored.step), not stored.path.suffix


def current(stored: Sequence[Stored]) -> list[tuple[Path, Manifest]]:
    """The checkpoints with a valid manifest, oldest first, without those that a later attempt has rolled back."""
    history: list[tuple[Path, Manifest]] = []
    for path, step, manifest, _ in stored:
        if manifest:
            while history and history[-1][1].step >= step:
                history.pop()
            history.append((path, manifest))
    return history


def is_milestone(step: int, history: Sequence[Manifest], every: int | None) -> bool:
    """Whether `step` is never pruned: it is the first checkpoint at or after a multiple of `every`, or is marked so.

    `history` has the manifests of the run's current checkpoints.
    """
    before = max((manifest.step for manifest in history if manifest.step < step), default=0)
    return bool(every and step // every > before // every) or any(m.milestone and m.step == step for m in history)


def staging(root: Path, key: Key) -> Path:
    return root / f".attempt-{key[0]}" / f"step-{key[1]:08d}"


def clear(root: Path, attempt: int) -> None:
    """Removes the staging folders of earlier attempts, and any trash."""
    for name in storage.names(root):
        staging = re.fullmatch(r"\.attempt-(\d+)", name)
        if name.startswith(".trash-") or (staging and int(staging[1]) < attempt):
            remove(root / name)


def fence(root: Path, attempt: int) -> None:
    clear(root, attempt)
    make_folder(root / f".attempt-{attempt}")


def make_folder(path: Path) -> None:
    """Makes a folder, but never its parent: that would undo the fence against a superseded attempt."""
    with suppress(FileExistsError):  # a distributed file system may raise this even though the mkdir succeeded
        path.mkdir()


def commit(root: Path, manifest: Manifest, attempt: int) -> None:
    """Commits a staged checkpoint: writes its manifest, and renames its folder into `root`."""
    source = staging(root, (attempt, manifest.step))
    target = root / source.name
    files.replace(source / manifests.NAME, manifest.text())
    files.sync(source)
    # An older checkpoint of this step stays visible to `scan`, under another name, until the new one is in place.
    replaced = root / f"{source.name}.replaced-{attempt}_{uuid.uuid4().hex[:8]}"
    with suppress(FileNotFoundError):  # usually there is none
        target.rename(replaced)
    source.rename(target)  # the commit point
    files.sync(root)
    with suppress(OSError):  # the commit stands, and the next `prune` removes the older checkpoint
        _drop_replaced(replaced, manifest)


def _drop_replaced(path: Path, successor: Manifest) -> None:
    with suppress(CorruptCheckpointError):  # absent or corrupt, so there is nothing to keep
        old = manifests.read(path)
        if old.run != successor.run or (old.is_permanent and old.settings != successor.settings):
            return _set_aside(path, old)
    remove(path)


def to_keep(history: Sequence[tuple[Path, Manifest]], keep: int) -> set[Path]:
    """The checkpoints that pruning keeps.

    They are the newest `keep`, the milestones, the final ones, the best one, and the last one that a replay has shown
    to be free of silent corruption.
    """
    kept = {path for path, _ in history[-keep:]} | {path for path, manifest in history if manifest.is_permanent}
    kept |= {path for path, manifest in history if manifest.step == history[-1][1].best.get("step")}
    kept.update([path for path, manifest in history if manifest.step <= history[-1][1].trusted_step][-1:])
    return kept


def furthest_abandoned(stored: Sequence[Stored], abandons: Callable[[int, int], bool]) -> Stored | None:
    """The newest checkpoint that was abandoned when the user rewound the run to an earlier step.

    Callers set it aside and do not delete it, since it may be the only copy of that work.
    """
    abandoned = [entry for entry in stored if entry.manifest and abandons(*entry.manifest.key)]
    return max(abandoned, key=_age, default=None)


def prune(
    root: Path,
    run: str,
    keep: int,
    damaged: Set[Key],
    in_use: Set[Path] = frozenset(),
    abandons: Callable[[int, int], bool] = lambda attempt, step: False,
    milestones: dict[str, Stored] | None = None,
) -> None:
    """Removes all checkpoints except those that `to_keep` returns, those with a `hold`, and those `in_use`.

    Skips folders with no valid manifest of this run. If any manifest is unavailable, raises OSError before deleting.
    """
    stored = scan(root, run, milestones)
    history = [(path, manifest) for path, manifest in current(stored) if manifest.key not in damaged]
    kept, furthest = to_keep(history, keep), furthest_abandoned(stored, abandons)
    for path, _, manifest, _ in stored:
        if manifest and path not in kept and path not in in_use and not holds(path):
            if furthest and path == furthest.path and manifest.step > history[-1][1].step:
                _set_aside(path, manifest)
            else:
                withdraw(path, manifest)


def withdraw(path: Path, manifest: Manifest) -> None:
    """Takes a checkpoint out of the run. A final one, a milestone or one with a `hold` is set aside, not deleted."""
    if manifest.is_permanent or holds(path):
        _set_aside(path, manifest)
    else:
        remove(path)


def hold(folder: Path) -> None:
    """Keeps a checkpoint from being pruned, until the file that this adds to it is deleted."""
    files.replace(folder / f"{uuid.uuid4().hex}{_HOLD}", "")


def holds(folder: Path) -> list[Path]:
    return [folder / name for name in storage.names(folder) if name.endswith(_HOLD)]


def _set_aside(path: Path, manifest: Manifest) -> None:
    """Renames a checkpoint so that `scan` skips it. It is kept: it may be a copy in progress, or be wanted later."""
    path.rename(aside_path(path.parent, manifest.step))


def aside_path(root: Path, step: int) -> Path:
    return root / f"aside-step-{step:08d}-{uuid.uuid4().hex[:8]}"


def bring_back(root: Path, run: str, step: int, attempt: int) -> Callable[[], None] | None:
    """Returns a checkpoint that was set aside to the run, unless the run has another checkpoint of that step.

    The checkpoint is relabelled with `attempt`, the latest attempt, so that no copy of an earlier step in any tier
    counts as newer. Returns a function that undoes this, or None if nothing was done.
    """
    if any(manifest.step == step for _, manifest in current(scan(root, run))):
        return None
    found = []
    for path in (root / name for name in storage.names(root) if re.match(f"(aside-)?step-{step:08d}", name)):
        with suppress(CorruptCheckpointError):  # another folder of this step may be intact
            if (manifest := manifests.read(path)).run == run:
                found.append((path, manifest))
    if not found:
        return None
    path, manifest = max(found, key=lambda entry: entry[1].key)
    target = root / f"step-{step:08d}"
    if path != target and storage.exists(target):
        _set_aside(target, manifest)
    files.replace(path / manifests.NAME, replace(manifest, attempt=attempt).text())
    path.rename(target)

    def undo() -> None:
        target.rename(path)
        files.replace(path / manifests.NAME, manifest.text())

    return undo


def remove(path: Path) -> None:
    """Deletes a folder. It is renamed first, so that half a checkpoint is never left under its name."""
    with suppress(FileNotFoundError):  # already gone
        shutil.rmtree(path.rename(path.with_name(f".trash-{uuid.uuid4().hex}")), ignore_errors=True)
