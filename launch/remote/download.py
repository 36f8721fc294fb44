"""Makes a run folder from the remote tier: for `resume`, `export` and `run.init_from`."""

import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from keepstep.checkpoint import manifest as manifests
from keepstep.checkpoint import reader, shared
from keepstep.checkpoint.manifest import Manifest
from keepstep.errors import CorruptCheckpointError, UserError, warn
from keepstep.launch.config import LaunchConfig, Rewind
from keepstep.launch.records import checkpoints, claims, configs, jobs, state
from keepstep.launch.remote import owner, records
from keepstep.launch.remote.bucket import Bucket
from keepstep.launch.remote.store import FOLDER, Store, folder_of
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder
from keepstep.utils import threads
from keepstep.utils.units import show_size

_FILES_AT_ONCE = 4


class RemoteRun:
    def __init__(self, url: str) -> None:
        """`url` is the URL of a run, or of one of its checkpoints. A checkpoint's URL also sets `step`."""
        above, _, name = url.rstrip("/").rpartition("/checkpoints/")
        match = FOLDER.fullmatch(name) if above else None
        self.url = above if match else url.rstrip("/")
        self.step = int(match["step"]) if match else None
        bucket = Bucket(self.url)
        if not (run_id := owner.run_id(bucket)):
            raise UserError(f"{url} holds no run. Give a run's checkpoint.remote.url.")
        self.store = Store(bucket, run_id)
        # Checkpoints whose records archive is unusable, each with the reason. They are not resumed from, since older
        # records may have a different config.
        self._without_records: dict[Path, str] = {}

    @cached_property
    def stored(self) -> list[shared.Stored]:
        return self.store.scan()

    def fetch_records(self, run: RunFolder) -> LaunchConfig:
        """Fills the run folder from the newest good archive of records, and returns the config.

        The caller writes the config, and only then does the folder count as a run.
        """
        run.path.mkdir(parents=True, exist_ok=True)
        if not self.stored:
            raise UserError(f"{self.url} has no checkpoint yet. `keepstep stop` makes a live run upload one.")
        for entry in reversed(self.stored):
            with tempfile.TemporaryDirectory(dir=run.path, prefix=".records-") as draft:
                try:
                    records.download(self.store.bucket, entry.path, Path(draft))
                except CorruptCheckpointError as error:
                    self._without_records[entry.path] = str(error)
                    continue
                config = configs.read(RunFolder(draft))
                RunFolder(draft).config_file.unlink()
                # First, so that a retry after an interruption recognizes the folder.
                shutil.copy(RunFolder(draft).marker, run.marker)
                shutil.copymode(run.path, draft)  # copytree copies the draft's mode to the run folder
                shutil.copytree(draft, run.path, copy_function=shutil.move, dirs_exist_ok=True)
            run.make()
            self._continue_numbering(run)
            return replace(config, run=replace(config.run, dir=str(run.path))).with_remote(self.url)
        raise CorruptCheckpointError(f"No checkpoint in {self.url} has good records.")

    def history(self, run: RunFolder, config: LaunchConfig) -> list[Manifest]:
        """The checkpoints that the run can go on from, oldest first."""
        history = shared.current(checkpoints.usable(self.stored, run, config))
        return [manifest for path, manifest in history if path not in self._without_records]

    def damaged(self) -> dict[int, str]:
        """What is wrong with the manifest or the records of each step."""
        problems = {entry.step: entry.problem or self._without_records.get(entry.path) for entry in self.stored}
        return {step: problem for step, problem in problems.items() if problem}

    def pick(self, history: Sequence[Manifest], step: int | None) -> Manifest:
        """The checkpoint of `step`, or else the newest.

        Raises if it is damaged, and never falls back to an older one.
        """
        if None not in (step, self.step) and step != self.step:
            raise UserError(f"That URL is step {self.step}. Leave out --step, or give the run's URL.")
        good = {manifest.step: manifest for manifest in history}
        bad = self.damaged()
        step = next((each for each in (step, self.step) if each is not None), max(good | bad, default=0))
        if step in good:
            return good[step]
        if step in bad:
            raise CorruptCheckpointError(bad[step])
        raise UserError(f"{self.url} has no checkpoint of step {step}. It has: {', '.join(map(str, good))}.")

    def fetch(self, run: RunFolder, manifest: Manifest) -> Path:
        """Downloads a checkpoint, checks its hashes, and commits it. Raises CorruptCheckpointError if it is damaged."""
        staged = shared.staging(run.checkpoints, (0, manifest.step))
        target = run.checkpoints / staged.name
        if files.read_json(target / manifests.NAME) != json.loads(manifest.text()):
            self._download(run, manifest, staged)
            shared.commit(run.checkpoints, manifest, 0)
        return target

    def set_aside(self, step: int | None) -> Manifest | None:
        """The checkpoint of `step` that a rewind has set aside. None if the bucket has a committed one of that step."""
        if step is None or any(entry.step == step for entry in self.stored):
            return None
        return self.store.set_aside(step)

    def fetch_aside(self, run: RunFolder, manifest: Manifest) -> None:
        """Like `fetch`, but stores the checkpoint as set aside in the run folder too, and does not commit it."""
        staged = shared.staging(run.checkpoints, (0, manifest.step))
        self._download(run, manifest, staged)
        files.replace(staged / manifests.NAME, manifest.text())
        staged.rename(shared.aside_path(run.checkpoints, manifest.step))

    def _download(self, run: RunFolder, manifest: Manifest, staged: Path) -> None:
        source = folder_of(manifest)
        if problems := self.store.wrong_sizes(manifest):
            raise CorruptCheckpointError(problems[0])
        if shutil.disk_usage(run.path).free < manifest.bytes:
            raise UserError(f"{run.path} has no room for step {manifest.step}, of {show_size(manifest.bytes)}.")
        print(f"Downloading step {manifest.step} ({show_size(manifest.bytes)}) from {self.url} ...", file=sys.stderr)
        staged.mkdir(parents=True, exist_ok=True)

        def fetch_file(file: manifests.File) -> None:
            self.store.bucket.download(f"{source}/{file.name}", file.bytes, staged / file.name)

        threads.for_each(fetch_file, manifest.files, _FILES_AT_ONCE)
        if problems := reader.verify_files(staged, manifest, reader.Reader.of_folder(staged, manifest)):
            shared.remove(staged)
            raise CorruptCheckpointError(problems[0].replace(str(staged), f"{self.url}/{source}"))

    def _continue_numbering(self, run: RunFolder) -> None:
        """Makes new attempts be numbered after the newest checkpoint's, even if the records are from an older one."""
        newest = max((entry.manifest.attempt for entry in self.stored if entry.manifest), default=0)
        if (last := claims.latest_number(run)) < newest:
            files.replace(claims.file(run, newest), json.dumps(files.read_json(claims.file(run, last))))


def restore(remote: RemoteRun, run: RunFolder, step: int | None) -> LaunchConfig:
    """Fills a new folder with the records and the newest good checkpoint, or that of `step`. Returns its config."""
    if storage.names(run.path) and not _is_begun(remote, run):
        raise UserError(f"run.dir={run.path} is not empty. Name a new folder.")
    config = remote.fetch_records(run)
    history = remote.history(run, config)
    if step is None and remote.step is None:
        manifest = _fetch_newest_good(remote, run, history)
    else:
        remote.fetch(run, manifest := remote.pick(history, step))
    # The last checkpoint that a replay has verified, to roll back to after silent corruption.
    cleared = [each for each in history if each.step <= manifest.trusted_step][-1:]
    for earlier in cleared + [each for each in history if each.step == manifest.best.get("step")]:
        try:
            remote.fetch(run, earlier)
        except CorruptCheckpointError as error:
            warn(f"going on without step {earlier.step}: {error}.")
    last = files.read_json(run.state)
    has_finished = manifest.final and last.get("state") == "finished"
    end = {} if has_finished else {"state": "stopped", "cause": f"Restored step {manifest.step} from {remote.url}."}
    tiers = {"checkpoints": {"shared": manifest.step}, "uploaded": manifest.step, "spare_jobs": [], "workers": []}
    state.amend(run, job=max(jobs.numbers(run), default=0), **tiers, **end)
    newest = shared.current(checkpoints.usable(remote.stored, run, config))[-1][1]
    if newest == manifest:
        return config
    if newest.settings != manifest.settings:
        change = f"the run's settings were changed between steps {manifest.step} and {newest.step}"
        warn(f"{change}. It goes on with those in {run.config_file}. This changes the result.")
    rewind = Rewind(claims.latest_number(run), manifest.step, manifest.samples)  # abandons the later checkpoints
    return replace(config, resolved=replace(config.resolved, rewind=rewind))


def _is_begun(remote: RemoteRun, run: RunFolder) -> bool:
    """Whether the folder holds only what an interrupted `restore` of this run has left."""
    if not storage.exists(run.marker):
        return all(name.startswith(".records-") or name == "lost+found" for name in storage.names(run.path))
    return not run.exists() and run.id == remote.store.run


def _fetch_newest_good(remote: RemoteRun, run: RunFolder, history: Sequence[Manifest]) -> Manifest:
    for step, problem in remote.damaged().items():
        if not (history and history[-1].step > step):
            warn(f"step {step} is damaged: {problem}.")
    for manifest in reversed(history):
        try:
            remote.fetch(run, manifest)
            return manifest
        except CorruptCheckpointError as error:
            warn(f"step {manifest.step} is damaged: {error}.")
    raise CorruptCheckpointError(f"No checkpoint in {remote.url} is good.")
