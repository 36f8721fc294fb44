"""Measures each step on a rank (time by activity, speed, MFU and memory), and runs the profiler when asked."""

import resource
from typing import Any

import psutil
import torch

from keepstep.protocol import messages
from keepstep.session import WorkerContext
from keepstep.trainer.config import Monitor as Settings
from keepstep.trainer.data.batches import Batch
from keepstep.utils.stopwatch import Lap

# With N times this many ranks, each reports a mean every N steps, so the log's size does not grow with the ranks.
_RANKS_PER_STEP = 64
# Dense BF16 TFLOP/s, from the data sheets as Stas Bekman's ml-engineering lists them. The first match counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "MI300X": 1307}
_PEAKS |= {"NVIDIA B200": 2250, "NVIDIA B300": 2250}


class Monitor:
    def __init__(self, settings: Settings, flops_per_token: int, seq_len: int, worker: WorkerContext) -> None:
        world = worker.world
        self._settings, self._run, self._world, self._client = settings, worker.run, world, worker.client
        self._gpu = world.device.type == "cuda"
        name = torch.cuda.get_device_name(world.device) if self._gpu else ""
        self._peak = settings.peak_tflops or next((rate for key, rate in _PEAKS.items() if key in name), None)
        self._seq_len, self._sequence_flops = seq_len, flops_per_token * seq_len
        self._window: list[list[float]] = []
        self._profiler: Any = None

    def begin(self, step: int) -> None:
        if step in self._settings.profile_steps and self._world.rank in self._settings.profile_ranks:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def measure(self, step: int, batch: Batch, lap: Lap, last: bool) -> dict[str, Any]:
        seconds, alone = sum(lap.values()), self._world.size == 1
        waits = {"communication_s": 0 if alone else lap["communication"], "data_s": lap["data"]}
        waits["checkpoint_s"] = lap["checkpoint"]
        split, (peak, free) = {"compute_s": seconds - sum(waits.values()), **waits}, self._memory()
        self._window.append([*split.values(), free])
        if last or step % -(-self._world.size // _RANKS_PER_STEP) == 0:
            *times, frees = zip(*self._window, strict=True)
            self._client.send(messages.StepTimes(step, [sum(t) / len(t) for t in times] + [min(frees)]))
            self._window = []
        if self._profiler:
            self._write_trace(step)
        mfu = self._peak and self._sequence_flops * len(batch.samples) / (
            seconds * self._world.size * self._peak * 1e12
        )
        speed = {"tokens_per_s": batch.tokens / seconds, "seconds": seconds, "mfu": mfu}
        if batch.positions is not None:  # in fine-tuning, tokens_per_s counts only the trained tokens
            speed["all_tokens_per_s"] = len(batch.samples) * self._seq_len / seconds
        return speed | {key: round(value, 6) for key, value in (split | {"memory_gib": peak, "free_gib": free}).items()}

    def _memory(self) -> tuple[float, float]:
        """This rank's peak memory, and its device's free memory, in GiB."""
        if self._gpu:
            device = self._world.device
            return torch.cuda.max_memory_reserved(device) / 2**30, torch.cuda.mem_get_info(device)[0] / 2**30
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, psutil.virtual_memory().available / 2**30

    def _write_trace(self, step: int) -> None:
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        path = self._run.path / f"traces/step-{step:08d}-rank-{self._world.rank:05d}.json.gz"
        try:
            path.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            self._client.event("warning", f"The trace of step {step} could not be written: {error}")
        else:
            self._client.event("trace", f"Wrote {path}.", step=step, path=str(path))
