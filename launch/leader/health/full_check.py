"""The job of `keepstep check`: the usual test of each node, and then of the network and of each checkpoint tier."""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence

from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.health import worker_tests
from keepstep.launch.leader.health.node_test import SLOW_SHARE, Finding, NodeTest
from keepstep.launch.leader.state.nodes import ANSWER_SECONDS, Nodes
from keepstep.protocol import messages
from keepstep.run import files
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.utils.units import show_size

Pair = tuple[str, str]


def run(run: RunFolder, config: LaunchConfig, nodes: Nodes, names: Sequence[str], absent: Sequence[str]) -> None:
    findings = [Finding(node, "agent", False, "it never joined") for node in absent]
    test = NodeTest(config, nodes, "job_start")
    test.run(names)
    findings += test.findings
    slow_share = SLOW_SHARE[test.device]

    def measure(pairs: Sequence[Pair]) -> list[float]:
        results = worker_tests.run(config, nodes, "all_reduce", pairs, ANSWER_SECONDS)
        return [min(r["bytes_per_s"] if r.get("right") else 0 for n in pair for r in results[n]) for pair in pairs]

    speeds = bandwidths(names, measure, slow_share)
    for node, speed in speeds.items():
        passed = speed > slow_share * statistics.median_high(speeds.values())
        figure = f"{show_size(speed)}/s with its best partner" if speed else "it failed with each partner"
        findings.append(Finding(node, "all-reduce", passed, figure, speed))
    findings += _storage(config, nodes, names)
    if url := config.checkpoint.remote.url:
        replies = nodes.poll(names, messages.MeasureTier("remote"))
        for node in names:
            error = replies[node].figures.get("error") if node in replies else "no answer"
            findings.append(Finding(node, "remote tier", not error, error or f"it can write to {url}"))
    files.replace(run.path / "check.json", json.dumps(findings))


def bandwidths(
    names: Sequence[str], measure: Callable[[Sequence[Pair]], Sequence[float]], slow: float
) -> dict[str, float]:
    """Each node's best all-reduce bandwidth over several partners.

    A bad node is slow with every partner, and a good node only with a bad partner. So each node is paired with both its
    neighbours in a ring, and a node that is slow with both is then paired with a fast node.
    """
    best = dict.fromkeys(names if len(names) > 1 else (), 0.0)

    def run_rounds(pairs: list[Pair]) -> None:
        while pairs:
            busy: set[str] = set()
            now, later = list[Pair](), list[Pair]()
            for pair in pairs:
                (now if busy.isdisjoint(pair) else later).append(pair)
                busy.update(now[-1])
            for pair, speed in zip(now, measure(now), strict=True):
                best.update({node: max(best[node], speed) for node in pair})
            pairs = later

    if best:
        run_rounds([(names[i - 1], names[i]) for i in range(1 if len(names) == 2 else 0, len(names))])
        good = [
            node for node in sorted(best, key=best.__getitem__, reverse=True) if best[node] > slow * max(best.values())
        ]
        run_rounds([(node, good[i % len(good)]) for i, node in enumerate(best.keys() - good) if good])
    return best


def _storage(config: LaunchConfig, nodes: Nodes, names: Sequence[str]) -> Iterator[Finding]:
    whole = config.workload.checkpoint_bytes()
    share = whole // config.launcher.nodes
    needs = {
        "memory": 2 * share,
        "local": 2 * min(2, len(names)) * share,
        "shared": (config.checkpoint.shared.keep + 1) * whole,
    }
    for tier, need in needs.items():
        if tier == "shared" or getattr(config.checkpoint, tier).every != "never":
            replies = nodes.poll(names, messages.MeasureTier(tier))
            for node in names:
                found: JsonDict = replies[node].figures if node in replies else {"error": "no answer"}
                figure = found.get("error") or (
                    f"writes {show_size(found['write'])}/s, reads {show_size(found['read'])}/s, "
                    f"{show_size(found['free'])} free, needs {show_size(need)}"
                )
                yield Finding(node, f"{tier} tier", found.get("free", -1) >= need, figure, found.get("write", 0))
