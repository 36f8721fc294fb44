"""A user's script, as the launcher sees it. Little is known of it before it runs."""

import os
import shlex
from pathlib import Path
from typing import Any

from keepstep.launch.config import LaunchConfig, secrets
from keepstep.launch.config.workload import Traits, Workload, WorkloadInfo


class ScriptWorkload(Workload, WorkloadInfo):
    traits = Traits(
        always_attaches=False,
        exit_when_done=True,
        run_in_lockstep=False,
        can_move_batches=False,
        saves_whole_state=False,
    )
    worker_module = "keepstep.launch.script.worker"
    branch_keeps_step = True  # the restored schedulers and counters continue from the parent's step too
    change_label = "The script's arguments"  # the arguments themselves may hold a secret
    memory_advice = (
        "Give it more nodes or more launcher.mem, or a smaller batch with `keepstep resume RUN -- SCRIPT NEW_ARGS`."
    )

    def __init__(self, config: LaunchConfig) -> None:
        self._resolved, self._init_from = config.resolved, config.run.init_from

    def environment(self) -> dict[str, str]:
        return {"PYTHONHASHSEED": str(self._resolved.script_seed)}  # so that a set of strings keeps its order

    def name(self) -> str:
        return Path(self._resolved.script_program[-1]).name

    def origin(self) -> str:
        return "the script's own initial state"

    def change_usage(self) -> str:
        program, folder = self._resolved.script_program, self._resolved.script_folder
        as_typed = [os.path.relpath(program[0], folder)] if self._resolved.script_is_file else program
        return f"-- {shlex.join(as_typed)} NEW_ARGS"

    def result_settings(self) -> dict[str, Any]:
        return self.naming_settings() | {"script": shlex.join(secrets.in_command(self._resolved.script))}

    def naming_settings(self) -> dict[str, Any]:
        origin = {"run.init_from": self._init_from} if self._init_from else {}
        return {"script": self._resolved.script, "working folder": self._resolved.script_folder, **origin}

    def checkpoint_settings(self) -> dict[str, Any]:
        return {}  # the script's arguments may hold secrets under any name

    def input_folders(self) -> dict[str, str | None]:
        return {"the script's working folder": self._resolved.script_folder}
