"""The built-in trainer, as the launcher sees it."""

import shlex
from functools import cached_property
from pathlib import Path
from typing import Any

from keepstep.launch.config.workload import Traits, Workload, WorkloadInfo
from keepstep.trainer.config import Config, dims, length, naming_settings, result_settings
from keepstep.trainer.data import samples

_SHARDED_BYTES = 16  # bytes per fully sharded parameter: the weight, its gradient and two moments, in fp32


class TrainerWorkload(Workload, WorkloadInfo):
    traits = Traits(
        always_attaches=True, exit_when_done=False, run_in_lockstep=True, can_move_batches=True, saves_whole_state=True
    )
    worker_module = "keepstep.trainer.worker"
    memory_advice = (
        "Resume with a smaller train.micro_batch, train.recompute=full, parallel=fsdp, more nodes or more launcher.mem."
    )

    def __init__(self, config: Config) -> None:
        self._config = config

    def environment(self) -> dict[str, str]:
        """Bounds the two caches of matmul kernels that torch has on a CPU, which keep 1,024 shapes by default.

        An expert's matmul has a new shape in each step. The kept kernels would fragment the heap to twice its size.
        """
        return {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}

    def name(self) -> str:
        return "custom" if self._config.model.custom else self._config.model.name

    def description(self) -> str:
        config = self._config
        model = f"{config.model.custom.get('_target_', config.model.name)}, {config.parameters:,} parameters"
        if config.adapter.kind != "none":
            model += f", {config.trained_parameters:,} in {config.adapter.kind}"
        work = f"{config.steps:,} steps of {config.train.global_batch} x {config.data.seq_len} tokens"
        if config.train.batch_ramp:
            work += f", after a ramp from {config.train.batch_ramp[0].batch}"
        return f"{model}, {self.layout()}, {work}"

    def layout(self) -> str:
        return f"{self._config.parallel.label}, {self._config.precision.kind}"

    def parallelism(self) -> str:
        return self._config.parallel.label

    def origin(self) -> str:
        model = self._config.model
        return self._config.run.init_from or (str(model.source) if model.is_pretrained else "fresh weights")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return result_settings(self._config)

    def result_settings(self) -> dict[str, Any]:
        return self._settings

    def naming_settings(self) -> dict[str, Any]:
        """The naming settings that differ from their defaults, so that adding a config key renames no existing run."""
        defaults = naming_settings(Config())
        return {key: value for key, value in naming_settings(self._config).items() if value != defaults.get(key)}

    def checkpoint_settings(self) -> dict[str, Any]:
        return self.result_settings()

    def fewest_procs(self) -> int:
        return dims.fewest_procs(self._config)

    def node_unit(self) -> int:
        return dims.node_unit(self._config)

    def checkpoint_bytes(self) -> int:
        return self._config.checkpoint_bytes

    def sharded_bytes(self) -> int:
        return _SHARDED_BYTES * self._config.parameters if self._config.parallel.kind in ("fsdp", "zero3") else 0

    def compiles(self) -> bool:
        return self._config.train.compiles(on_gpus=self._config.train.device != "cpu")

    def input_folders(self) -> dict[str, str | None]:
        resolved = self._config.resolved
        return {"data.cache_dir": resolved.cache_dir, "the weights of model.source": resolved.weights}

    def input_files(self) -> list[Path]:
        resolved = self._config.resolved
        of_data = [folder / "meta.json" for folder in samples.folders(self._config)] if resolved.data else []
        of_model = [Path(resolved.weights, "config.json")] if resolved.weights else []
        return of_data + of_model

    def steps(self) -> int:
        return self._config.steps

    def target_loss(self) -> float | None:
        return self._config.eval.target_loss

    def tokens_at(self, row: dict[str, Any]) -> int:
        if "tokens" in row or not row:
            return int(row.get("tokens", 0))
        return length.uncounted_tokens(self._settings, row["step"], row.get("samples", 0))

    def total_tokens(self, step: int, tokens: int) -> int:
        return length.end(self._config, length.Point(step, tokens)).tokens

    def command_to_show(self, run: Path, step: int, is_skipped: bool) -> str:
        command = f"keepstep data show {shlex.quote(str(run))} --step {step}"
        return f"{command} --skipped" if is_skipped else command
