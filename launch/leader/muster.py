"""A new leader's first work: finding out who is there, and what the last leader knew."""

from dataclasses import dataclass, field, replace

from launch import exclusions, jobs, journal
from launch.leader import checkup, claims
from launch.leader.claims import Claim
from launch.leader.nodes import Nodes
from launch.recovery import Failure, Known
from launch.scheduler import OwnJob
from trainer import files
from trainer.config import Config
from trainer.folder import RunFolder


class Outvoted(Exception):
    """The run belongs to others."""


@dataclass(frozen=True)
class Muster:
    known: Known
    after: int | None = None  # the attempt that the next must follow. None: a new round, which needs no majority.
    failure: Failure | None = None
    tolerated: dict[str, str] = field(default_factory=dict)  # nodes that are used for want of others, and why not


def take_over(run: RunFolder, config: Config, nodes: Nodes, job: int, round_: str, last_leader: str) -> Muster | None:
    """From a leader of the same round. None if that never made a claim."""
    ours = next((c for c in claims.newest_first(run) if (c.job, c.round) == (job, round_)), None)
    if not ours:
        return None
    state = files.read_json(run.state)
    ended = state.get("job") == job and state["state"] in jobs.ENDED
    if ended or ours.action != "restart" or claims.superseded(run, ours.number):
        raise Outvoted
    roster = set(ours.known.roster)
    nodes.wait(lambda joined: roster - {last_leader} <= set(joined), config.node_timeout)
    nodes.wait(roster.issubset, config.node_timeout / 20)
    excluded = exclusions.of_run(run, config)
    return Muster(ours.known, ours.number, tolerated={node: "" for node in roster if node in excluded})


def gather(config: Config, nodes: Nodes, slurm: OwnJob | None) -> tuple[list[str], tuple[str, ...]]:
    """The nodes that have joined a new round, in order, and those that should have."""
    launcher = config.launcher
    expected = slurm.nodes if slurm and launcher.kind == "slurm" else launcher.nodes + launcher.spares
    nodes.wait(lambda joined: len(joined) >= min(expected, launcher.nodes), max(300, 30 * config.node_timeout))
    nodes.wait(lambda joined: len(joined) >= expected, max(30, 6 * config.node_timeout))
    present = nodes.in_order()
    named = slurm.node_names() if slurm and len(present) < expected else ()
    return present, tuple(node for node in named if node not in present)


def new_round(run: RunFolder, config: Config, nodes: Nodes, job: int, slurm: OwnJob | None, blames: bool) -> Muster:
    present, absent = gather(config, nodes, slurm)
    known, failure = _inherit(run, job, next(claims.newest_first(run), Claim()))
    excluded = exclusions.of_run(run, config)
    unfit = checkup.quick(run, config, nodes, present)
    tolerated = {node: f"it is excluded ({excluded[node].evidence})" for node in present if node in excluded}
    if not blames or len(unfit) > max(1, len(present) // 2):  # many at once is no evidence about any
        tolerated, unfit = tolerated | unfit, {}
    unfit = {n: tolerated.pop(n) for n in present if n in excluded and excluded[n].by_hand} | unfit
    order = sorted(present, key=lambda node: (node in unfit, node in tolerated))
    count = config.launcher.nodes
    known = replace(known, active=tuple(order[:count]), spares=tuple(order[count:]))
    if absent or unfit or len(order) < count:
        causes = [f"{node} cannot join: {why}" for node, why in unfit.items()]
        causes += [f"{', '.join(absent[:8]) or 'A node'} never joined"] * bool(absent or len(order) < count)
        failure = Failure("unfit", max(0, known.best_step), "; ".join(causes), (*unfit, *absent))
    return Muster(known, None, failure, tolerated)


def _inherit(run: RunFolder, job: int, last: Claim) -> tuple[Known, Failure | None]:
    """A job that a person launched starts with a clean sheet, but for the skips that the run has trained past."""
    step = files.read_json(run.state).get("best_step", 0)
    if last.job != job and jobs.read(run, job).follows_step is None:
        passed = max((row["samples"] for row in journal.tail(run.metrics)), default=0)
        return Known(skipped=tuple(s for s in last.known.skipped if s < passed), accepted=last.known.accepted), None
    return last.known, Failure(
        "unknown", step, "The last job ended without a word"
    ) if last.action == "restart" else None
