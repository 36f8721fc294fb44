"""One node's agent. It holds the snapshots, and does what the leader says to the workers and the copier.

All its state belongs to one loop, which other threads feed with messages.
"""

import os
import queue
import signal
from typing import Any

from launch import processes
from launch.node import memory, room
from launch.node.host import Node
from launch.node.scratch import Scratch
from launch.node.slots import Slots
from launch.node.workers import Workers
from trainer.config import Config
from trainer.folder import RunFolder
from trainer.wire import Channel, Message, background


class Agent:
    def __init__(self, run: RunFolder, config: Config, node: Node) -> None:
        self._run, self._config, self._node = run, config, node
        self._count = config.resolved.procs_per_node
        self._inbox = queue.SimpleQueue[tuple[str | int, Message]]()
        for number in processes.STOP_SIGNALS:
            signal.signal(number, lambda n, _: self._inbox.put(("signal", {"name": signal.Signals(n).name})))
        self._workers = Workers(run, self._environment(), self._watch)
        self._slots, self._room = Slots(), room.Room(0, [], {})
        self._scratch = Scratch(config.checkpoint.local.dir, node.name, run)
        if config.checkpoint.local.every != "never":
            self._scratch.claim()
        self._replicas = node.listen()
        self._spawn_copier()
        self._start: Message = {"attempt": 0, "first_rank": 0}
        self._sizes: dict[int, int] = {}
        self._copies: set[int] = set()  # the leader's requests that wait for the copier
        self._halt: int | None = None  # and the one that waits for the workers to be gone

    def serve(self, leader: Channel) -> str:
        """Returns how the job ended."""
        self._leader, node = leader, self._node
        self._watch("leader", leader)
        self._report("join", name=node.name, index=node.index, replicas=[node.host, self._replicas.getsockname()[1]])
        while True:
            source, message = self._inbox.get()
            if source == "leader":
                if message["kind"] in ("end", "closed"):
                    return str(message.get("state", "failed"))
                self._obey(message)
            elif source == "signal":
                self._report("stop", cause=f"{node.name} got {message['name']}")
            elif source == "copier":
                self._hear_copier(message)
            elif source == "forkserver":
                self._hear_server(message)
            else:
                self._hear_worker(int(source), message)
            if self._halt is not None and self._workers.gone:
                self._report("reply", id=self._halt)
                self._halt = None

    def close(self, state: str) -> None:
        self._workers.close()
        self._copier_process.kill()
        self._copier_process.wait()
        if state != "failed":  # then the shared tier has the newest step
            self._scratch.clear()

    def _obey(self, order: Message) -> None:
        match order["kind"]:
            case "holdings":
                snapshots = self._slots.holdings() if "memory" in self._room.tiers else []
                self._report("reply", id=order["id"], holdings=snapshots + self._scratch.holdings())
            case "start":
                self._start, self._sizes = order, {}
                self._workers.fork(self._count)
            case "halt":
                self._halt = order["id"]
                self._workers.halt()
                self._copier.offer("halt", attempt=self._start["attempt"])
            case "copy" | "prune":
                self._copies |= {order["id"]} if "id" in order else set()
                self._copier.offer(order["kind"], **order)
            case "settled" if order["key"][0] != self._start["attempt"]:
                pass
            case "source":
                if channel := self._workers.channels.get(order["rank"] - self._start["first_rank"]):
                    channel.offer("source", **order)
            case _:
                self._workers.tell(order)

    def _hear_worker(self, local_rank: int, message: Message) -> None:
        rank, node = self._start["first_rank"] + local_rank, self._node
        match message["kind"]:
            case "closed":
                self._workers.channels.pop(local_rank).close()
            case "ready":
                gpu, threads = node.first_gpu(self._count) + local_rank, node.threads(self._count)
                mine = {"rank": rank, "gpu": gpu, "threads": threads, "host": node.host, "bind": node.bind}
                self._workers.channels[local_rank].offer("start", **self._start, **mine)
            case "need_slots":
                self._sizes[local_rank] = message["bytes"]
                if len(self._sizes) == self._count:
                    self._give_slots([self._sizes[i] for i in range(self._count)])
            case "taking":
                self._slots.clear(local_rank, message["slot"])
            case "sealed":
                holding = self._slots.fill(local_rank, message["slot"], message["part"])
                if message["tiers"]:
                    self._report("sealed", tiers=message["tiers"], **holding)
            case kind:
                self._report(kind, rank=rank, **message)

    def _hear_server(self, message: Message) -> None:
        first = self._start["first_rank"]
        if death := self._workers.hear_server(message):
            self._report("died", rank=first + death[0], cause=death[1])
        elif message["kind"] == "forked" and len(self._workers.pids) == self._count:
            self._report("forked", workers=[[first + i, pid] for i, pid in self._workers.pids.items()])

    def _hear_copier(self, message: Message) -> None:
        if message["kind"] == "reply":
            self._copies.discard(message["id"])
            self._report("reply", **message)
            return
        cause = f"the copier {processes.describe_exit(self._copier_process.wait())}"
        while self._copies:
            self._report("reply", id=self._copies.pop(), error=cause)
        self._copier.close()
        self._spawn_copier()

    def _give_slots(self, sizes: list[int]) -> None:
        config, neighbours = self._config.checkpoint, self._node.neighbours
        copies = min(2, self._start["nodes"])
        if sizes != self._slots.sizes:
            self._slots.release()
            self._disk = self._scratch.disk().shared_by(neighbours)
            spare = memory.spare(self._workers.pids.values()) // neighbours
            self._room = room.fit(config, sum(sizes), copies, spare, self._disk)
            self._slots.allocate(sizes, self._room.slots, self._run.checkpoints)
            for tier, text in self._room.shortfalls.items():
                self._report("event", event="no_room", text=f"{self._node.name}: {text}", details={"tier": tier})
        for local_rank, channel in self._workers.channels.items():
            channel.offer(
                "slots",
                slots=self._slots.paths(local_rank),
                on_disk=self._slots.on_disk,
                tiers=self._room.tiers,
                bytes_per_save=copies * sum(sizes),
                bytes_per_day=self._disk.total * config.local.drive_writes_per_day,
            )

    def _report(self, kind: str, /, **fields: Any) -> None:
        self._leader.offer(kind, **fields, attempt=self._start["attempt"])

    def _watch(self, source: str | int, channel: Channel) -> None:
        def read() -> None:
            for message in channel:
                self._inbox.put((source, message))
            self._inbox.put((source, {"kind": "closed"}))

        background(read)

    def _spawn_copier(self) -> None:
        fd = self._replicas.fileno()
        args = (str(self._run.path), str(self._scratch.path), str(fd))
        self._copier_process, self._copier = processes.spawn_helper(self._run, "_copier", *args, env={}, fds=(fd,))
        self._watch("copier", self._copier)

    def _environment(self) -> dict[str, str]:
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if self._node.interface else ()
        defaults = {
            "OMP_NUM_THREADS": str(self._node.threads(self._count)),
            "GOMP_SPINCOUNT": "1000",  # OpenMP's long spins make a step 10 times slower on cores that are shared
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            **dict.fromkeys(names, str(self._node.interface)),
        }
        return {
            **{name: value for name, value in defaults.items() if name not in os.environ or name in names},
            "OPENBLAS_NUM_THREADS": "1",  # NumPy would start threads in the fork server
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking for GPUs must not start the driver there
            **self._config.launcher.env,
        }
