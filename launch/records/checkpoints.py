"""Picks and checks a run's checkpoints for the command line."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from keepstep.checkpoint import manifest as manifests
from keepstep.checkpoint import shared
from keepstep.checkpoint.manifest import Manifest
from keepstep.errors import CorruptCheckpointError, UserError
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import claims, configs
from keepstep.run import storage
from keepstep.run.folder import RunFolder


def why_script_has_none(script: str) -> str:
    return f"keepstep saves {script} only if that calls keepstep.attach, or has a Trainer that is attached."


def wrong_sizes(folder: Path, manifest: Manifest) -> list[str]:
    """A message for each file that is missing or has the wrong size. Reads no file's contents."""
    paths = {folder / file.name: file.bytes for file in manifest.files}
    wrong = [path for path, size in paths.items() if not storage.exists(path) or path.stat().st_size != size]
    return [f"{path}: it is missing, or has the wrong size" for path in wrong]


def kept(run: RunFolder, config: LaunchConfig) -> list[tuple[Path, Manifest]]:
    """The checkpoints that the run can resume from, oldest first.

    It leaves out those that a rewind has abandoned, and those that are *tainted*: possibly computed by a faulty node.
    """
    return shared.current(usable(shared.scan(run.checkpoints, run.id), run, config))


def usable(stored: Sequence[shared.Stored], run: RunFolder, config: LaunchConfig) -> list[shared.Stored]:
    return _not_tainted(not_abandoned(stored, config), run, config)


def _not_tainted(stored: Sequence[shared.Stored], run: RunFolder, config: LaunchConfig) -> list[shared.Stored]:
    """Drops the checkpoints that a miscomputing node may have affected, unless the user has since chosen a step."""
    claim, rewind = claims.latest(run), config.resolved.rewind
    if rewind and rewind.is_asked and claim.number <= rewind.attempt:
        return list(stored)
    return [entry for entry in stored if not (entry.manifest and claim.recovery.is_tainted(*entry.manifest.key))]


def not_abandoned(stored: Sequence[shared.Stored], config: LaunchConfig) -> list[shared.Stored]:
    return [entry for entry in stored if not (entry.manifest and config.abandons(*entry.manifest.key))]


def of_parent(run: RunFolder) -> Manifest | None:
    """The manifest of the checkpoint that a branched run starts from, for use until the branch has saved its own."""
    with suppress(CorruptCheckpointError):  # the launch verifies it, and says what is wrong
        return manifests.read(run.init)
    return None


def locate(path: Path, step: int | None) -> tuple[RunFolder, Path]:
    """Finds the run and the checkpoint's folder.

    `path` is a run folder, with an optional `step`, or a checkpoint's folder.
    """
    if RunFolder(path).exists() or not storage.exists(path / manifests.NAME):
        run = RunFolder.open(path)
        return run, pick(run, step)
    path = path.resolve()
    run, manifest = RunFolder(path.parent.parent), manifests.read(path)
    if not run.exists() or run.id != manifest.run:
        raise UserError(f"{path} needs its run's config and tokenizer. Put it back under that run's checkpoints/.")
    if step not in (None, manifest.step):
        raise UserError(f"{path} is step {manifest.step}. Leave out --step, or give the run's folder.")
    return run, path


def best_step(run: RunFolder) -> int:
    history = kept(run, configs.read(run))
    if not (history and history[-1][1].best):
        raise UserError(f"{run.path} has no best checkpoint. checkpoint.shared.keep_best=val_loss keeps one.")
    return int(history[-1][1].best["step"])


def pick(run: RunFolder, step: int | None) -> Path:
    """The checkpoint of `step`, or else the newest. Raises if it is corrupt, and never falls back to an older one."""
    stored = shared.scan(run.checkpoints, run.id)
    good = {manifest.step: path for path, manifest in shared.current(stored)}
    bad = {entry.step: entry.problem for entry in stored if entry.problem}
    if not good and not bad:
        raise UserError(f"{run.path} has no checkpoint yet. `keepstep stop` makes a live run save one.")
    if step is None:
        config = configs.read(run)
        if not (sound := _not_tainted(stored, run, config)):
            raise UserError(
                f"Each checkpoint of {run.path} may hold numbers that a node miscomputed. --step N takes one anyway."
            )
        abandoned = {entry.step for entry in stored} - {entry.step for entry in not_abandoned(sound, config)}
        step = max((good | bad).keys() - abandoned, default=max(good | bad))
    if step in good:
        return good[step]
    if step in bad:
        raise CorruptCheckpointError(bad[step])
    raise UserError(f"{run.path} has no checkpoint of step {step}. It has: {', '.join(map(str, good))}.")
