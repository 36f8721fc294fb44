"""Carries out what `recovery.policy.decide` has planned: records the failure, excludes nodes, and leaves the job."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from keepstep.errors import CorruptCheckpointError, UserError
from keepstep.launch.leader.checkpoints.resume import ResumePoint
from keepstep.launch.leader.checkpoints.saves import Saves
from keepstep.launch.leader.state.context import Context
from keepstep.launch.leader.state.nodes import NodeLost
from keepstep.launch.leader.watch.alarms import Alarms
from keepstep.launch.records import exclusions
from keepstep.launch.recovery.policy import Failure, Plan
from keepstep.run import journal, storage
from keepstep.utils import units

_FLUSH_SECONDS = 5


@dataclass(frozen=True)
class JobEnd:
    state: str  # finished, stopped, failed, or queued if another job continues the run
    cause: str
    traceback: str = ""


def carry_out(context: Context, failure: Failure, plan: Plan) -> None:
    record, is_skipped = context.record, failure.kind == "anomaly" and failure.sample in context.recovery.skipped
    look = f" {_how_to_see(context, failure, is_skipped)}" if failure.kind == "anomaly" else ""
    if failure.tainted:
        look = f" Going back to a checkpoint of step {failure.tainted[1]} or earlier."
        record.update(trusted=failure.tainted[1])
    _note_departures(context, failure)
    if plan.action != "give_up":
        details = {"step": failure.step, "failure": failure.kind, "nodes": failure.nodes, "cause": failure.cause}
        record.event(
            "restart",
            f"{failure.cause}. {plan.text}{look}".rstrip(),
            **details,
            traceback=failure.traceback,
            unnoticed=failure.unnoticed,
        )
        restarts = record.state["restarts"] + (0 if failure.kind == "paused" else 1)
        record.update(state="recovering", restarts=restarts, workers=[])
    if is_skipped and not failure.batch:
        text = f"Step {failure.step + 1} makes no update. This changes the result."
        record.event("batch_skipped", text, step=failure.step + 1)
    elif is_skipped:
        last = failure.sample + failure.batch - 1
        text = f"Step {failure.step + 1} skips samples {failure.sample} to {last}. This changes the result.{look}"
        record.event("batch_skipped", text, step=failure.step + 1, first_sample=failure.sample, last_sample=last)
    if plan.exclude or plan.release:
        exclude(context, plan, failure)


def record_growth(context: Context, added: Sequence[str]) -> None:
    count = f"{len(context.recovery.active)} of {context.config.launcher.nodes} nodes"
    context.record.event("grown", f"Going on with {count}, now with {units.show_names(added)}.", nodes=added)


def record_lost_spares(context: Context, failure: Failure, plan: Plan) -> None:
    _note_departures(context, failure)
    context.record.event("spare_lost", f"{failure.cause}. {plan.text}", nodes=failure.nodes, cause=failure.cause)
    if plan.exclude:
        exclude(context, plan, failure)


def _note_departures(context: Context, failure: Failure) -> None:
    context.departed.extend({*failure.nodes, *failure.wrong}.difference(context.recovery.roster, failure.listed))
    if failure.kind == "lost":
        context.lost.extend(failure.nodes)


def _how_to_see(context: Context, failure: Failure, is_skipped: bool) -> str:
    command = context.config.workload_info.command_to_show(context.run.path, failure.step + 1, is_skipped)
    return f"To see the batch: `{command}`." if command else ""


def exclude(context: Context, plan: Plan, failure: Failure) -> None:
    record, run, evidence = context.record, str(context.run.path), failure.cause
    now, seconds = time.time(), units.seconds(context.config.recovery.exclude_for)
    entry, listed = exclusions.Entry(now, now + seconds, evidence, run), context.exclusions.entries()
    released = [node for node in plan.release if node in listed and listed[node].by == run]
    added = [node for node in plan.exclude if node not in failure.listed]

    def change(entries: dict[str, exclusions.Entry]) -> None:
        for node in added:
            exclusions.add(entries, node, entry)
        for node in released:
            entries.pop(node, None)

    context.exclusions.change(change)
    for node in added:
        record.event("node_excluded", f"Excluded {node} for {units.show_seconds(seconds)}.", node=node, cause=evidence)
    for node in released:
        record.event("node_released", f"Released {node}: it was not the cause.", node=node)


def target_met(context: Context, step: int, loss: float) -> JobEnd:
    """Records the time to `eval.target_loss`: from the first start of training, with all failures and waits since."""
    record, target = context.record, context.config.workload_info.target_loss()
    events = context.waiter.retry("reading the events", lambda: journal.Follower(context.run.events).rows())
    starts = (event["time"] for event in events if event["kind"] == "start")
    seconds = record.last_time - next(starts, record.last_time)
    took = units.show_seconds(seconds)
    text = f"Reached eval.target_loss={target} with {loss:.4f} at step {step}, {took} after the start."
    record.event("target_reached", text, step=step, val_loss=loss, seconds=seconds)
    record.update(met=loss)
    return JobEnd("finished", f"Finished at step {step}, with its target met.")


def leave(context: Context, plan: Plan, alarms: Alarms) -> JobEnd:
    """Ends this job.

    Clusters wipe a node's memory and disk when a job ends, so this first copies the newest step to shared storage.
    """
    try:
        context = replace(context, recovery=replace(context.recovery, active=tuple(context.nodes.members), spares=()))
        Saves(context).rescue(ResumePoint(context))
    except (NodeLost, CorruptCheckpointError) as error:
        cause = str(error) or "a node was lost"
        context.record.event("warning", f"The newest step could not be copied to shared storage: {cause}")
    context.exclusions.flush()  # the next job must avoid the excluded nodes. The leader reports a failure to write them
    if plan.action == "give_up":
        return JobEnd("failed", plan.text, plan.traceback)
    alarms.scheduler.refresh(tries=60)  # the scheduler may be restarting
    if alarms.stop:
        return JobEnd("stopped", f"Stopped: {alarms.stop}.")
    if alarms.scheduler.requeued:
        return JobEnd("queued", "The scheduler has requeued the job.")
    with suppress(OSError):  # the next job's lead time comes from state.json, and has a default
        storage.within(_FLUSH_SECONDS, context.record.flush)
    try:
        next_job = alarms.scheduler.arrange_next_job(context.departed)
    except UserError as error:
        return JobEnd("failed", str(error))
    return JobEnd("queued" if next_job.continues else "stopped", next_job.text)
