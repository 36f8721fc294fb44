"""Handles a report that ranks which should agree have computed different results.

It blames a node, has a spare recompute the step to break the tie, or rolls back to the last trusted step.
"""

from collections.abc import Collection
from dataclasses import replace

from keepstep.launch.leader.attempts.roster import Roster
from keepstep.launch.leader.state.context import Context
from keepstep.launch.recovery import mismatches
from keepstep.launch.recovery.policy import Dispute, Failure, RecoveryState
from keepstep.protocol import messages
from keepstep.utils import units


class MismatchHandler:
    def __init__(self, context: Context, roster: Roster) -> None:
        self._context, self._roster = context, roster
        self.after_save: Failure | None = None  # the failure to recover from, once the workers have saved and stopped

    def hear(self, report: messages.Mismatch) -> Failure | None:
        """Returns a failure if the attempt has to end now."""
        context, state = self._context, self._roster.state
        finding = _judge(report, state, context.config.resolved.procs_per_node)
        if is_retrial := _is_retrial(report, state, context.ranks):
            self._roster.state = replace(state, dispute=None)
        if finding.wrong:
            return _blame(report, finding)
        involved = finding.involved
        spares = [node for node in state.spares if node in context.nodes.members]
        spare_can_decide = report.what == "gradients" and len(involved) == 2 and bool(spares) and not is_retrial
        if not spare_can_decide:
            failure = _undecided(report, finding)
            details = {"step": report.step, "nodes": involved[:8], "trusted_step": report.trusted_step}
            context.record.event("mismatch", f"{failure.cause}.", **details)
            return failure
        dispute = Dispute(report.step, context.ranks, finding.disputed)
        self.after_save = Failure("disputed", report.step - 1, _cause(report, finding), (involved[0],), dispute=dispute)
        context.nodes.tell_all(messages.MismatchVerdict())
        return None


def left_undecided(replies: Collection[messages.Running], state: RecoveryState, per_node: int) -> Failure | None:
    """Judges a mismatch that the previous leader did not act on.

    `replies` come from the active nodes that are still connected.
    """
    fields = next((reply.mismatch for reply in replies if reply.mismatch), None)
    if not fields:
        return None
    report = messages.Mismatch(**fields)
    has_same_ranks = {(reply.attempt, reply.ranks) for reply in replies} == {
        (report.attempt, len(state.active) * per_node)
    }
    # Either condition means that the previous leader has already acted on the mismatch.
    if not has_same_ranks or state.is_tainted(report.attempt, report.step):
        return None
    finding = _judge(report, state, per_node)
    return _blame(report, finding) if finding.wrong else _undecided(report, finding)


def _is_retrial(report: messages.Mismatch, state: RecoveryState, ranks: int) -> bool:
    dispute = state.dispute
    return report.what == "gradients" and dispute is not None and (dispute.step, dispute.ranks) == (report.step, ranks)


def _judge(report: messages.Mismatch, state: RecoveryState, per_node: int) -> mismatches.Finding:
    results = mismatches.by_node(report.checksums, state.active, per_node)
    if state.dispute and _is_retrial(report, state, len(state.active) * per_node):
        results += state.dispute.results
    return mismatches.judge(results, len(state.active))


def _cause(report: messages.Mismatch, finding: mismatches.Finding) -> str:
    return (
        f"At step {report.step}, {report.what} that should be the same differ, on {units.show_names(finding.involved)}"
    )


def _undecided(report: messages.Mismatch, finding: mismatches.Finding) -> Failure:
    cause = f"{_cause(report, finding)}, and no third node can tell which is wrong"
    return Failure("mismatch", report.step - 1, cause, tainted=(report.attempt, report.trusted_step))


def _blame(report: messages.Mismatch, finding: mismatches.Finding) -> Failure:
    cause = "; ".join(
        f"{node} computes wrong numbers: at step {report.step}, {evidence}"
        for node, evidence in list(finding.wrong.items())[:4]
    )
    wrong, tainted = tuple(finding.wrong), (report.attempt, report.trusted_step)
    return Failure("miscomputed", report.step - 1, cause, wrong, tainted=tainted, wrong=wrong)
