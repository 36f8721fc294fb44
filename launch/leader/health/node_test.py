"""The test of idle nodes: each agent reads its GPUs' driver, and then new workers multiply two matrices."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from keepstep.launch.config import LaunchConfig
from keepstep.launch.leader.health import worker_tests
from keepstep.launch.leader.state.nodes import ANSWER_SECONDS, Nodes
from keepstep.launch.recovery import diagnosis
from keepstep.protocol import messages
from keepstep.run.files import JsonDict

# A node is slow at or below this share of the median speed. CPUs get more slack, since cores are often shared.
SLOW_SHARE = {"cuda": 0.6, "cpu": 0.25}
_PAUSES = (0, 1, 2, 4)  # seconds to wait before each new timing of a node that has been slow so far
_IMPORT_SECONDS = 1200  # the timeout of a node's first test, which waits for torch to be imported

# When the nodes are tested. That decides what counts against a node:
# - job_start: any fault. All nodes are idle and can be compared, so also being slow or having a link down.
# - joining: any fault.
# - retest: a wrong product, or a fault in the driver that most of the tested nodes do not share.
Occasion = Literal["job_start", "joining", "retest"]


class Finding(NamedTuple):
    node: str
    test: str
    passed: bool
    figure: str
    rate: float = 0  # operations or bytes a second


class NodeTest:
    """Tests the health and the matmuls of nodes. With `needs_gpus`, a node fails if torch finds no GPU on it."""

    def __init__(self, config: LaunchConfig, nodes: Nodes, occasion: Occasion, needs_gpus: bool = False) -> None:
        self._config, self._nodes = config, nodes
        self._occasion, self._needs_gpus = occasion, needs_gpus
        self.findings: list[Finding] = []
        self.device = "cpu"  # where the matrices were multiplied

    @property
    def faults(self) -> dict[str, str]:
        """Each node that has failed so far, with the first reason."""
        faults: dict[str, str] = {}
        for finding in self.findings:
            if not finding.passed:
                faults.setdefault(finding.node, f"{finding.test}: {finding.figure}")
        return faults

    def run(self, names: Sequence[str]) -> dict[str, str]:
        """Returns the `faults`."""
        self.check_drivers(names)
        self.check_product(names)
        return self.faults

    def check_drivers(self, names: Sequence[str]) -> dict[str, messages.GpuHealth]:
        """Returns the readings of the nodes that have answered."""
        healths = self._nodes.poll(names, messages.CheckGpus())
        links_down, own_faults = diagnosis.links_down(healths), diagnosis.own_faults(healths)
        for node, health in healths.items():
            problems = health.problems
            if self._occasion == "job_start":
                problems = problems + health.slowdowns + links_down[node]
            elif self._occasion == "retest" and node not in own_faults:
                problems = []
            healthy = f"{health.gpus} GPUs are healthy" if health.gpus else "no GPU in use"
            self.findings.append(Finding(node, "GPU health", not problems, "; ".join(problems) or healthy))
        return healths

    def check_product(self, names: Sequence[str], is_cancelled: Callable[[], bool] = lambda: False) -> None:
        def measure(some: Sequence[str], seconds: float) -> Mapping[str, list[JsonDict]]:
            groups = [(node,) for node in some]
            by_node = worker_tests.run(self._config, self._nodes, "product", groups, seconds, is_cancelled)
            return {node: [self._require_gpu(result) for result in results] for node, results in by_node.items()}

        judges_speed = self._occasion == "job_start"
        # Skip nodes with a known fault, on which the matmul might hang, unless their speed is needed for the median.
        if not judges_speed:
            faults = self.faults
            names = [node for node in names if node not in faults]
        if names:
            timeout = ANSWER_SECONDS if self._occasion == "retest" else _IMPORT_SECONDS
            self.device, findings = judge_products(names, measure, timeout, judges_speed)
            self.findings += findings

    def _require_gpu(self, result: JsonDict) -> JsonDict:
        lacks_gpu = self._needs_gpus and result.get("device") == "cpu"
        return {"cause": "torch finds no GPU"} if lacks_gpu else result


def judge_products(
    names: Sequence[str],
    measure: Callable[[Sequence[str], float], Mapping[str, Sequence[JsonDict]]],
    first_timeout: float,
    judges_speed: bool,
) -> tuple[str, list[Finding]]:
    """Judges the nodes by a matrix product. Returns the device's type, and each node's result.

    A timing lasts only milliseconds, so a slow node is timed again, and its best timing counts. A wrong answer fails
    the node at once. `measure` takes the nodes to time, and a timeout in seconds.
    """
    timings, wrong, device = {node: list[float]() for node in names}, dict[str, str](), "cpu"
    slow = names
    while to_time := [node for node in slow if node not in wrong and len(timings[node]) < len(_PAUSES)]:
        turn = min(len(timings[node]) for node in to_time)
        time.sleep(_PAUSES[turn])
        for node, results in measure(to_time, ANSWER_SECONDS if turn else first_timeout).items():
            timings[node].append(min(result.get("flops", 0) for result in results))
            device = max(device, *(result.get("device", "cpu") for result in results))
            if causes := [result.get("cause", "a wrong answer") for result in results if not result.get("right")]:
                wrong[node] = causes[0]
        speeds = {node: max(rates) for node, rates in timings.items()}
        median = statistics.median_high(speeds.values()) or 1
        slow = [node for node in names if judges_speed and speeds[node] <= SLOW_SHARE[device] * median]
    figures = {
        node: f"{speed / 1e9:,.0f} GFLOP/s, {speed / median:.0%} of the median" for node, speed in speeds.items()
    }
    return device, [
        Finding(node, "matrix product", node not in wrong and node not in slow, figure, speeds[node])
        for node, figure in (figures | wrong).items()
    ]
