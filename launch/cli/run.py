"""Start a run of the built-in trainer, or after -- of your own torchrun script. If its folder already exists, continue
the run, or say that it is finished."""

from argparse import ArgumentParser
from dataclasses import replace

from keepstep.errors import UserError
from keepstep.launch import schedulers
from keepstep.launch.cli import config_help, start
from keepstep.launch.config import LaunchConfig
from keepstep.launch.config.schema import key_of
from keepstep.launch.config.urls import is_url
from keepstep.launch.monitoring import wandb_id
from keepstep.launch.records import code, configs, project
from keepstep.launch.records.parents import Parent
from keepstep.launch.schedulers import liveness, local
from keepstep.launch.setup import identity
from keepstep.launch.setup import resolve as launcher_keys
from keepstep.launch.submit import compose, script
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config
from keepstep.trainer.data.order import Position
from keepstep.trainer.setup import (
    branch,
    budget,
    changing,
    consequences,
    data_usage,
    defaults,
    existing,
    inherit,
    optimizer,
    own_code,
    pretrained,
    validate,
)
from keepstep.trainer.setup.resolve import absolute

EXAMPLES = [
    "train.steps=100 run.dir=runs/demo",
    "+recipe=llama3-8b-fp8 data.path=corpus/",
    "launcher.procs_per_node=2 -- train.py --lr 3e-4",
]
# What a launch that died while setting up may have left in the folder. Another launch may take that folder over.
_LEFTOVERS = ("run.json", "secret", "checkpoints", "jobs", "attempts", "logs", "code", "script", "tokenizer", "init")
_MAX_BYTE_VOCAB = 1024  # more rows than any padding of the byte tokenizer's 257 explains


def command(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--multirun", "-m", action="store_true", help="start a run for each value in KEY=A,B,...")
    config_help.exit_if_asked(parser, script.split(argv)[0])
    return main(argv)


def main(args: list[str]) -> int:
    """Checks every member of a sweep, and only then starts them. Returns the highest exit code."""
    overrides, command = script.split(args)
    launches = []
    for config, member, own in compose.members(overrides, sweeps_unasked=False):
        schedulers.require(config.launcher)
        if member and (url := config.checkpoint.remote.url):
            config = config.with_remote(f"{url.rstrip('/')}/{member}")
        if command is None:
            launches.append(_of_trainer(config, member, own))
        else:
            launches.append(_of_script(config, member, own, command))
    if len({launch.run.path for launch in launches}) < len(launches):
        raise UserError("Two members of the sweep would share a folder. Remove the repeated value.")
    start.verify_origins(launches)
    worst = 0
    for launch in launches:
        worst = max(worst, start.start(launch, verify_hashes=False))
        if local.interrupted:
            break
    return worst


def _of_script(given: Config, member: str | None, overrides: list[str], command: list[str]) -> start.Launch:
    """Resolves a script's config, and checks it against what its run folder holds."""
    config = launcher_keys.resolve(script.with_script(given, command, list(map(key_of, overrides))))
    folder = RunFolder(identity.folder_of(config, member))
    start.warn_of_launcher_keys(config)
    if not folder.exists():
        _require_new_folder(folder)
        project.sources(config)  # refuses one that is too large, before anything is written
        return start.checked(start.Launch(folder, config, {}))
    frozen = configs.read(folder)
    _require_same_run(folder, frozen, config)
    if not script.is_same_command(frozen.resolved.script, config.resolved.script):
        raise UserError(f"{folder.path} holds a run with other arguments of its script. Give another run.dir.")
    if code.is_of_another_version(folder):
        return _by_frozen_code(folder, config, [*overrides, "--", *command])
    if config.train.deterministic is None:
        config = replace(config, train=replace(config.train, deterministic=frozen.train.deterministic))
    config = replace(config, resolved=replace(config.resolved, rewind=frozen.resolved.rewind))
    return start.checked(start.Launch(folder, config, {}))


def _of_trainer(given: Config, member: str | None, overrides: list[str]) -> start.Launch:
    """The same for the built-in trainer."""
    config, parent = _resolved(given, member, overrides)
    config = defaults.for_run(config, member)
    folder = RunFolder(identity.folder_of(config, member))
    if folder.exists():
        return _continuing(folder, given, config, overrides)
    start.warn_of_ineffective(folder, given, config, overrides)
    return start.checked(_beginning(folder, given, config, parent))


def _resolved(given: Config, member: str | None, overrides: list[str]) -> tuple[Config, Parent | None]:
    """The whole config and, for a branch, what it has taken from its parent."""
    named = set(map(key_of, overrides))
    if given.run.init_from or given.model.source:  # they supply each key that is not given, even at its default
        named |= compose.given_keys(overrides)
    if not given.resolved.precision_is_named:  # with precision=auto too, a branch has its parent's
        named -= {"precision", "precision.kind"}
    url = given.run.init_from if is_url(given.run.init_from or "") else None
    given = budget.with_given_warmup(existing.pinned(absolute(given), member))
    given = pretrained.with_named_rope(given, named)
    if given.run.init_from:
        return inherit.resolve_branch(given, member, named, url)
    return existing.resolved(given, member), None


def _continuing(folder: RunFolder, given: Config, config: Config, overrides: list[str]) -> start.Launch:
    frozen = configs.read_as(Config, folder)
    config = replace(config, resolved=replace(config.resolved, rewind=frozen.resolved.rewind))
    if config.model.custom and frozen.model.custom:  # the file here may have been edited since
        config = replace(config, resolved=replace(config.resolved, survey=frozen.resolved.survey))
    if frozen.resolved.budget and config.resolved.budget:  # its steps depend on the batches that it has had
        config = budget.continued(config, frozen, changing.point(folder, config))
    start.warn_of_ineffective(folder, given, config, overrides)
    _require_same_run(folder, configs.read(folder), config)
    if code.is_of_another_version(folder):
        return _by_frozen_code(folder, config, overrides)
    config = budget.as_in(frozen, config)
    notes = data_usage.notes(config, changing.position(folder, config))
    return start.checked(start.Launch(folder, config, {}, notes=notes))


def _beginning(folder: RunFolder, given: Config, config: Config, parent: Parent | None) -> start.Launch:
    _require_new_folder(folder)
    optimizer.try_out(config)
    own_code.try_loss(config)
    if given.train.global_batch == config.train.global_batch:  # else the data or a parent has chosen it
        validate.even_batch(config)
    if config.data.tokenizer == "bytes" and config.model.vocab > _MAX_BYTE_VOCAB:
        start.warn(f"the model has {config.model.vocab:,} tokens, and data.tokenizer=bytes uses 257. Set a tokenizer.")
    if not parent:
        return start.Launch(folder, config, {}, notes=data_usage.notes(config, Position()))
    checkpoint, manifest = branch.find(parent.checkpoint)
    branch.check_model(config, checkpoint, manifest)
    notes = consequences.of_branch(config, parent, manifest)
    return start.Launch(folder, config, {}, checkpoint, parent_record=parent, notes=notes)


def _require_same_run(folder: RunFolder, frozen: LaunchConfig, config: LaunchConfig) -> None:
    """Refuses a folder whose run has other settings, or is live."""
    if changes := identity.changes(frozen, config):
        remedy = f", or change this run with: keepstep resume {folder.for_shell()} KEY=VALUE"
        if config.script_name or frozen.script_name:  # its command cannot be changed
            changes = {key: changes[key] for key in ("script", "working folder") if key in changes}
            remedy = "."
        raise UserError(
            f"{folder.path} holds a run with other settings:\n{identity.show(changes)}\nGive another run.dir{remedy}"
        )
    if not config.launcher.dry_run:
        liveness.refuse_if_live(folder)


def _require_new_folder(folder: RunFolder) -> None:
    if storage.exists(folder.path) and not folder.path.is_dir():
        raise UserError(f"run.dir={folder.path} is a file. Name a new folder.")
    leftovers = {*_LEFTOVERS, folder.parent.name, folder.shareable_config.name, wandb_id.FILE}
    ours = leftovers if storage.exists(folder.marker) else set()
    if any(name not in ours and not name.startswith(".") for name in storage.names(folder.path)):
        raise UserError(f"run.dir={folder.path} is neither empty nor a run. Name a new folder.")


def _by_frozen_code(folder: RunFolder, config: LaunchConfig, args: list[str]) -> start.Launch:
    """The launch as a command of its own. So it names the folder and the bucket, which a sweep gives each member."""
    overrides, command = script.split(args)
    places = {"run.dir": str(folder.path), "checkpoint.remote.url": config.checkpoint.remote.url}
    overrides = [text for text in overrides if key_of(text) not in places]
    overrides += [compose.override(key, value) for key, value in places.items() if value]
    return start.Launch(folder, config, {}, command=["run", *overrides, *(["--", *command] if command else [])])
