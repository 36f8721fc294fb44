"""Validates a custom optimizer (`optim.custom`) before anything is queued."""

from keepstep.errors import UserError
from keepstep.launch import processes
from keepstep.trainer.config import Config, Optim, Parallel
from keepstep.trainer.config.dims import ParallelDims
from keepstep.trainer.setup import own_code


def check(optim: Optim, parallel: Parallel) -> None:
    custom = optim.custom
    if custom and "." not in str(custom.get("_target_")):
        raise UserError("optim.custom needs optim.custom._target_, a module and a class: torch.optim.SGD")
    if (custom or optim.kind == "muon") and parallel.kind == "zero3":
        raise UserError("parallel=zero3 takes only AdamW. Try parallel=fsdp, which shards the same state.")
    if optim.kind == "muon" and custom:
        raise UserError("optim=muon and optim.custom each name an optimizer. Leave one out.")
    for key in custom.keys() & {"lr", "weight_decay"}:
        raise UserError(f"optim.custom.{key} would be overridden. Set optim.{key} instead.")


def try_out(config: Config, prefer_frozen: bool = True) -> None:
    """Takes one trial step in a child process. Skipped with launcher.python, whose modules cannot be imported here."""
    if config.optim.custom and not config.launcher.python:
        processes.in_child(_step, config, prefer_frozen)


def _step(config: Config, prefer_frozen: bool) -> None:
    from keepstep.trainer.model.determinism import Watch
    from keepstep.trainer.optim import custom

    name = f"optim.custom._target_={config.optim.custom['_target_']}"
    with own_code.trying(config, f"{name} fails a trial step", prefer_frozen):
        with Watch() as watch:
            custom.probe(config.optim, "cpu")
        custom.check_sharding(config.optim, ParallelDims.of(config), "cpu")
    own_code.refuse_nondeterministic(config, name, watch.found)
