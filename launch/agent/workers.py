"""The agent's handle on its workers, which it forks and kills through the fork server."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress

import psutil

from keepstep.launch import processes
from keepstep.launch.agent.host import Node
from keepstep.launch.config import LaunchConfig
from keepstep.protocol import messages
from keepstep.protocol.channel import Channel
from keepstep.run.folder import RunFolder
from keepstep.utils import clock

log = logging.getLogger(__name__)

Watch = Callable[[str | int, Channel], None]  # passes a channel's messages, then `Disconnected`, to the agent's loop


class Workers:
    def __init__(self, run: RunFolder, env: dict[str, str], watch: Watch) -> None:
        self._run, self._env, self._watch = run, env, watch
        self.channels: dict[int, Channel] = {}  # by local rank. One stays until all its messages have been read.
        self.pids: dict[int, int] = {}
        self._halting = 0  # orders to halt that the server has not answered yet
        self._last_running = clock.now()
        self._spawn()

    @property
    def gone(self) -> bool:
        return not self.channels and not self._halting

    def fork(self, count: int) -> None:
        if self._process.returncode is not None:
            self._spawn()
        self.pids = {}
        for rank in range(count):
            mine, theirs = socket.socketpair()
            self.channels[rank] = Channel(mine)
            self._watch(rank, self.channels[rank])
            with theirs, suppress(OSError):  # the server has died, and its channel reports that
                self._server.post(messages.Fork(rank))
                socket.send_fds(self._server.socket, [b"w"], [theirs.fileno()])

    def stopped_seconds(self) -> float:
        """How long a signal such as SIGSTOP has kept a worker stopped.

        It is sampled only when this method is called.
        """
        if not (self.channels and any(map(_is_stopped, self.pids.values()))):
            self._last_running = clock.now()
        return clock.since(self._last_running)

    def tell(self, message: messages.Message, local_rank: int | None = None) -> None:
        """Sends a message to the worker `local_rank`, or by default to all workers."""
        for rank, channel in self.channels.items():
            if local_rank in (None, rank):
                channel.try_post(message)

    def dump_stacks(self) -> None:
        self._server.try_post(messages.DumpStacks())

    def halt(self) -> None:
        if self._process.returncode is None:
            self._halting += 1
            self._server.try_post(messages.KillWorkers())

    def hear_server(self, message: messages.Message) -> tuple[int, str] | None:
        """Handles a message from the fork server.

        If a worker has died unexpectedly, returns its local rank and the cause.
        """
        match message:
            case messages.Forked():
                self.pids[message.local_rank] = message.pid
            case messages.WorkersKilled():
                self._halting -= 1
            case messages.Exited():
                return None if self._halting else (message.local_rank, processes.describe_exit(message.code))
            case messages.Disconnected():
                code, self._halting = self._process.wait(), 0
                self._server.close()
                # Restart a server that a signal has killed. One that failed by itself would fail again at once, so it
                # is restarted only by the next `fork`.
                if code < 0:
                    self._spawn()
                return 0, f"lost its fork server, which {processes.describe_exit(code)}"
            case _:
                log.warning("An agent does not expect %s from its fork server.", message)
        return None

    def close(self) -> None:
        processes.kill_helper(self._process)

    def _spawn(self) -> None:
        self._process, self._server = processes.spawn_helper(
            self._run, "_forkserver", str(self._run.path), env=self._env
        )
        self._watch("forkserver", self._server)


def environment(config: LaunchConfig, node: Node) -> dict[str, str]:
    """The variables that the fork server, and so each worker, gets beside the agent's own."""
    defaults = {
        "OMP_NUM_THREADS": str(node.threads(config.resolved.procs_per_node)),
        "GOMP_SPINCOUNT": "1000",  # OpenMP's long spins make a step 10 times slower on cores that are shared
        # With huge pages, a killed worker's memory is freed sooner, and a new one's first step has fewer page faults.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "TORCH_FR_BUFFER_SIZE": "2000",  # NCCL's flight recorder. TORCH_NCCL_ENABLE_TIMING can hang its watchdog.
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        **config.workload.environment(),
    }
    if config.is_deterministic:
        defaults |= {
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            # Otherwise NCCL picks an algorithm by the topology, and each sums in a different order.
            "NCCL_ALGO": "Ring",
            "TORCHINDUCTOR_DETERMINISTIC": "1",  # torch's own switch does not reach the thread of the backward pass
        }
    env = {name: value for name, value in defaults.items() if name not in os.environ}
    if node.interface:
        env["GLOO_SOCKET_IFNAME"] = env["NCCL_SOCKET_IFNAME"] = node.interface
    env["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start threads in the fork server
    env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # counting GPUs must not initialize CUDA in the fork server
    return env | config.launcher.env


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):  # it has exited, which the fork server reports
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
