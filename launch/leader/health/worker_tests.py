"""Runs a test on new workers of some idle nodes, and collects their results."""

import queue
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.state.nodes import ANSWER_SECONDS, Nodes
from keepstep.protocol import messages
from keepstep.run.files import JsonDict
from keepstep.utils import clock

_STOPPED_SECONDS = 30  # a worker that a signal has stopped for so long will give no answer


def run(
    config: LaunchConfig,
    nodes: Nodes,
    test: Literal["product", "all_reduce"],
    groups: Sequence[Sequence[str]],
    seconds: float,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> Mapping[str, list[JsonDict]]:
    """Runs the test on each group's workers, as a process group of their own. A worker that fails gives a `cause`."""
    per_node, number = config.resolved.procs_per_node, -time.monotonic_ns()  # no attempt has this number
    group_of = {node: group for group in groups for node in group}
    with nodes.test_inbox(number) as inbox:
        for node, group in group_of.items():
            nodes.tell(node, messages.StartCheck(number, len(group) * per_node, group.index(node) * per_node, test))
        results = _collect(nodes, inbox, group_of, per_node, seconds, is_cancelled)
    nodes.poll(group_of, messages.Halt())
    return {node: results[node] + [{"cause": "no answer"}] * (per_node - len(results[node])) for node in group_of}


def _collect(
    nodes: Nodes,
    inbox: queue.SimpleQueue[messages.Report],
    group_of: Mapping[str, Sequence[str]],
    per_node: int,
    seconds: float,
    is_cancelled: Callable[[], bool],
) -> defaultdict[str, list[JsonDict]]:
    results: defaultdict[str, list[JsonDict]] = defaultdict(list)
    waiting, began = set(group_of), clock.now()
    while waiting and clock.since(began) < seconds and not is_cancelled():
        try:
            message = inbox.get(timeout=0.1)
        except queue.Empty:
            waiting &= nodes.members.keys()
            continue
        node = message.node
        match message:
            case messages.StoreOpened():
                for partner in group_of[node]:
                    nodes.tell(partner, messages.StoreAddress(message.address))
            case messages.WorkerStopped() if message.seconds > _STOPPED_SECONDS:
                waiting -= set(group_of[node])
            case messages.WorkerDied() | messages.WorkerError():
                results[node].append({"cause": message.cause})
                waiting -= set(group_of[node])
            case messages.CheckDone():
                results[node].append(message.result)
                if len(results[node]) == per_node:
                    waiting.discard(node)
        if results and len(waiting) < len(group_of) / 2:  # most have answered, so the rest need no time for imports
            seconds = min(seconds, clock.since(began) + ANSWER_SECONDS)
    return results
