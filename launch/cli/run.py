"""Start a run of the built-in trainer, or after -- of your own torchrun script. If its folder already exists, continue
the run, or say that it is finished."""

from argparse import ArgumentParser
from dataclasses import replace

from keepstep.errors import UserError
from keepstep.launch import schedulers
from keepstep.launch.cli import config_help, start
from keepstep.launch.config import LaunchConfig
from keepstep.launch.config.schema import key_of
from keepstep.launch.monitoring import wandb_id
from keepstep.launch.records import code, configs
from keepstep.launch.schedulers import liveness, local
from keepstep.launch.setup import identity
from keepstep.launch.submit import compose, script
from keepstep.launch.submit.launch import Launch, Request
from keepstep.launch.submit.script import ScriptLaunch
from keepstep.launch.submit.trainer import TrainerLaunch
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config

EXAMPLES = [
    "train.steps=100 run.dir=runs/demo",
    "+recipe=llama3-8b-fp8 data.path=corpus/",
    "launcher.procs_per_node=2 -- train.py --lr 3e-4",
]
# What a launch that died while setting up may have left in the folder. Another launch may take that folder over.
_LEFTOVERS = ("run.json", "secret", "checkpoints", "jobs", "attempts", "logs", "code", "script", "tokenizer", "init")
_FIXED_SETTINGS = ("working folder", "run.init_from")  # `keepstep resume` cannot change these


def command(parser: ArgumentParser, argv: list[str]) -> int:
    """Checks every member of a sweep, and only then starts them. Returns the highest exit code."""
    parser.add_argument("--multirun", "-m", action="store_true", help="start a run for each value in KEY=A,B,...")
    own_argv, script_command = script.split(argv)
    config_help.exit_if_asked(parser, own_argv)
    launches = [
        _prepare(given, Request(overrides, script_command), member)
        for given, member, overrides in compose.members(own_argv, sweeps_unasked=False)
    ]
    if len({launch.run.path for launch in launches}) < len(launches):
        raise UserError("Two members of the sweep would share a folder. Remove the repeated value.")
    start.verify_origins(launches)
    worst = 0
    for launch in launches:
        worst = max(worst, start.start(launch, verify_hashes=False))
        if local.interrupted:
            break
    return worst


def _prepare(given: Config, request: Request, member: str | None) -> Launch:
    """Resolves a run's config, and checks it against what its folder holds. `member` names a run of a sweep."""
    schedulers.require(given.launcher)
    if member and (url := given.checkpoint.remote.url):
        given = given.with_remote(f"{url.rstrip('/')}/{member}")
    launch = (TrainerLaunch if request.after_dashes is None else ScriptLaunch).for_run(given, request, member)
    if launch.run.exists():
        frozen = configs.read(launch.run)
        launch.config = replace(launch.config, resolved=replace(launch.config.resolved, rewind=frozen.resolved.rewind))
        launch.inherit()
        start.warn_of_ineffective(launch)
        _require_same_run(launch.run, frozen, launch.config)
        if code.is_of_another_version(launch.run):
            launch.handed_over_as = _own_command(launch)
            return launch
        launch.proceed(frozen)
    else:
        start.warn_of_ineffective(launch)
        _require_new_folder(launch.run)
        launch.begin()
    start.check(launch)
    return launch


def _require_same_run(folder: RunFolder, frozen: LaunchConfig, config: LaunchConfig) -> None:
    """Refuses a folder whose run has other settings, or is live."""
    if changes := identity.changes(frozen, config):
        how = frozen.workload_info.change_usage()
        remedy = f", or change this run with: keepstep resume {folder.for_shell()} {how}"
        has_other_program = frozen.resolved.script_program != config.resolved.script_program
        fixed = (*_FIXED_SETTINGS, "script") if has_other_program else _FIXED_SETTINGS
        if fixed_changes := {key: changes[key] for key in fixed if key in changes}:
            changes, remedy = fixed_changes, "."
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


def _own_command(launch: Launch) -> list[str]:
    """The launch as a command of its own. So it names the folder and the bucket, which a sweep gives each member."""
    request = launch.request
    places = {"run.dir": str(launch.run.path), "checkpoint.remote.url": launch.config.checkpoint.remote.url}
    overrides = [text for text in request.overrides if key_of(text) not in places]
    overrides += [compose.override(key, value) for key, value in places.items() if value]
    return ["run", *overrides, *(["--", *request.after_dashes] if request.after_dashes else [])]
