"""Finds the launcher's settings that are accepted and have no effect, so that `run` and `resume` can warn of them."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

from keepstep.launch.config import LaunchConfig

# For an option of sbatch, the key of `launcher` that would otherwise set it.
_SBATCH_KEYS = {option: option for option in ("partition", "account", "qos", "constraint", "mem")}
_SBATCH_KEYS |= {"mail-user": "mail_user", "mail-type": "mail_type", "cpus-per-task": "cpus_per_node"}


class Rule(NamedTuple):
    """The keys of a group that take effect only on a condition."""

    group: str
    keys: tuple[str, ...]
    needs: str  # the condition, as worded in the warning
    met: bool


def broken(rules: Iterable[Rule], config: LaunchConfig) -> list[str]:
    """A warning for each rule that is not met. A key at its default is never named, and no key is named twice."""
    default = type(config)()
    named: set[str] = set()
    lines = []
    for rule in rules:
        keys = [f"{rule.group}.{key}" for key in rule.keys]
        keys = [key for key in keys if key not in named and _value(config, key) != _value(default, key)]
        if keys and not rule.met:
            named.update(keys)
            verb = "has" if len(keys) == 1 else "have"
            lines.append(f"{', '.join(keys)} {verb} no effect without {rule.needs}.")
    return lines


def launcher_rules(config: LaunchConfig) -> Iterator[Rule]:
    launcher = config.launcher
    submits, cluster = launcher.kind == "slurm", launcher.kind != "local"
    has_pods = launcher.kind == "kubernetes"
    in_script = ("account", "qos", "mail_user", "mail_type", "setup", "sbatch", "srun", "replenish")
    yield Rule("launcher", in_script, "launcher=slurm", submits)
    yield Rule("launcher", ("share_gpus",), "launcher=local", not cluster)
    yield Rule("launcher", ("cpus_per_node", "mem"), "launcher=slurm or launcher=kubernetes", submits or has_pods)
    yield Rule("launcher", ("image", "namespace", "queue", "pod"), "launcher=kubernetes", has_pods)
    # Under launcher=manual these still describe the user's own job.
    of_job = ("interface", "partition", "constraint", "time", "lead_time", "python")
    yield Rule("launcher", of_job, "launcher=slurm or launcher=manual", cluster)
    yield Rule("launcher", ("partition", "constraint", "time"), "launcher=slurm or launcher=manual", not has_pods)
    needs = "launcher=slurm or launcher=manual (launcher.procs_per_node limits a local run)"
    on_those_gpus = config.train.device != "cpu" and launcher.gpus == config.resolved.procs_per_node
    yield Rule("launcher", ("gpus_per_node",), needs, cluster or on_those_gpus)
    yield Rule("checkpoint", ("on_commit_timeout",), "checkpoint.on_commit", bool(config.checkpoint.on_commit))
    yield Rule("checkpoint.remote", ("every", "keep"), "checkpoint.remote.url", bool(config.checkpoint.remote.url))
    peer, has_peer = config.checkpoint.peer, launcher.all_nodes > 1
    if peer.every != "never":
        yield Rule("checkpoint.peer", ("every", "network_share"), "a second node or a spare", has_peer)
        needs = "a checkpoint.memory.every other than never"
        yield Rule("checkpoint.peer", ("every", "network_share"), needs, config.checkpoint.replicates)
    yield Rule("checkpoint.peer", ("network_share",), "checkpoint.peer.every=auto", peer.every == "auto")
    yield Rule("launcher", ("min_nodes",), "a higher launcher.nodes", launcher.min_nodes != launcher.nodes)
    for option in launcher.sbatch:
        if key := _SBATCH_KEYS.get(option.replace("_", "-")):
            yield Rule("launcher", (key,), f"leaving out launcher.sbatch.{option}, which overrides it", False)


def _value(config: LaunchConfig, key: str) -> object:
    return reduce(getattr, key.split("."), config)
