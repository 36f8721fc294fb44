"""Acts on the workers' report that ranks disagree: blames a node, has a spare decide, or only warns."""

from dataclasses import replace

from keepstep.protocol import messages
from launch.leader.context import Context
from launch.leader.roster import Roster
from launch.recovery import mismatches
from launch.recovery.policy import Dispute, Failure


class Arbiter:
    def __init__(self, context: Context, roster: Roster) -> None:
        self._context, self._roster = context, roster
        self.after_save: Failure | None = None  # to recover from, once the workers have saved and stopped

    def hear(self, report: messages.Mismatch) -> Failure | None:
        """Returns a failure if the attempt has to end now."""
        context, state = self._context, self._roster.state
        results = mismatches.by_node(report.checksums, state.active, context.config.resolved.procs_per_node)
        dispute = state.dispute if report.what == "gradients" else None
        is_retrial = bool(dispute and (dispute.step, dispute.ranks) == (report.step, context.ranks))
        if dispute and is_retrial:
            results += dispute.results
            self._roster.state = replace(state, dispute=None)
        finding = mismatches.judge(results, len(state.active))
        if finding.wrong:
            return self._blame(report, finding)
        involved = finding.involved
        names = ", ".join(involved[:8]) + (", ..." if len(involved) > 8 else "")
        cause = f"At step {report.step}, {report.what} that should be the same differ, on {names}"
        spares = [node for node in state.spares if node in context.nodes.members]
        spare_can_decide = report.what == "gradients" and len(involved) == 2 and bool(spares) and not is_retrial
        if spare_can_decide:
            dispute = Dispute(report.step, context.ranks, finding.disputed)
            self.after_save = Failure("disputed", report.step - 1, cause, (involved[0],), dispute=dispute)
        else:
            self._warn(report, cause, involved)
        context.nodes.tell_all(messages.MismatchVerdict(go_on=not spare_can_decide))
        return None

    def _blame(self, report: messages.Mismatch, finding: mismatches.Finding) -> Failure:
        cause = "; ".join(
            f"{node} computes wrong numbers: at step {report.step}, {evidence}"
            for node, evidence in list(finding.wrong.items())[:4]
        )
        tainted = self._context.attempt, report.trusted_step
        return Failure("miscomputed", report.step - 1, cause, tuple(finding.wrong), tainted=tainted)

    def _warn(self, report: messages.Mismatch, cause: str, involved: list[str]) -> None:
        text = (
            f"{cause}. No third node can tell which is wrong, so none is blamed, and training goes on. "
            f"The steps after {report.trusted_step} may be wrong."
        )
        about = {"step": report.step, "nodes": involved[:8], "trusted_step": report.trusted_step}
        self._context.record.event("mismatch", text, **about)
