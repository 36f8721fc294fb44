"""The leader's part in checking a resume: it finds the recorded steps to compare with, and records the verdict.

Steps are compared only within one *setup*: the same number of ranks, settings and code. A script's setup is *proved*
once a resume has repeated two steps of the process that saved its checkpoint. `keepstep.proof` has the comparison.
"""

import itertools
from functools import partial

from keepstep import proof
from keepstep.checkpoint.manifest import Key
from keepstep.launch.leader.state.context import Context
from keepstep.launch.recovery.policy import Failure
from keepstep.protocol import messages
from keepstep.run import journal
from keepstep.run.files import JsonDict

_MOST_STEPS = 100  # that are compared at one resume
_NOISE_STEPS = 50
_SETUP_PARTS = ("The number of ranks has", "The settings or arguments have", "The code has")
_DOUBTS = ("anomaly", "miscomputed", "disputed", "mismatch")  # failures that put the recorded steps in doubt
_WAY_ON = (
    "Nothing was saved or pruned since the restart, and the newest step is in shared storage. "
    "Fix the cause, then `keepstep resume` (with --update-code to take a fix). "
    "To go on as it is, resume with recovery.on_divergence=continue."
)


def is_needed(context: Context) -> bool:
    """Whether the workload may have state that it does not save, and no resume has yet shown that it has none."""
    is_proved = context.record.state["proved"] == _setup(context)[1:]
    return not (context.config.workload.traits.saves_whole_state or is_proved)


def expected_after(context: Context, key: Key | None) -> tuple[proof.Expected, str]:
    """What to compare the steps after this checkpoint with, and the reason if there is nothing. None: the start."""
    attempt, step = key or (0, 0)
    rows, reason = _comparable_rows(context, attempt, step)
    by_step = {row["step"]: row.get("fingerprint", {}).get("loss") for row in context.record.recent_rows}
    expected = proof.Expected(
        setup=_setup(context),
        fingerprints=[row["fingerprint"] for row in rows],
        losses=[loss for _, loss in sorted(by_step.items()) if loss is not None][-_NOISE_STEPS:],
        can_prove=key is not None and len(rows) >= proof.STEPS and rows[0]["attempt"] == attempt,
        needs_proof=is_needed(context),
        stops=key is not None and context.config.recovery.on_divergence == "stop",
    )
    return expected, reason


def note_start(context: Context, reason: str) -> None:
    """Records that a restarted attempt has not been checked, for this reason, or not yet."""
    if reason:
        _record(context, "unchecked", reason)
    else:
        context.record.update(last_resume="unchecked", last_resume_reason="The first steps are not yet taken again.")


def note_verdict(context: Context, report: messages.ResumeChecked, step: int, has_loaded: bool) -> Failure | None:
    """Records the workers' verdict. Returns a failure if the run is to stop."""
    if not has_loaded:  # nothing was restored, so nothing is proved or has diverged
        verdict = "unchecked" if report.verdict == "diverged" else report.verdict
        _record(
            context, verdict, f"The run had no checkpoint yet, so the script has started by itself. {report.reason}"
        )
        return None
    _record(context, report.verdict, report.reason)
    if report.has_proved:
        context.record.update(proved=_setup(context)[1:])
    if report.verdict == "diverged" and context.config.recovery.on_divergence == "stop":
        return Failure("diverged", step, f"The restart would change the result. {report.reason} {_WAY_ON}")
    return None


def _record(context: Context, verdict: str, reason: str) -> None:
    context.record.event("resume_checked", f"Resume {verdict}: {reason}", last_resume=verdict, reason=reason)
    context.record.update(last_resume=verdict, last_resume_reason=reason)


def _setup(context: Context) -> list[object]:
    settings = sorted(context.config.workload.result_settings().items())
    return [context.ranks, proof.hash_of((settings, context.recovery.skipped)), context.record.code_updates]


def _comparable_rows(context: Context, attempt: int, step: int) -> tuple[list[JsonDict], str]:
    rows = [row for row in _rows_after(context, step) if row["attempt"] >= attempt and "fingerprint" in row]
    # The earliest attempt that went on from the checkpoint is best: the one that saved it has lost no state.
    attempts = [row["attempt"] for row in rows if row["step"] == step + 1]
    if not attempts:
        return [], "No recorded step is taken again."
    first = min(attempts)
    if context.recovery.is_tainted(first, step + 1) or any(f.kind in _DOUBTS for f in context.recovery.failures):
        return [], "The recorded steps may hold wrong numbers."
    by_step = {row["step"]: row for row in rows if row["attempt"] == first}
    consecutive = itertools.takewhile(by_step.__contains__, range(step + 1, step + 1 + _MOST_STEPS))
    rows = [by_step[number] for number in consecutive]
    for part, then, now in zip(_SETUP_PARTS, rows[0]["fingerprint"]["setup"], _setup(context), strict=True):
        if then != now:
            return [], f"{part} changed since the recorded steps."
    return rows, ""


def _rows_after(context: Context, step: int) -> list[JsonDict]:
    record = context.record
    rows = [row for row in (*record.recent_rows, *record.state["ahead"]) if row["step"] > step]
    if record.last_step > step and all(row["step"] != step + 1 for row in rows):  # they are further back in the file
        for number in range(step + 1, step + 1 + proof.STEPS):
            read = partial(journal.rows_of_step, context.run.metrics, number)
            rows += context.waiter.retry("reading the metrics", read)
    return rows
