"""Makes `accelerate launch` and `trl sft` run their script in the worker itself, and start no process.

keepstep has started the ranks already. All else in Accelerate's config reaches a script as variables, which are set.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from keepstep.errors import UserError
from keepstep.worker import hosting
from keepstep.worker.script import Script, run_as_main

# The variables that place a rank, which stay as keepstep has set them
_PLACEMENT = ("MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "OMP_NUM_THREADS")


def adapt_accelerate(script: Script, launch: Any) -> None:
    """`launch` is the module `accelerate.commands.launch`."""
    launch.simple_launcher = partial(_run, script, lambda args: launch.prepare_simple_launcher_cmd_env(args)[1])
    launch.multi_gpu_launcher = partial(_run, script, launch.prepare_multi_gpu_env)
    launch.deepspeed_launcher = partial(_run, script, lambda args: launch.prepare_deepspeed_cmd_env(args)[1])


def adapt_trl(script: Script, training: Any) -> None:
    """`training` is the module `trl.cli.commands.training`. It starts Python for one device, and else torchrun."""
    import torch.distributed.run as torchrun

    def run_as_torchrun(args: Any = None) -> None:
        args = torchrun.parse_args(args)
        _, nodes = torchrun.parse_min_max_nnodes(args.nnodes)
        _warn_if_ranks_differ("trl", nodes * torchrun.determine_local_world_size(args.nproc_per_node))
        run_as_main(script, [args.training_script, *args.training_script_args])

    torchrun.main = run_as_torchrun
    training.subprocess = SimpleNamespace(run=lambda command, **_: run_as_main(script, command[1:]))


def _run(script: Script, variables_for: Callable[[Any], Mapping[str, str]], args: Any) -> None:
    if args.no_python:
        raise UserError("keepstep runs a script in its own Python, so `accelerate launch --no_python` cannot work.")
    _warn_if_ranks_differ("accelerate launch", args.num_processes)
    args.num_machines, args.main_process_port = 1, 0  # else it asks for addresses, and tries a port
    os.environ.update({name: value for name, value in variables_for(args).items() if name not in _PLACEMENT})
    program = ["-m", args.training_script] if args.module else [os.path.realpath(args.training_script)]
    run_as_main(script, [*program, *args.training_script_args])


def _warn_if_ranks_differ(launcher: str, processes: int) -> None:
    """A launcher that is told nothing would fill one node, so a node's number of ranks is no difference."""
    assert hosting.host
    ranks = hosting.host.start.ranks
    if processes not in (ranks, int(os.environ["LOCAL_WORLD_SIZE"])):
        hosting.host.client.event(
            "warning",
            f"The number of processes of `{launcher}` ({processes}) has no effect: the run's number of ranks is "
            f"{ranks}. Set it with launcher.nodes and launcher.procs_per_node.",
        )
