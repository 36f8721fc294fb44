"""Decides how many nodes a job asks for, and which it excludes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from keepstep.launch.config import Launcher
from keepstep.launch.records import exclusions
from keepstep.launch.schedulers.slurm import controller


@dataclass(frozen=True)
class Placement:
    nodes: int
    exclude: tuple[str, ...] = ()
    warning: str | None = None  # names the excluded nodes that the job may get anyway


def choices(
    launcher: Launcher, options: Mapping[str, str], entries: Mapping[str, exclusions.Entry], avoid: Sequence[str]
) -> list[Placement]:
    """The best placement, then fallbacks in case sbatch refuses it. `options` are the user's sbatch options."""
    wanted = launcher.all_nodes
    if not (entries or avoid):
        return [Placement(wanted)]
    rows = controller.node_rows(options.get("clusters"))
    users_own = controller.host_names(options["exclude"]) if options.get("exclude") else []
    return rank(launcher, rows, options.get("partition"), users_own, entries, avoid)


def rank(
    launcher: Launcher,
    rows: Sequence[controller.NodeRow],
    partition: str | None,
    users_own: Collection[str],
    entries: Mapping[str, exclusions.Entry],
    avoid: Sequence[str],
) -> list[Placement]:
    """The pure part of `choices`. `rows` is empty if sinfo has failed, and `users_own` is the user's --exclude."""
    unwanted = list(dict.fromkeys((*avoid, *entries)))
    if rows:  # sbatch refuses names that it does not know
        listed = {row.node for row in rows}
        unwanted = [node for node in unwanted if node in listed]
    by_hand = tuple(node for node in unwanted if node in entries and entries[node].by_hand)
    pool = controller.nodes_of(rows, partition)
    if pool:
        best = _in_pool(launcher, {node: up for node, up in pool.items() if node not in users_own}, entries, avoid)
        if not partition:  # the site may send the job to another partition than the default
            best = replace(best, exclude=(*best.exclude, *(node for node in unwanted if node not in pool)))
        fallbacks = [tuple(node for node in best.exclude if node in by_hand)]
        why = "sbatch refused the job without them"
    else:
        best = Placement(launcher.all_nodes, tuple(unwanted))
        fallbacks = [by_hand, tuple(node for node in unwanted if node in avoid), ()]
        why = "sinfo did not list the partition's nodes, and sbatch refused the whole list"
    found = [best]
    for kept in fallbacks:
        if all(kept != earlier.exclude for earlier in found):
            dropped = ", ".join(node for node in unwanted if node not in kept)
            found.append(Placement(best.nodes, kept, f"The job may get the excluded nodes {dropped}: {why}."))
    return found


def _in_pool(
    launcher: Launcher, pool: Mapping[str, bool], entries: Mapping[str, exclusions.Entry], avoid: Sequence[str]
) -> Placement:
    """The placement within one partition. Asks for fewer spares if the exclusions leave too few nodes."""
    wanted = launcher.all_nodes
    off = exclusions.capped(entries, avoid, pool, launcher.nodes)
    left = sum(pool.values()) - sum(pool[node] for node in off)
    warning = None
    if passed_over := [node for node in entries if node in pool and node not in off]:
        warning = f"The job may get the excluded nodes {', '.join(passed_over)}: too few others are left."
    return Placement(max(launcher.nodes, min(wanted, left)) if off else wanted, tuple(off), warning)
