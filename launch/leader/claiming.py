"""Claims each attempt for one leader, so that two leaders can never both act.

A claim is the exclusive creation of the attempt's file. After a failure it also needs at least half of the last
attempt's nodes, since the leader may itself be the one that is cut off.
"""

from collections.abc import Callable

from keepstep.checkpoint import shared
from launch.leader.nodes import Nodes
from launch.leader.term import Outvoted, Term
from launch.records import claims, jobs
from launch.recovery import policy
from trainer.folder import RunFolder


class Claimer:
    def __init__(self, run: RunFolder, term: Term, nodes: Nodes) -> None:
        self._run, self._term, self._nodes = run, term, nodes
        self.last_attempt: int | None = None  # that the next must follow. None in a new round, which needs no votes.
        self.missing_voters: list[str] = []  # set when this leader is outvoted for want of them

    def share_of_vote(self, voters: tuple[str, ...]) -> str:
        return "majority" if self.last_attempt is None else policy.share_of_vote(self._nodes.members, voters)

    def try_claim(
        self,
        state: policy.RecoveryState,
        action: str,
        voters: tuple[str, ...],
        announce: Callable[[int], None],
        workers_go_on: bool = False,
    ) -> int:
        """Returns the attempt's number, or raises Outvoted. After an OSError it may be called again.

        The votes are counted at each call, since the wait for storage may be long. `announce` is given the number
        just before its file is created.
        """
        run, term, members = self._run, self._term, self._nodes.members
        if self.share_of_vote(voters) == "minority":
            self.missing_voters = [node for node in voters if node not in members]
            raise Outvoted(f"it cannot reach {', '.join(self.missing_voters)}")
        invitations = {node: member.invitations for node, member in members.items()}
        while jobs.numbers(run)[-1] == term.job:
            last = next(claims.newest_first(run), claims.Claim())
            is_this_round = (last.job, last.round) == (term.job, term.round)
            if is_this_round and last.number > (self.last_attempt or 0):
                if last.term == term.term:  # an error hid that the last try had succeeded
                    return last.number
                if not (term.handed_over and last.term < term.term):  # else it hung until its leader had resigned
                    raise Outvoted(f"the leader of term {last.term} has claimed attempt {last.number}")
            elif self.last_attempt is not None and last.number > self.last_attempt:
                raise Outvoted(f"job {last.job} has claimed attempt {last.number}")
            number = last.number + 1
            if not workers_go_on:
                shared.clear(run.checkpoints, number)  # first, since it also frees space
            announce(number)
            if claims.make(run, claims.Claim(number, term.job, term.round, action, state, 0, term.term, invitations)):
                return number
        raise Outvoted("a newer job has the run")
