"""Continue a run from its frozen config. Overrides change it, and a change that affects the result is logged. After
--, give a run's script with new arguments. That also extends a finished run."""

import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from keepstep.checkpoint import manifest, shared
from keepstep.errors import UserError
from keepstep.launch import schedulers
from keepstep.launch.cli import start
from keepstep.launch.cli.arguments import Once
from keepstep.launch.config import LaunchConfig
from keepstep.launch.config.schema import key_of
from keepstep.launch.config.urls import is_url
from keepstep.launch.records import checkpoints, claims, code, configs, rewinds
from keepstep.launch.remote.download import RemoteRun
from keepstep.launch.schedulers import liveness
from keepstep.launch.setup import identity
from keepstep.launch.submit import compose, restore, script
from keepstep.launch.submit.launch import Request
from keepstep.launch.submit.script import ScriptLaunch
from keepstep.launch.submit.trainer import TrainerLaunch
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config

EXAMPLES = [
    "runs/demo --step 160 train.steps=400 launcher.nodes=2",
    "runs/mine -- train.py --steps 2000",
    "s3://bucket/demo run.dir=runs/demo",
]


def command(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("run", metavar="RUN", help="the run folder, or its checkpoint.remote.url with run.dir=FOLDER")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="as for `keepstep run`")
    update = "Replace the run's frozen code with the installed version, or a script's latest. The change is logged."
    parser.add_argument("--update-code", action="store_true", help=update)
    back = "Go on from the checkpoint of this step. The newest, and later milestones, are set aside."
    parser.add_argument("--step", type=int, action=Once, metavar="N", help=back)
    parser.add_argument("--config-dir", metavar="FOLDER", help="a folder of your own options, as in launcher/NAME.yaml")
    own_argv, arguments = script.split(argv)
    args = parser.parse_intermixed_args(own_argv)
    overrides = [*args.overrides, *([f"--config-dir={args.config_dir}"] if args.config_dir else [])]
    request = Request(overrides, arguments, args.update_code, args.step)
    if is_url(args.run):
        folder, request = _from_url(args.run, request)
    else:
        folder = RunFolder.open(args.run)
    liveness.refuse_if_live(folder)
    if code.is_of_another_version(folder) and not request.update_code:
        step = [f"--step={request.step}"] if request.step != args.step else []
        return start.hand_over(folder, ["resume", *step, *argv])
    return _resume(folder, request)


def _from_url(url: str, request: Request) -> tuple[RunFolder, Request]:
    given = compose.amend(Config(), [text for text in request.overrides if key_of(text) == "run.dir"])
    if not given.run.dir:
        raise UserError(f"Name a new folder for the run: keepstep resume {url} run.dir=FOLDER")
    remote, folder, step = RemoteRun(url), RunFolder(given.run.dir), request.step
    aside = remote.set_aside(step)
    if restore.restored(remote, folder, None if aside else step) and step is None:
        step = remote.step
    if aside and not liveness.live(folder):
        remote.fetch_aside(folder, aside)
    overrides = [text for text in request.overrides if key_of(text) != "run.dir"]
    return folder, replace(request, overrides=overrides, step=step, url=remote.url)


def _resume(folder: RunFolder, request: Request) -> int:
    frozen = configs.read(folder)
    given = compose.amend(frozen.with_remote(request.url) if request.url else frozen, request.overrides)
    if given.run.dir != frozen.run.dir:
        raise UserError("run.dir cannot be changed. Copy the folder, and resume the copy.")
    schedulers.require(given.launcher)
    if isinstance(frozen, Config) and request.after_dashes is not None:
        raise UserError(f"{folder.path} is a run of the built-in trainer, and takes no script after --.")
    launch = (TrainerLaunch if isinstance(frozen, Config) else ScriptLaunch).for_resume(folder, given, request)
    with _bringing_back(folder, frozen, given, request.step) as brings_back:
        launch.brings_back = brings_back
        if request.step is not None:
            checkpoint = manifest.read(checkpoints.pick(folder, request.step))
            launch.config = rewinds.going_back(folder, launch.config, checkpoint, is_asked=True)
            launch.step = request.step
        launch.apply_changes()
        launch.changes |= identity.changes(frozen, launch.config)
        start.warn_of_ineffective(launch)
        start.check(launch)
        start.verify_origins([launch])
        if brings_back:
            print(
                f"Step {request.step} had been set aside, and is one of the run's checkpoints again.", file=sys.stderr
            )
        return start.start(launch, verify_hashes=True)


@contextmanager
def _bringing_back(folder: RunFolder, frozen: LaunchConfig, given: LaunchConfig, step: int | None) -> Iterator[bool]:
    """Brings back the step's checkpoint, if it was set aside. Undoes that if the launch ends before it is recorded."""
    undo = None
    if step is not None and not given.launcher.dry_run:
        undo = shared.bring_back(folder.checkpoints, folder.id, step, claims.latest_number(folder))
    try:
        yield undo is not None
    finally:
        if undo and configs.read(folder).resolved.rewind == frozen.resolved.rewind:
            undo()
