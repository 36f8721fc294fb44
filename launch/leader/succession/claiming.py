"""Claims each attempt for one leader, so that two leaders can never both act.

A leader claims an attempt by creating the attempt's file exclusively. After a failure it also needs a quorum: at least
half of the last attempt's nodes must be connected, since the leader may itself be the one that is cut off.
"""

import time
from collections.abc import Callable
from functools import partial

from keepstep.checkpoint import shared
from keepstep.launch.leader.state.nodes import Nodes
from keepstep.launch.leader.succession.term import Outvoted, Term
from keepstep.launch.records import claims, jobs
from keepstep.launch.recovery import policy
from keepstep.launch.schedulers.base import Allocation
from keepstep.run.folder import RunFolder
from keepstep.run.storage import Waiter


class Claimer:
    def __init__(
        self,
        run: RunFolder,
        term: Term,
        nodes: Nodes,
        allocation: Allocation,
        waiter: Waiter,
        announce: Callable[[int], None],
    ) -> None:
        """`announce` is given each claim's number just before its file is created."""
        self._run, self._term, self._nodes = run, term, nodes
        self._allocation, self._waiter, self._announce = allocation, waiter, announce
        # The number of this round's last claim. None in a new round, whose first claim needs no quorum.
        self.last_attempt: int | None = None
        self.missing_voters: list[str] = []  # the unreachable nodes, if this leader has lost its quorum

    def claim(
        self, state: policy.RecoveryState, action: str, voters: tuple[str, ...], keeps_staging: bool = False
    ) -> int:
        """Claims the next attempt and returns its number, or raises Outvoted. Waits through a storage outage.

        With `keeps_staging`, the staging folders are not cleared, so that saves in progress can finish.
        """
        if self._share_of_vote(voters) == "half" and not self._allocation.status():
            time.sleep(3 * self._nodes.timeout)  # the half that can still reach the scheduler goes first
        attempt = partial(self._try, state, action, voters, keeps_staging)
        self.last_attempt = self._run.retry(self._waiter, f"claiming an attempt in {self._run.attempts}", attempt)
        return self.last_attempt

    def _share_of_vote(self, voters: tuple[str, ...]) -> str:
        return "majority" if self.last_attempt is None else policy.share_of_vote(self._nodes.members, voters)

    def _try(self, state: policy.RecoveryState, action: str, voters: tuple[str, ...], keeps_staging: bool) -> int:
        """One try of `claim`, which is safe to repeat after an OSError.

        Each try checks the quorum again, since the wait for storage may have been long.
        """
        run, term, members = self._run, self._term, self._nodes.members
        if self._share_of_vote(voters) == "minority":
            self.missing_voters = [node for node in voters if node not in members]
            raise Outvoted(f"it cannot reach {', '.join(self.missing_voters)}")
        invitations = {node: member.invitations for node, member in members.items()}
        while jobs.numbers(run)[-1] == term.job:
            last = claims.latest(run)
            is_this_round = (last.job, last.round) == (term.job, term.round)
            if is_this_round and last.number > (self.last_attempt or 0):
                if last.term == term.term:  # this leader's last try succeeded, although it raised an error
                    return last.number
                # A claim by a leader that has resigned is no rival: it is a stalled write that completed late.
                if not (term.handed_over and last.term < term.term):
                    raise Outvoted(f"the leader of term {last.term} has claimed attempt {last.number}")
            elif self.last_attempt is not None and last.number > self.last_attempt:
                raise Outvoted(f"job {last.job} has claimed attempt {last.number}")
            number = last.number + 1
            if not keeps_staging:
                shared.clear(run.checkpoints, number)  # first, since it also frees space
            self._announce(number)
            if claims.make(run, claims.Claim(number, term.job, term.round, action, state, 0, term.term, invitations)):
                return number
        raise Outvoted("a newer job has the run")
