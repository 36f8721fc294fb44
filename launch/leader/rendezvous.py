"""The rendezvous: a new leader waits for the job's agents, checks their nodes, and reads what the last leader knew."""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import partial

from keepstep.errors import UserError
from keepstep.launch import schedulers
from keepstep.launch.config import LaunchConfig, Rewind
from keepstep.launch.leader.attempts import mismatch_handler
from keepstep.launch.leader.health.node_test import NodeTest
from keepstep.launch.leader.state.exclusion_list import ExclusionList
from keepstep.launch.leader.state.nodes import Nodes
from keepstep.launch.leader.succession import handover
from keepstep.launch.leader.succession.term import Outvoted, Term
from keepstep.launch.records import agent_errors, claims, jobs
from keepstep.launch.records.claims import Claim
from keepstep.launch.recovery.policy import Failure, RecoveryState
from keepstep.launch.schedulers.base import BatchJob
from keepstep.protocol import messages
from keepstep.run import files, journal
from keepstep.run.folder import RunFolder
from keepstep.run.storage import Waiter
from keepstep.utils import clock

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    """The result of a rendezvous."""

    state: RecoveryState
    last_attempt: int | None = None  # the number of the previous leader's last claim; None in a new round
    failure: Failure | None = None  # a failure to recover from before training
    # Excluded or unfit nodes that may be used because there are no others, each with its fault.
    tolerated: dict[str, str] = field(default_factory=dict)
    running: messages.Running | None = None  # the previous leader's workers, if they can keep training


class Rendezvous:
    def __init__(
        self, run: RunFolder, config: LaunchConfig, term: Term, nodes: Nodes, waiter: Waiter, exclusions: ExclusionList
    ) -> None:
        self._run, self._config, self._term = run, config, term
        self._nodes, self._waiter, self._exclusions = nodes, waiter, exclusions
        self._allocation = schedulers.allocation(config.launcher)

    def take_over(self) -> Assembly | None:
        """Takes over from an earlier leader of the same round. Returns None if no attempt was claimed in this round."""
        term, nodes, timeout = self._term, self._nodes, self._config.node_timeout
        if not (claim := self._run.retry(self._waiter, "reading the last attempt", self._last_claim)):
            return None
        roster = set(claim.recovery.roster)
        missing = {node: address for node, address in claim.invitations.items() if node not in nodes.members}
        assert term.address
        invitation = messages.Invitation(term.term, term.node, term.address)
        alive = handover.invite(missing, self._run.secret(), timeout, invitation)
        expected = roster if term.handed_over else roster - {term.last_leader}
        nodes.wait(expected.issubset, timeout)
        nodes.wait(roster.issubset, timeout / 20)
        nodes.wait(lambda joined: roster.intersection(alive.copy()).issubset(joined), timeout)
        log.info("Taking over from %s at attempt %d, with %s.", term.last_leader, claim.number, nodes.in_order())
        excluded = self._exclusions.entries()
        tolerated = {node: "" for node in roster if node in excluded}
        replies = nodes.poll(claim.recovery.active, messages.DescribeAttempt())
        if running := handover.adoptable(nodes, claim.recovery.active, replies):
            return Assembly(claim.recovery, claim.number, None, tolerated, running)
        failure = mismatch_handler.left_undecided(
            replies.values(), claim.recovery, self._config.resolved.procs_per_node
        )
        return Assembly(claim.recovery, claim.number, failure, tolerated)

    def gather(self) -> tuple[list[str], dict[str, str]]:
        """The nodes that have joined a new round, in order, and why each of the others has not."""
        launcher, timeout = self._config.launcher, self._config.node_timeout
        is_our_job = launcher.kind == self._allocation.kind  # false in a user's own batch script, which may be larger
        expected = (is_our_job and self._allocation.node_count) or launcher.all_nodes
        if self._allocation.replaces_nodes and not self._config.resolved.check_only:
            self._await(launcher.fewest_nodes, expected, math.inf)
            self._await(launcher.nodes, expected, 3 * timeout)
            errors = self._await(expected, expected, timeout)  # a spare that comes later joins the running job
        else:
            self._await(min(expected, launcher.nodes), expected, max(300, 30 * timeout))
            errors = self._await(expected, expected, max(30, 6 * timeout))
        present = self._nodes.in_order()
        if isinstance(self._allocation, BatchJob) and len(present) < expected:
            errors = {node: "it never joined" for node in self._allocation.node_names() if node not in present} | errors
        return present, errors

    def new_round(self, may_blame: bool, without_storage: set[str]) -> Assembly:
        """Picks the active nodes and spares of a new round.

        `without_storage` is a live set, to which another thread adds the nodes that report a storage outage.
        """
        run, config = self._run, self._config
        present, absent = self.gather()
        rewind = config.resolved.rewind
        state, failure = self._run.retry(
            self._waiter, "reading the last job's record", partial(_inherit, run, self._term.job, rewind)
        )
        excluded = self._exclusions.entries()
        unfit = NodeTest(config, self._nodes, "job_start").run(present)
        log.info("Joined: %s. Absent: %s. Failed the preflight check: %s.", present, absent, unfit)
        tolerated = {node: f"it is excluded ({excluded[node].evidence})" for node in present if node in excluded}
        # If many nodes fail at once, the cause is not the nodes.
        if not may_blame or len(unfit) > max(1, len(present) // 2):
            tolerated, unfit = tolerated | unfit, {}
        listed = tuple(node for node in present if node in excluded and excluded[node].by_hand)
        unfit = {node: tolerated.pop(node) for node in listed} | unfit
        order = sorted(present, key=lambda node: (node in unfit, node in tolerated))
        count = config.launcher.nodes
        state = replace(state, active=tuple(order[:count]), spares=tuple(order[count:]), left_as_slow=())
        if absent or unfit or len(order) < count:
            causes = [f"{node} cannot join: {why}" for node, why in list((unfit | absent).items())[:8]]
            # A node cannot even start its agent while its storage is out.
            excused = (*absent, *(node for node in unfit if node in without_storage))
            step, cause = max(0, state.best_step), "; ".join(causes) or "A node never joined"
            failure = Failure("unfit", step, cause, (*unfit, *absent), excused=excused, listed=listed)
        return Assembly(state, None, failure, tolerated)

    def _last_claim(self) -> Claim | None:
        run, term = self._run, self._term
        claim = next((c for c in claims.newest_first(run) if (c.job, c.round) == (term.job, term.round)), None)
        ended = jobs.recorded_state(run, term.job) in jobs.ENDED
        if claim and (ended or claim.action != "restart" or claims.superseded(run, claim.number)):
            raise Outvoted(f"the job has gone on or ended after attempt {claim.number}")
        return claim

    def _await(self, count: int, expected: int, seconds: float) -> dict[str, str]:
        """Waits until `count` nodes have joined, or all that can. Returns the errors of the agents that gave up."""
        began, errors = clock.now(), dict[str, str]()
        while clock.since(began) < seconds:
            self._nodes.wait(lambda _: len(self._nodes.members) >= count, 1)
            if len(self._nodes.members) >= min(count, expected - len(errors)):
                break
            read = partial(agent_errors.read, self._run, self._term.job, self._term.round)
            errors = self._run.retry(self._waiter, "reading the agents' errors", read)
            # If half of the agents fail, the cause is the cluster or the config, and another job would fail too.
            if len(errors) >= expected / 2:
                raise UserError(errors[min(errors)])
        return errors


def _inherit(run: RunFolder, job: int, rewind: Rewind | None) -> tuple[RecoveryState, Failure | None]:
    """The recovery state to inherit from the last job, and a failure if that job died without recording why.

    A job that the user has launched forgets past failures and strikes. It keeps only the skipped batches, the accepted
    loss spikes and the tainted steps.
    """
    last, step = claims.latest(run), files.read_json(run.state).get("best_step", 0)
    if last.job != job and jobs.read(run, job).follows_step is None:
        passed = max((row.get("samples") or 0 for row in journal.tail(run.metrics)), default=0)
        accepted, tainted = last.recovery.accepted, last.recovery.tainted
        if rewind and last.number <= rewind.attempt:  # later sample numbers may now name other data
            passed, accepted = rewind.samples, tuple(s for s in accepted if s < rewind.samples)
            tainted = () if rewind.is_asked else tainted  # a person has chosen the checkpoint
        skipped = tuple(s for s in last.recovery.skipped if s < passed)
        return RecoveryState(skipped=skipped, accepted=accepted, tainted=tainted), None
    if last.action == "restart":  # that job was still training
        return last.recovery, Failure("unknown", step, "The last job ended without recording why")
    return last.recovery, None
