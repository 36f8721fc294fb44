"""Decides what to do about a failure, and which node to blame. Pure: the time is passed in.

It takes the cheapest action that works: restart in place, swap in a spare, go on with fewer nodes, start a new job, or
give up. A node that is lost or unfit leaves at once (`_replace_unfit`). Other evidence against a node is a *strike*,
and `_weigh_evidence` says when strikes exclude it. The leader builds each `Failure`: `Attempt` for what ends the
workers, `Alarms.after_save` for unhealthy and slow nodes, and `Rendezvous` for those that fail the preflight check.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

_STRIKES = 3
_STRIKE_SECONDS = 86400
# The most restarts for storage errors with no new step. They are up to a minute apart, and do not count towards
# recovery.max_restarts.
_STORAGE_RESTARTS = 60
_STORAGE_ALONE = 5  # consecutive storage errors on one node, after which a spare is tried

Result = tuple[str, tuple[str, ...], int]  # a piece of work, the nodes that did it together, and its checksum


class Dispute(NamedTuple):
    """Two nodes disagree on a step. A spare is to compute it too."""

    step: int
    ranks: int
    results: tuple[Result, ...]


@dataclass(frozen=True)
class Failure:
    """Why an attempt has ended. Its fields are stored in claims."""

    kind: Literal[
        "crash",  # a worker vanished, or its hardware raised an error
        "bug",  # any other exception, or an exit
        "storage",  # a worker met storage that was unavailable
        "memory",  # a worker ran out of memory
        "unknown",  # a collective's error, or a job that ended without recording why
        "hang",
        "anomaly",  # a step was not finite, or spiked
        "lost",  # nodes fell silent
        "unfit",  # nodes are alive, and must leave
        "miscomputed",  # nodes compute wrong numbers, and must leave
        "disputed",  # two nodes disagree on a result, and a spare is to decide which is wrong
        "mismatch",  # ranks disagree on a result, and no node can be blamed
        "diverged",  # the steps that were taken again differ from their record
        "paused",  # the job's time is up
    ]
    step: int  # the last step that was finished
    cause: str
    nodes: tuple[str, ...] = ()  # the nodes that the evidence points to
    traceback: str = ""
    sample: int = 0  # for an anomaly: the first sample of its batch
    spike: bool = False
    recurred: bool = False  # for an anomaly: it happened again when the batch was replayed
    unnoticed: float = 0  # seconds between the failure and its detection
    where: str = ""  # the node on which a file could not be used, or GPU code raised. The node is not blamed for it.
    excused: tuple[str, ...] = ()  # the unfit nodes whose failure may be due to a storage outage
    # The nodes that leave without being blamed, since they are already excluded or have been signalled to stop.
    listed: tuple[str, ...] = ()
    batch: int = 0  # the samples in an anomaly's batch
    is_slow: bool = False  # the unfit node leaves as a straggler
    tainted: tuple[int, int] | None = None  # an attempt, and the step after which its results are in doubt
    # The nodes that computed wrong numbers. They are excluded even if another failure follows.
    wrong: tuple[str, ...] = ()
    dispute: Dispute | None = None


@dataclass(frozen=True)
class Limits:
    nodes: int
    fewest: int  # the fewest nodes with which training may continue
    max_restarts: int
    max_skipped: int
    skip_spikes: bool
    blames: bool = True  # whether nodes may be blamed. False if no other node is available.
    unit: int = 1  # the layout fits multiples of this many nodes
    has_steps: bool = True  # false for a script that reports none. `step` then counts periods of running time.
    in_lockstep: bool = True  # all ranks do the same work, so a bug is the same whichever rank reports it
    can_move_batches: bool = True
    memory_advice: str = ""


@dataclass(frozen=True)
class RecoveryState:
    """Active nodes, spares and recent failures. Stored with each attempt, so that a new leader can continue."""

    active: tuple[str, ...] = ()  # in the order of their ranks
    spares: tuple[str, ...] = ()
    best_step: int = -1
    failures: tuple[Failure, ...] = ()  # the failures since the run last advanced beyond `best_step`
    suspects: tuple[str, ...] = ()  # nodes blamed since then, on evidence that a software bug could also produce
    strikes: tuple[tuple[str, float], ...] = ()  # node, time
    suspect_batch: int | None = None  # a batch is named by its first sample
    skipped: tuple[int, ...] = ()
    accepted: tuple[int, ...] = ()  # batches that are trained on although their loss spikes
    # The stragglers that have left this job: the index that each had among the active nodes, and its name.
    left_as_slow: tuple[tuple[int, str], ...] = ()
    tainted: tuple[tuple[int, int], ...] = ()  # see `is_tainted`
    dispute: Dispute | None = None

    def is_tainted(self, attempt: int, step: int) -> bool:
        """Whether a node that computes wrong numbers may have affected the checkpoint of this attempt and step."""
        return any(attempt <= last_attempt and step > trusted for last_attempt, trusted in self.tainted)

    @property
    def roster(self) -> tuple[str, ...]:
        return self.active + self.spares


@dataclass(frozen=True)
class Plan:
    action: Literal["restart", "new_job", "give_up"]
    text: str
    exclude: tuple[str, ...] = ()
    release: tuple[str, ...] = ()
    traceback: str = ""


def share_of_vote(present: Collection[str], roster: Collection[str]) -> Literal["majority", "half", "minority"]:
    """How much of the roster is present. Either half may try to claim the next attempt, and only one can succeed."""
    lead = 2 * len(set(present).intersection(roster)) - len(roster)
    return "majority" if lead > 0 else "minority" if lead else "half"


def decide(before: RecoveryState, failure: Failure, limits: Limits, now: float) -> tuple[RecoveryState, Plan]:
    """Takes the state before the failure, and returns the state after it and what to do."""
    state, plan = _decide(before, failure, limits, now)
    if not failure.wrong:
        return state, plan
    exclude = tuple(dict.fromkeys((*plan.exclude, *failure.wrong)))
    if plan.action == "restart" and set(failure.wrong) & set(state.roster):
        state, second = _without(state, failure.wrong, limits, exclude)
        return state, replace(second, text=f"{plan.text} {second.text}")
    return state, replace(plan, exclude=exclude, release=tuple(node for node in plan.release if node not in exclude))


def superseding(later: Failure, earlier: Failure | None) -> Failure:
    """Merges two failures of one attempt: the later one, with any evidence of wrong numbers from the earlier one."""
    if not (earlier and earlier.tainted):
        return later
    return replace(later, cause=f"{earlier.cause}. {later.cause}", tainted=earlier.tainted, wrong=earlier.wrong)


def _decide(before: RecoveryState, failure: Failure, limits: Limits, now: float) -> tuple[RecoveryState, Plan]:
    state = before
    if failure.step > state.best_step:
        state = replace(state, best_step=failure.step, failures=(), suspects=(), suspect_batch=None)
    if failure.tainted:
        state = replace(state, tainted=(*state.tainted, failure.tainted), dispute=None)
    earlier = [f for f in state.failures if f.kind != "storage"]  # errors of storage have their own budget
    same = [f for f in state.failures if _is_repeat(f, failure)]
    state = replace(state, failures=(*state.failures, failure))
    when = f"after step {failure.step}" if limits.has_steps else "with no progress"

    if failure.kind == "diverged":
        return _give_up(state, failure, "")
    if failure.kind == "memory" and len(state.active) < limits.nodes:
        return state, Plan("new_job", "Fewer nodes are not enough. Moving to a new job.")
    if (node := _alone_in_failing(failure, same)) and state.spares and not state.suspects:
        return _without(replace(state, suspects=(node,)), (node,), limits, exclude=())
    if failure.kind == "storage" and len(same) < _STORAGE_RESTARTS:
        return state, Plan("restart", "Restarting the workers when the storage is back.")
    if failure.kind == "storage":
        return _give_up(state, failure, f". It failed {len(same) + 1} times {when}. {_FIX_STORAGE}")
    if failure.kind in ("bug", "memory") and same:
        remedy = limits.memory_advice if failure.kind == "memory" else _FIX_IT
        verdict = f"It failed twice {when}, so the run has stopped. {remedy}"
        if not limits.in_lockstep and same[0].cause != failure.cause:
            return _give_up(state, same[0], f". After the restart: {failure.cause}. {verdict}")
        return _give_up(state, same[0], f". {verdict}")
    if failure.kind == "mismatch" and same:
        return _give_up(state, failure, f". That has happened twice. {_MISMATCHED}")
    if failure.kind == "anomaly" and same and not limits.can_move_batches:  # bad data looks like a bad node then
        text = f" again on its replay, so no node is blamed. {_FIX_IT} {_SKIP_IT}"
        return _bad_data(state, failure, limits) or _give_up(state, failure, text)
    if _restarts_exhausted(len(earlier), failure, limits):
        progress = "new step" if limits.has_steps else "progress"
        text = f", after {len(earlier)} restarts with no {progress} (recovery.max_restarts)."
        if "SIGKILL" in failure.cause:
            text += f" If no one killed it, it may be out of memory. {limits.memory_advice}"
        return _give_up(state, failure, text)
    if failure.kind == "paused":
        return state, Plan("new_job", "Moving to a new job.")
    if failure.kind in ("lost", "unfit"):
        return _replace_unfit(state, failure, limits, now)
    if failure.kind == "miscomputed":
        return _without(state, failure.nodes, limits, exclude=failure.nodes)
    if failure.kind == "disputed":
        return _call_spare(state, failure)
    if failure.recurred and not (failure.nodes and limits.blames):
        text = f", and {len(state.skipped)} batches have been skipped (recovery.max_skipped_batches). {_DIVERGED}"
        return _bad_data(state, failure, limits) or _give_up(state, failure, text)
    if failure.kind == "anomaly":
        state = replace(state, suspect_batch=failure.sample)
    return _weigh_evidence(state, failure, same, limits, now)


def drop_spares(state: RecoveryState, failure: Failure, limits: Limits, now: float) -> tuple[RecoveryState, Plan]:
    """Like `decide`, for spares that are lost or unfit. The ranks do not change, so it does not count as a restart."""
    after, plan = _replace_unfit(state, failure, limits, now)
    return after, Plan("restart", f"Training goes on. Spares left: {len(after.spares)}.", plan.exclude)


def grow(state: RecoveryState, limits: Limits) -> RecoveryState:
    """Makes spares active, up to the number of nodes that the run asks for, and as far as the parallel layout fits."""
    usable = min(limits.nodes, len(state.roster) - len(state.roster) % limits.unit)
    if usable <= len(state.active):
        return state
    return replace(state, active=state.roster[:usable], spares=state.roster[usable:])


def _call_spare(state: RecoveryState, failure: Failure) -> tuple[RecoveryState, Plan]:
    """Swaps one of two disagreeing nodes with a spare, which recomputes the step. The node is not blamed yet."""
    if not state.spares:  # the spare has been lost since the dispute began
        return state, Plan("restart", "Restarting the workers.")
    (node,), (spare, *others) = failure.nodes, state.spares
    active = tuple(spare if name == node else name for name in state.active)
    state = replace(state, active=active, spares=(*others, node), dispute=failure.dispute)
    return state, Plan("restart", f"{spare} takes the place of {node}, to tell which is wrong.")


def _is_repeat(earlier: Failure, failure: Failure) -> bool:
    """Whether `failure` repeats `earlier`.

    Steps may differ by one, since a worker may die just before or just after rank 0 has reported a step.
    """
    return (earlier.kind, earlier.sample) == (failure.kind, failure.sample) and abs(earlier.step - failure.step) < 2


def _restarts_exhausted(restarts: int, failure: Failure, limits: Limits) -> bool:
    is_planned_move = failure.kind in ("paused", "unfit")  # one is allowed even with recovery.max_restarts=0
    return restarts >= max(limits.max_restarts, 1 if is_planned_move else 0)


def _give_up(state: RecoveryState, failure: Failure, why: str) -> tuple[RecoveryState, Plan]:
    return state, Plan("give_up", failure.cause + why, release=state.suspects, traceback=failure.traceback)


def _replace_unfit(state: RecoveryState, failure: Failure, limits: Limits, now: float) -> tuple[RecoveryState, Plan]:
    """Removes lost and unfit nodes from the job, and excludes them from later jobs.

    They are not excluded if many fail at once. Nor is a node that may have failed because of storage, unless it already
    has a strike.
    """
    if failure.is_slow:
        places = tuple((place, node) for place, node in enumerate(state.active) if node in failure.nodes)
        state = replace(state, left_as_slow=state.left_as_slow + places)
    if len(failure.nodes) > max(1, len(state.roster) // 4):  # probably a switch or a power feed, not the nodes
        return _without(state, failure.nodes, limits, exclude=())
    struck = {node for node, when in state.strikes if now - when < _STRIKE_SECONDS}
    blamed = tuple(node for node in failure.nodes if node not in failure.excused or node in struck)
    state = replace(state, strikes=(*state.strikes, *((node, now) for node in failure.excused)))
    return _without(state, failure.nodes, limits, exclude=blamed)


def _weigh_evidence(
    state: RecoveryState, failure: Failure, same: Sequence[Failure], limits: Limits, now: float
) -> tuple[RecoveryState, Plan]:
    """Restarts, and excludes a node that hangs, gives bad values on a replay, or has many more strikes than others."""
    restart = Plan("restart", "Rolling back to replay it." if failure.kind == "anomaly" else "Restarting the workers.")
    if len(failure.nodes) != 1 or failure.kind == "memory" or not limits.blames:
        return state, restart
    (node,) = failure.nodes
    state = replace(state, strikes=(*(s for s in state.strikes if now - s[1] < _STRIKE_SECONDS), (node, now)))
    others = Counter(name for name, _ in state.strikes)
    strikes = others.pop(node)
    stands_out = strikes >= _STRIKES and strikes > 2 * max(others.values(), default=0)
    if not (stands_out or failure.recurred or failure.kind == "hang"):
        return state, restart
    blamed_before = {name for f in same for name in f.nodes if name != node and name in state.suspects}
    # For crashes, one other blamed node is enough, since blaming it already took several strikes.
    if len(blamed_before) >= (1 if failure.kind == "crash" else 2):
        return _give_up(state, failure, f". The same happened on another node, so no node is to blame. {_FIX_IT}")
    state = replace(state, suspects=(*state.suspects, node))
    # One hang may be chance, and with no spare a new job would have to queue. So the node stays for now.
    if failure.kind == "hang" and strikes == 1 and not state.spares:
        return state, replace(restart, exclude=(node,))
    state = replace(state, strikes=tuple(s for s in state.strikes if s[0] != node))
    return _without(state, (node,), limits, exclude=(node,))


_DIVERGED = "The run has probably diverged. Resume with a lower optim.lr, or branch from an earlier checkpoint."
_MISMATCHED = (
    "Resume on other nodes, or with a spare to decide. "
    "If the model cannot repeat a step bit for bit, resume with recovery.replay_share=0."
)
_FIX_IT = "See `keepstep logs`, fix the cause, then `keepstep resume` (with --update-code to take a fix)."
_SKIP_IT = "To go on without that step's update, resume with a higher recovery.max_skipped_batches."
_FIX_STORAGE = "Fix the storage that the traceback names, then `keepstep resume`."


def _alone_in_failing(failure: Failure, same: Sequence[Failure]) -> str | None:
    """The one node, if any, that keeps failing in the same way: no memory, a missing file, or an error in GPU code."""
    count = _STORAGE_ALONE - 1 if failure.kind == "storage" else 1
    places = {f.nodes[0] if f.kind == "memory" and f.nodes else f.where for f in (*same[-count:], failure)}
    return places.pop() if len(same) >= count and len(places) == 1 else None


def _bad_data(state: RecoveryState, failure: Failure, limits: Limits) -> tuple[RecoveryState, Plan] | None:
    """Skips a batch that fails whichever node runs it, and takes back the strike and the restart that it has cost.

    A spike is trained on instead, unless spikes are to be skipped. Returns None if no more batches may be skipped.
    """
    accused = [f.nodes[0] for f in state.failures if f.kind == "anomaly" and len(f.nodes) == 1][-1:]
    strikes = state.strikes[:-1] if [name for name, _ in state.strikes[-1:]] == accused else state.strikes
    state = replace(state, strikes=strikes, failures=_other_than_anomalies(state), suspect_batch=None)
    if failure.spike and not limits.skip_spikes:
        return _accept_spike(state, failure)
    if len(state.skipped) >= limits.max_skipped:
        return None
    return replace(state, skipped=(*state.skipped, failure.sample)), Plan("restart", "Skipping that batch.")


def _other_than_anomalies(state: RecoveryState) -> tuple[Failure, ...]:
    return tuple(failure for failure in state.failures if failure.kind != "anomaly")


def _accept_spike(state: RecoveryState, failure: Failure) -> tuple[RecoveryState, Plan]:
    return replace(state, accepted=(*state.accepted, failure.sample)), Plan("restart", "The run trains on that batch.")


def _without(
    state: RecoveryState, nodes: Collection[str], limits: Limits, exclude: tuple[str, ...]
) -> tuple[RecoveryState, Plan]:
    """Goes on without these nodes. The others keep their ranks, unless there is a gap that no spare fills."""
    leaving = set(nodes)
    spares = [node for node in state.spares if node not in leaving]
    gaps = [node for node in state.active if node in leaving]
    swaps = dict(zip(gaps, spares, strict=False))
    active = tuple(swaps.get(node, node) for node in state.active if node in swaps or node not in leaving)
    usable = len(active) - len(active) % limits.unit
    active, idle = active[:usable], active[usable:]
    state = replace(state, active=active, spares=(*idle, *spares[len(swaps) :]))
    if len(active) < limits.fewest:
        return state, Plan("new_job", "No spare is left. Moving to a new job.", exclude)
    moves = [f"{new} takes the place of {old}." for old, new in swaps.items()]
    if len(swaps) < len(gaps):
        moves.append(f"Going on with {len(active)} of {limits.nodes} nodes.")
    return state, Plan("restart", " ".join(moves) or "Restarting the workers.", exclude)
