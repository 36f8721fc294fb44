"""Train briefly twice, undisturbed and with injected faults. Exits 1 if a recovery fails or the results differ.
After -- it takes your own script, which must call keepstep.attach, or use a Trainer of transformers or Lightning."""

import sys
from argparse import ArgumentParser
from pathlib import Path

from keepstep.errors import UserError
from keepstep.launch.cli import config_help
from keepstep.launch.config import LaunchConfig
from keepstep.launch.config.schema import key_of
from keepstep.launch.drill import script as script_drill
from keepstep.launch.drill import trainer as trainer_drill
from keepstep.launch.drill import trial
from keepstep.launch.drill.main import drill
from keepstep.launch.submit import script

EXAMPLES = [
    "launcher=slurm launcher.nodes=2 launcher.spares=1",
    "--shrink +recipe=llama3-405b-3d",
    "launcher.procs_per_node=2 -- train.py --lr 3e-4",
]


def command(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--shrink", action="store_true", help="use a tiny model, on this machine's CPU")
    parser.add_argument("--report", metavar="FILE", type=Path, help="write an HTML report on the run with faults")
    own_argv, script_command = script.split(argv)
    config_help.exit_if_asked(parser, own_argv)
    parser.allow_abbrev = False  # the other flags are Hydra's
    args, overrides = parser.parse_known_args(own_argv)
    if not (given := trial.one_config(overrides)):
        return
    config: LaunchConfig
    if script_command is None:
        config = trainer_drill.config_of(given, args.shrink)
    elif args.shrink:
        raise UserError("--shrink is for the built-in trainer. Give your script the arguments for a small model.")
    else:
        config = script_drill.config_of(script.with_script(given, script_command, list(map(key_of, overrides))))
    if config.checkpoint.remote.url:
        print("Note: a drill uploads nothing. `keepstep check` tests checkpoint.remote.url.", file=sys.stderr)
    with trial.home(config, "drill") as home:
        drill(home, config, args.report)
