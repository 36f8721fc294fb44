"""Leader election. The leader of a term is the agent that creates that term's file in the run folder.

While the file can be neither created nor read, the agent waits. An agent whose own storage is out learns the result
from the winner, which sends an invitation to each node of the last attempt.
"""

import json
import logging
import queue
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from keepstep.launch.agent.backlog import Backlog
from keepstep.launch.agent.host import Node
from keepstep.launch.config import LaunchConfig
from keepstep.launch.monitoring.event_hook import Hook
from keepstep.launch.records import jobs
from keepstep.protocol import channel, messages
from keepstep.protocol.channel import Address, Channel
from keepstep.run import files, journal, storage
from keepstep.run.folder import RunFolder
from keepstep.utils import clock, threads

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Winner:
    term: int
    node: str | None = None  # None if the winner has already stopped leading
    address: Address | None = None


class Election:
    def __init__(
        self, run: RunFolder, config: LaunchConfig, node: Node, job: int, round_: str, backlog: Backlog
    ) -> None:
        self._run, self._config, self._node, self._backlog = run, config, node, backlog
        self._job, self._round = job, round_
        self._results = queue.SimpleQueue[Winner | Exception]()
        listener = node.listen()
        self.address = node.address_of(listener)
        channel.serve(listener, run.secret(), self._take_invitation)

    def file(self, term: int) -> Path:
        return jobs.file(self._run, self._job, f"{self._round}.{term}.leader")

    def hold(self, term: int, candidate: Address) -> Winner:
        """Runs for leader of `term`, with this node's listening address.

        Returns the winner of this term or a later one.
        """
        waiter, began, told = storage.Waiter(), clock.now(), False
        threads.essential(self._stand, term, candidate, waiter)
        while True:
            try:
                result = self._results.get(timeout=0.5)
            except queue.Empty:
                if not told and waiter.problem and clock.since(began) > self._config.node_timeout / 2:
                    self._announce(term, waiter.problem)
                    told = True
                continue
            if isinstance(result, Exception):
                raise result
            if result.term >= term:
                waiter.cancel()
                return result

    def _stand(self, term: int, candidate: Address, waiter: storage.Waiter) -> None:
        try:
            what = f"choosing a leader in {self._run.jobs}"
            self._results.put(waiter.retry(what, partial(self._create_or_read, term, candidate), final=()))
        except storage.Cancelled:  # the result has come by invitation
            pass
        except Exception as error:
            self._results.put(error)

    def _create_or_read(self, term: int, candidate: Address) -> Winner:
        """Tries to create the term's file, or else reads the winner from it.

        It checks for the file first. That works on a full disk too, and finds a file that this node created in an
        earlier try that seemed to fail.
        """
        file, mine = self.file(term), {"node": self._node.name, "address": candidate}
        if not storage.exists(file) and files.create(file, json.dumps(mine)):
            return Winner(term, self._node.name, candidate)
        winner = json.loads(file.read_bytes())  # NFS may still report the file as absent. The caller then retries.
        return Winner(term, winner["node"], tuple(winner["address"])) if winner else Winner(term)

    def _take_invitation(self, channel: Channel) -> None:
        invitation = channel.read()
        assert isinstance(invitation, messages.Invitation)
        self._results.put(Winner(invitation.term, invitation.node, invitation.address))

    def _announce(self, term: int, problem: str | None) -> None:
        """Reports an outage during an election. With no leader, one agent calls `recovery.on_event`."""
        text = f"The job has no leader, and waits for storage: {problem} (on {self._node.name})."
        log.warning("%s", text)
        if self._backlog.is_first_keeper if term > 1 else self._node.index == 0:
            event = journal.event("storage_unavailable", text, cause=problem, nodes=[self._node.name])
            self._backlog.add(event)
            hook = Hook(self._config.recovery.on_event, self._run.path)
            hook.call(event)
            threads.background(hook.close)
