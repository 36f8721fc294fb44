"""Sets up a rank's device and its torch.distributed process group."""

import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed.distributed_c10d import _world

from keepstep.protocol.channel import Address
from keepstep.utils import numa
from keepstep.utils.threads import background

# Collectives do not time out. The leader detects hangs from outside, and can tell a stuck rank from the ranks that wait
# for it.
_NEVER = timedelta(days=7)
_ANSWER_SECONDS = 0.2  # the time left for a rank to send its position, before the flight recorder is dumped


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    group: Any = None  # a separate gloo group, if a script owns the default group. None: use the default group.

    def sum_over_ranks(self, *values: Tensor | Sequence[float]) -> list[float]:
        """Sums numbers over the ranks, in one collective. On a GPU this is the step's one host sync."""
        device = torch.device("cpu") if self.group else self.device
        on_gpu = device.type == "cuda"
        parts = [torch.as_tensor(v, dtype=torch.float64).to(device, non_blocking=on_gpu) for v in values]
        total = torch.cat([part.flatten() for part in parts])
        if self.size > 1 and self.group:
            self.group.allreduce([total]).wait()
        elif self.size > 1:
            dist.all_reduce(total)
        return total.tolist()

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Broadcasts `tensor` in place from the rank `source`, as bytes through host memory. It needs a `group`."""
        if self.size > 1:
            staged = tensor.cpu().contiguous()
            self.group.broadcast(staged.view(-1).view(torch.uint8), source).wait()
            tensor.copy_(staged)

    def broadcast_json(self, value: Any) -> Any:
        """Broadcasts rank 0's `value` as JSON, and returns it on every rank."""
        text = bytearray(json.dumps(value).encode())
        (length,) = self.sum_over_ranks([len(text) if self.rank == 0 else 0])
        if self.rank > 0:
            text = bytearray(int(length))
        self.broadcast(torch.frombuffer(text, dtype=torch.uint8), 0)
        return json.loads(text)

    def gather_json(self, value: Any) -> list[Any]:
        """Returns each rank's `value`, on every rank. It needs a `group`."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = max(self.sum_over_ranks([len(text) if rank == self.rank else 0 for rank in range(self.size)]))
        own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
        texts = [torch.empty_like(own) for _ in range(self.size)]
        self.group.allgather([texts], [own]).wait()
        return [json.loads(each.numpy().tobytes()) for each in texts]

    def position(self, flight_record: Path, pipelined: bool) -> list[int]:
        """How far this rank is when the job hangs: how many collectives it has issued.

        The stages of a pipeline issue different collectives, so their counts cannot be compared. There the position
        says only whether the rank is waiting for another (on a CPU), or is empty (on a GPU).
        """
        asked = sum(group._get_sequence_number_for_group() for group in _world.pg_map)  # type: ignore[attr-defined]
        if self.device.type != "cuda":
            return [_waits() if pipelined else asked]
        background(_write_flight_record, flight_record)
        return [] if pipelined else [asked]

    def wait_forever(self) -> None:
        """Lifts the timeout of all existing process groups.

        New groups do not inherit the default group's timeout, and NCCL's own would abort ranks that are only waiting.
        """
        for group in _world.pg_map:
            group.set_timeout(_NEVER)

    def hardware(self) -> str:
        """What decides which kernels this rank runs, and so how it rounds."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return torch.backends.cpu.get_cpu_capability()

    def spare_gpu_memory(self) -> int | None:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else None


def _write_flight_record(path: Path) -> None:
    time.sleep(_ANSWER_SECONDS)  # the dump may hold the GIL for seconds, and a rank that answers late is blamed
    path.write_bytes(torch._C._distributed_c10d._dump_nccl_trace_json())  # type: ignore[attr-defined]


def _waits() -> bool:
    """Whether the main thread is running torch.distributed's own code, and not a function called from there."""
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    files = (frame.f_code.co_filename for frame, _ in frames)
    return "/torch/distributed/" in next(file for file in files if not file.endswith("/torch/_ops.py"))


def use_deterministic_kernels(warn_only: bool = False) -> None:
    """Turns on torch's deterministic algorithms.

    The compiler then also stops autotuning among kernels that round differently.
    """
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    # Filling each new tensor would be most of the cost, and no correct kernel reads what it has not written.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def share_gpu(index: int, rank: int) -> int:
    """Returns the GPU index of a worker that may share its GPU with other workers.

    NCCL lets ranks use the same GPU only if they seem to be on different hosts, so each rank gets its own host id.
    """
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    return index % max(1, torch.cuda.device_count())


def take_device(wanted: str, index: int, deterministic: bool) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if deterministic:
        use_deterministic_kernels()
    torch.cuda.set_device(index)
    uuids = [f"GPU-{torch.cuda.get_device_properties(gpu).uuid}" for gpu in range(torch.cuda.device_count())]
    if cores := numa.bind_near(uuids[index], uuids):
        torch.set_num_threads(min(cores, torch.get_num_threads()))
    return torch.device("cuda", index)


def open_store(bind: str, host: str, size: int) -> TCPStore:
    """Opens a new store on a port that the kernel picks.

    The socket stays bound, so no two attempts can share a store.
    """
    listener = socket.create_server((bind, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return TCPStore(host, port, size, True, _NEVER, wait_for_workers=False, master_listen_fd=listener.detach())


def join(store: TCPStore | Address, rank: int, size: int, device: torch.device) -> World:
    """Initializes the default process group.

    The group is not bound to the device, so NCCL makes a communicator only on its first use. With `device_id`, it would
    make one for each mesh dimension of size one, and serialize a pipeline's sends.
    """
    if not isinstance(store, TCPStore):
        store = TCPStore(store[0], store[1], size, timeout=_NEVER, wait_for_workers=False)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_NEVER)
    return World(rank, size, device)


def join_beside(address: Address, rank: int, size: int, device: torch.device) -> World:
    """Creates a separate gloo group of all ranks.

    It does not touch torch.distributed's global state, which the script owns.
    """
    store = PrefixStore("keepstep", TCPStore(address[0], address[1], size, timeout=_NEVER, wait_for_workers=False))
    return World(rank, size, device, dist.ProcessGroupGloo(store, rank, size, _NEVER))
