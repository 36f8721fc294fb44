"""The launch and the config of a run of the user's own script: `keepstep run [KEY=VALUE ...] -- train.py ARGS`."""

import random
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from keepstep.checkpoint import manifest
from keepstep.errors import UserError, warn
from keepstep.launch.config import LaunchConfig, Recovery, Rewind, schema, secrets, urls
from keepstep.launch.records import claims, configs, parents, project
from keepstep.launch.setup import from_url, identity, ineffective, origin
from keepstep.launch.setup.resolve import resolve
from keepstep.launch.submit.launch import Launch, Request
from keepstep.run import files
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config

# The groups and keys that apply to a script.
_KEYS = (
    *("launcher", "checkpoint", "script", "wandb", "run.dir", "run.init_from", "monitor.prometheus_file"),
    *("train.device", "train.deterministic"),
    *(f"recovery.{key}" for key in ("max_restarts", "hang_timeout", "node_timeout", "exclude_for", "on_event")),
    *("recovery.slow_factor", "recovery.slow_after", "recovery.spike"),
    *("recovery.max_skipped_batches", "recovery.on_divergence"),
)
# Off for a script unless they are set: the scale of its loss is unknown, and a skipped batch changes its result.
_OPT_IN: dict[str, Any] = {"spike": 0.0, "max_skipped_batches": 0}
_USAGE = (
    "After --, give a script as you would to torchrun: train.py ARGS, or -m package.module ARGS. "
    "A console script that is installed beside keepstep works too, such as `trl sft ARGS`."
)
_LAUNCHERS = ("python", "python3", "torchrun", "deepspeed", "ds", "srun", "mpirun")
_RESTORED_STATE_WINS = (
    "Note: new settings of optimizers and schedulers apply. What else is attached gets its saved state, whatever the "
    "arguments say. To change that, the script must set it after `attach`."
)


class ScriptLaunch(Launch):
    @classmethod
    def for_run(cls, given: Config, request: Request, member: str | None) -> Self:
        config = resolve(with_script(given, request.after_dashes or [], request.named))
        return cls(RunFolder(identity.folder_of(config, member)), config, given, request)

    @classmethod
    def for_resume(cls, run: RunFolder, given: Config, request: Request) -> Self:
        config = _launcher_part(given, request.named)
        if config.run.init_from != configs.read(run).run.init_from:
            raise UserError("A run's origin, run.init_from, never changes. Start a new run.")
        if request.after_dashes is not None:
            config = _with_resolved(config, script=_new_command(config, request.after_dashes))
        return cls(run, resolve(config), given, request)

    def begin(self) -> None:
        project.sources(self.config)  # refuses a project that is too large, before anything is written
        if init_from := self.config.run.init_from:
            self._branch(init_from)

    def _branch(self, init_from: str) -> None:
        """A script's branch counts on from its parent's step, as the schedulers and counters that it restores do."""
        if urls.is_url(init_from):
            url, init_from = init_from, str(from_url.parent_folder(init_from, from_url.default_cache()))
            from_url.fetch_parent(url, RunFolder(init_from))
        checkpoint, listing = origin.find(init_from)
        if listing.format == manifest.FORMAT:
            advice = "Read it with keepstep.load_checkpoint."
            raise UserError(f"run.init_from={checkpoint} is the built-in trainer's. {advice}")
        run, name = RunFolder(checkpoint.resolve().parent.parent), None
        if run.exists() and run.id == listing.run:
            name, self.config = (
                str(run.path),
                _with_resolved(self.config, script_seed=configs.read(run).resolved.script_seed),
            )
        else:
            warn(f"{checkpoint} is not in its run's folder, so a script that sets no seed gets a new one.")
        self.parent_checkpoint = checkpoint
        self.parent = parents.Parent(str(checkpoint), name, listing.run, listing.attempt, listing.step)
        self.config = _with_resolved(self.config, rewind=Rewind(0, listing.step, listing.samples))
        self.notes += [f"Branching from {self.parent.name} at step {listing.step}.", _RESTORED_STATE_WINS]

    def inherit(self) -> None:
        train, frozen = self.config.train, configs.read(self.run)
        if train.deterministic is None:
            train = replace(train, deterministic=frozen.train.deterministic)
        kept = {"script_seed": frozen.resolved.script_seed, "reopened_after": frozen.resolved.reopened_after}
        self.config = _with_resolved(replace(self.config, train=train), **kept)

    def proceed(self, frozen: LaunchConfig) -> None:
        if not is_same_command(frozen.resolved.script, self.config.resolved.script):
            raise UserError(f"{self.run.path} holds a run with other arguments of its script. Give another run.dir.")

    def apply_changes(self) -> None:
        """Reopens the run, in case it has finished, if the command gives new arguments, or the same with new code."""
        if self.request.after_dashes is None:
            return
        frozen = configs.read(self.run)
        saved_step = max(files.read_json(self.run.state).get("checkpoints", {}).values(), default=0)
        if not is_same_command(frozen.resolved.script, self.config.resolved.script):
            # Set here, since the old and the new may look alike once all that may be a secret is hidden.
            old, new = (config.workload.result_settings()["script"] for config in (frozen, self.config))
            self.changes, self.step = {"script": (old, new)}, self.step or saved_step
            self.notes += [_RESTORED_STATE_WINS] if saved_step else []
        if self.changes or (self.request.update_code and project.changes(self.run, self.config)):
            self.config = _with_resolved(self.config, reopened_after=claims.latest_number(self.run))

    def is_reopened(self) -> bool:
        return claims.latest_number(self.run) <= self.config.resolved.reopened_after

    def ineffective_settings(self) -> list[str]:
        return ineffective.broken(ineffective.launcher_rules(self.config), self.config)

    def last_step(self, state: JsonDict) -> int | None:
        return state.get("checkpoints", {}).get("shared") or None

    def finished_text(self, state: JsonDict) -> str:
        extend = f"keepstep resume {self.run.for_shell()} [--update-code] {self.config.workload_info.change_usage()}"
        return f"{self.run.path} is finished. To start anew, give another run.dir. To train on: {extend}"


def split(args: list[str]) -> tuple[list[str], list[str] | None]:
    """keepstep's own arguments, and the script's command if there is a --."""
    if "--" not in args:
        return args, None
    return args[: args.index("--")], args[args.index("--") + 1 :]


def with_script(given: Config, command: Sequence[str], named: Collection[str]) -> LaunchConfig:
    """Builds a script's config: the launcher's keys, plus the command, its folders and a new seed.

    `named` has the keys that were set on the command line.
    """
    config = _launcher_part(given, named)
    for key, off in _OPT_IN.items():
        if f"recovery.{key}" not in named and getattr(config.recovery, key) == getattr(Recovery(), key):
            config = replace(config, recovery=replace(config.recovery, **{key: off}))
    folder = Path.cwd().resolve()
    if len(command) > 1 and command[0] == "-m":
        root = project.root_of(folder)
    elif not command or command[0].startswith("-"):
        raise UserError(f"{_USAGE} The options of torchrun itself are keys here, such as launcher.procs_per_node.")
    elif (file := Path(command[0]).resolve()).is_file():
        root, command = project.root_of(file), [str(file), *command[1:]]
    elif command[0] in _LAUNCHERS:
        raise UserError(f"keepstep starts the ranks itself, so leave out {command[0]} and its options. {_USAGE}")
    elif command[0] in metadata.entry_points(group="console_scripts").names:
        root = project.root_of(folder)
    else:
        raise UserError(f"There is no script {command[0]} in {folder}. {_USAGE}")
    config = _with_resolved(config, script=list(command), script_folder=str(folder), script_project=str(root))
    return _with_resolved(config, script_seed=random.SystemRandom().getrandbits(32))


def _with_resolved(config: LaunchConfig, **values: Any) -> LaunchConfig:
    return replace(config, resolved=replace(config.resolved, **values))


def _new_command(config: LaunchConfig, words: list[str]) -> list[str]:
    """The command after a resume's `--`. To renew only the secrets in its arguments, the script may be left out."""
    resolved, program = config.resolved, config.resolved.script_program
    if is_same_command(resolved.script, [*program, *words]):
        return [*program, *words]
    paths = [Path(folder, word).resolve() for word in words[:1] for folder in (Path.cwd(), resolved.script_folder)]
    if words[: len(program)] == program or Path(program[0]) in paths:
        return [*program, *words[len(program) :]]
    raise UserError(
        f"After --, give the run's script and all its arguments: {config.workload_info.change_usage()}. "
        "The script itself cannot change. To go on with another, start a new run with run.init_from."
    )


def is_same_command(old: Sequence[str], new: Sequence[str]) -> bool:
    """Whether the commands differ only in credentials, or in values that were hidden when `old` was uploaded."""
    if secrets.in_command(old) != secrets.in_command(new):
        return False
    for flag, before, after in zip(["", *old], old, new, strict=False):
        name = before.partition("=")[0] if "=" in before and not urls.is_url(before) else flag
        if secrets.HIDDEN in before or secrets.is_credential_name(name):
            continue
        if _without_credentials(before) != _without_credentials(after):
            return False
    return True


def _without_credentials(word: str) -> str:
    return secrets.in_known_forms(re.sub(r"https?://\S+", lambda url: urls.label(url[0]), word))


def _launcher_part(config: Config, named: Collection[str]) -> LaunchConfig:
    """Extracts the launcher's keys from `config`.

    Raises UserError if a key that only the built-in trainer uses is set, on the command line (`named`) or in a config
    file.
    """
    given, defaults = schema.flatten(asdict(config)), schema.flatten(asdict(Config()))
    changed = [key for key, value in given.items() if value != defaults.get(key) and not key.startswith("resolved.")]
    named_groups = [key for key in named if key in vars(config) or key == "recipe"]
    for key in (*named_groups, *changed, *(key for key in named if key in given)):
        if key == "checkpoint.shared.keep_best" or (key not in _KEYS and key.partition(".")[0] not in _KEYS):
            raise UserError(f"{key} sets up the built-in trainer, and a script would ignore it. Leave it out.")
    if config.launcher.share_gpus and config.launcher.kind == "local" and config.train.device != "cpu":
        raise UserError("launcher.share_gpus is for the built-in trainer. A script chooses its GPUs by itself.")
    return schema.parse(LaunchConfig, asdict(config), strict=False)
