"""What a script's workers run."""

import importlib
import pkgutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import keepstep.worker.main
from keepstep.attached.link import AttachSettings
from keepstep.checkpoint import manifest
from keepstep.integrations import hooks
from keepstep.launch.config import LaunchConfig, saving
from keepstep.launch.records import named_files, project
from keepstep.launch.script import preloading
from keepstep.protocol.channel import Channel
from keepstep.run.folder import RunFolder
from keepstep.worker.script import Script


def preload(run: RunFolder, config: LaunchConfig) -> None:
    importlib.import_module("torch._dynamo")  # any torch.optim optimizer would, and it takes seconds
    if not config.script.preload:
        return
    for module in preloading.modules(config.resolved.script, project.frozen_sources(run)):
        with suppress(ImportError, AttributeError):  # the script may import it only where it is installed
            pkgutil.resolve_name(module)
            if module.startswith("deepspeed."):  # its engine asks a subprocess about the CPU, once, for over a second
                pkgutil.resolve_name("deepspeed.ops.op_builder.builder:_cpu_info")()


def main(channel: Channel, run: RunFolder, config: LaunchConfig) -> None:
    resolved, save = config.resolved, saving.settings(config, format=manifest.OBJECTS_FORMAT)
    script = Script(
        command=resolved.script,
        resume_args=config.script.resume_args,
        may_overwrite=config.script.may_overwrite,
        folder=Path(resolved.script_folder),
        project=Path(resolved.script_project),
        copy=run.script,
        named_files=named_files.places(run, config),
        seed=resolved.script_seed,
        local_ranks=resolved.procs_per_node,
        max_restarts=config.recovery.max_restarts,
        attach_settings=AttachSettings(
            save,
            config.recovery.spike,
            config.script.overlap_copy,
            resolved.reopened_after,
            may_skip=config.recovery.max_skipped_batches > 0,
            may_diverge=config.recovery.on_divergence == "continue",
        ),
        prepare=partial(hooks.install, attaches=config.script.attach == "auto"),
    )
    program = keepstep.worker.main.Program(script, config.device, config.is_deterministic)
    keepstep.worker.main.main(channel, run, program)
