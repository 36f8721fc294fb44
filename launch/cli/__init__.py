"""The `keepstep` command line: picks a command, runs it, and turns errors into exit codes.

Each command is the module of its name here. Its docstring and `EXAMPLES` make its help, and `command(parser, argv)`
adds its arguments and runs it. Only that module is imported, so light commands never load torch, Hydra or submitit.
"""

import argparse
import importlib
import io
import os
import signal
import sys
import textwrap

from keepstep import __version__
from keepstep.errors import RunError, UserError

COMMANDS = {
    "run": "start a run, or continue the one that has these settings",
    "resume": "continue a run from its folder, with or without changes",
    "stop": "stop a run, so that it can be resumed",
    "status": "show the state and progress of a run, or of a folder of runs",
    "logs": "print a run's output, steps and events",
    "report": "write an HTML page on one run, or one that compares several",
    "sync": "upload a run's history to W&B",
    "checkpoints": "list and verify a run's checkpoints",
    "export": "write a Hugging Face model folder, or a PEFT adapter",
    "eval": "score a checkpoint on held-out sets",
    "score": "record a checkpoint's scores, for the report and W&B",
    "nodes": "list, exclude and release nodes",
    "data": "tokenize data ahead of time, preview samples, or show a step's batch",
    "plan": "estimate memory, layout, time and cost before submitting",
    "check": "test the nodes, network and storage that a config would use",
    "drill": "inject failures into a short run, and check its recovery",
    "agent": "run one node's agent, from your own sbatch script or scheduler",
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] == ["data"]:
        importlib.import_module("keepstep.launch.processes").hide_torch()
    sys.exit(dispatch(sys.argv[1:]))


def dispatch(argv: list[str]) -> int:
    """Runs a command line, and returns its exit code: 0 for done, 1 for failed, 2 for bad config or input."""
    if argv[:1] == ["-sc"]:  # Hydra's shell completion calls keepstep without a command
        argv = ["run", *argv]
    try:
        name = _parser().parse_args(argv[:1]).command
        module = importlib.import_module(f"keepstep.launch.cli.{name}")
        parser = argparse.ArgumentParser(f"keepstep {name}", conflict_handler="resolve")  # config_help redefines -h
        parser.description = textwrap.fill(module.__doc__ or "", 78)
        parser.formatter_class = argparse.RawDescriptionHelpFormatter
        parser.epilog = "examples:" + "".join(f"\n  {parser.prog} {example}" for example in module.EXAMPLES)
        return module.command(parser, argv[1:]) or 0
    except BrokenPipeError:  # as under `| head`. Python flushes stdout at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, RunError, OSError) as error:
        print(f"keepstep: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("keepstep", description="Launch LLM training, and recover it from failures.")
    parser.epilog = "`keepstep COMMAND --help` gives a command's options and examples."
    parser.add_argument("--version", action="version", version=f"keepstep {__version__}", help="show the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
