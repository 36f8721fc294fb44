"""The checkpoint tiers that live on a node: its snapshots, another node's replicas, and a folder on its disk."""

import logging
from collections.abc import Iterable

from keepstep.launch.agent import capacity, memory
from keepstep.launch.agent.host import Node
from keepstep.launch.agent.scratch import Scratch
from keepstep.launch.agent.slots import Slots
from keepstep.launch.config import LaunchConfig
from keepstep.protocol import messages
from keepstep.protocol.messages import Key
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder

log = logging.getLogger(__name__)


class NodeTiers:
    def __init__(self, run: RunFolder, config: LaunchConfig, node: Node, launch: str) -> None:
        self._run, self._config, self._node = run, config.checkpoint, node
        self._capacity = capacity.Capacity(0, [], {})
        self._disk = capacity.Disk()
        self._has_peer = config.launcher.all_nodes > 1
        self._replicas: dict[tuple[Key, int], JsonDict] = {}  # the replicas that the copier holds, by key and rank
        self.slots = Slots()
        self.scratch = Scratch(self._config.local.dir, node.name, run, launch)
        if self._config.local.every != "never":
            self.scratch.claim()

    def held_files(self) -> list[JsonDict]:
        snapshots = self.slots.held_files() if "memory" in self._capacity.tiers else []
        return [*snapshots, *self._replicas.values(), *self.scratch.held_files()]

    def hear_copier(self, message: messages.Message) -> None:
        match message:
            case messages.ReplicaHeld(part=part):
                held_file = {"part": part, "place": {"tier": "peer", "path": message.path}}
                self._replicas[(part["attempt"], part["step"]), part["files"][0]["rank"]] = held_file
            case messages.ReplicaDropped():
                del self._replicas[message.key, message.rank]
            case messages.Disconnected():
                self._replicas = {}

    def prepare(self, sizes: list[int], nodes: int, worker_pids: Iterable[int]) -> list[messages.Event]:
        """Allocates slots for snapshots of these sizes, unless it has them. Returns what the user should be told."""
        if sizes == self.slots.sizes:
            return []
        self.slots.release()
        self._disk = self.scratch.disk().shared_by(self._node.neighbours)
        spare = memory.spare(worker_pids) // self._node.neighbours
        self._capacity = capacity.fit(self._config, sum(sizes), _copies(nodes), spare, self._disk, self._has_peer)
        log.info(
            "For snapshots of %d bytes, with %d of memory spare and %s: %s.",
            sum(sizes),
            spare,
            self._disk,
            self._capacity,
        )
        try:
            self.slots.allocate(sizes, self._capacity.slots, self._run.checkpoints)
        except OSError:
            self.slots.release()
            raise
        events = []
        if self.scratch.warning:
            events.append(messages.Event("warning", f"{self._node.name}: {self.scratch.warning}", {}))
        for tier, text in self._capacity.shortfalls.items():
            events.append(messages.Event("no_room", f"{self._node.name}: {text}", {"tier": tier}))
        return events

    def slots_of(self, local_rank: int, nodes: int) -> messages.SlotsGiven:
        return messages.SlotsGiven(
            paths=self.slots.paths(local_rank),
            on_disk=self.slots.on_disk,
            tiers=self._capacity.tiers,
            bytes_per_save=_copies(nodes) * sum(self.slots.sizes),
            bytes_per_day=self._disk.total * self._config.local.drive_writes_per_day,
        )


def _copies(nodes: int) -> int:
    """How many nodes' files a local save holds: this node's, and a replica of another node's if there is one."""
    return min(2, nodes)
