"""The agent's part in moving snapshots: passes orders to the copier, and their results to those who wait for them."""

import socket
from collections.abc import Callable

from keepstep.launch.agent.copier_client import CopierClient
from keepstep.launch.agent.replicator import Replicator
from keepstep.launch.agent.tiers import NodeTiers
from keepstep.launch.config import LaunchConfig
from keepstep.protocol import messages
from keepstep.protocol.channel import Channel
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder


class Copies:
    def __init__(
        self,
        run: RunFolder,
        config: LaunchConfig,
        node: str,
        tiers: NodeTiers,
        listener: socket.socket,
        watch: Callable[[str, Channel], None],
        deliver: Callable[[messages.Report | messages.SaveResult], None],
    ) -> None:
        """`deliver` gets the reports for the leader, and the peer tier's results for the workers."""
        self._tiers, self._deliver = tiers, deliver
        self.copier = CopierClient(run, tiers.scratch.path, listener, config.node_timeout, watch)
        self._replicator = Replicator(node, config.resolved.procs_per_node)
        # The attempt number under which files are copied. A new leader that adopts the attempt replaces it with the
        # number of its own claim.
        self._claim = 0

    def begin(self, attempt: int) -> None:
        self._claim = attempt
        self._replicator.reset()

    def adopt(self, claim: int) -> None:
        self.tell(messages.CancelCopies(claim - 1))
        self._claim = claim

    def cancel(self) -> None:
        self.tell(messages.CancelCopies(self._claim))

    def replicate_to(self, holder: messages.Address | None) -> None:
        self._replicator.holder = holder

    def held_files(self) -> messages.HeldFiles:
        """Lists this node's checkpoint files.

        It also lets other nodes read its snapshots, as the leader may tell them to.
        """
        for held_file in self._tiers.slots.held_files():
            self._serve(held_file)
        return messages.HeldFiles.of(self._tiers.held_files())

    def sealed(self, local_rank: int, sealed: messages.SlotSealed) -> None:
        """Starts the copies of a snapshot to the tiers that it is due in."""
        held_file = self._tiers.slots.fill(local_rank, sealed.slot, sealed.part)
        if "peer" in sealed.tiers and (order := self._replicator.add(held_file, sealed.keep, self._claim)):
            self.tell(order)
        if "shared" in sealed.tiers:  # let other nodes read it, so that one can write it if this node cannot
            self._serve(held_file)
        if tiers := [tier for tier in sealed.tiers if tier != "peer"]:
            self._deliver(messages.SnapshotReady(tiers, held_file["part"], held_file["place"]))

    def tell(self, order: messages.Message) -> None:
        self._pass_on(self.copier.tell(order))

    def hear(self, message: messages.Message) -> None:
        self._tiers.hear_copier(message)
        self._pass_on(self.copier.hear(message))

    def _serve(self, held_file: JsonDict) -> None:
        part, path = held_file["part"], held_file["place"]["path"]
        self.tell(messages.ServeSlot((part["attempt"], part["step"]), part["files"][0]["rank"], path))

    def _pass_on(self, results: list[messages.CopyResult]) -> None:
        for result in results:
            for news in self._replicator.hear(result) if self._replicator.has_ordered(result) else [result]:
                self._deliver(news)
