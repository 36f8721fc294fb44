"""Records the workers' routine reports: metrics, events, timings, process ids and memory headroom."""

import math

from keepstep.launch.leader.state.context import Context
from keepstep.protocol import messages
from keepstep.run.files import JsonDict

Routine = (
    messages.StepDone
    | messages.StepAhead
    | messages.Event
    | messages.StepTimes
    | messages.WorkersForked
    | messages.MemoryHeadroom
)


class Reports:
    def __init__(self, context: Context) -> None:
        self._context, self._record = context, context.record
        self._times: dict[int, dict[int, list[float]]] = {}  # by step and rank
        self._workers: list[JsonDict] = []
        self._ahead: list[JsonDict] = []
        self._warnings: set[str] = set()
        self._fewest_nodes = 1
        # True once a hang has been declared. A frozen worker that is woken to dump its stack may still finish its step,
        # which is then marked as late.
        self.is_late = False

    def take(self, report: Routine) -> None:
        match report:
            case messages.StepDone():
                row = report.row()
                if self.is_late:
                    row["late"] = True
                self._record.step(row, report.snapshot, report.replicated)
            case messages.StepAhead():
                self._ahead.append({"step": report.step, "attempt": report.attempt, "fingerprint": report.fingerprint})
                self._record.update(ahead=list(self._ahead))
            case messages.Event() if report.name == "warning":
                if report.text not in self._warnings:  # every rank may send the same warning
                    self._warnings.add(report.text)
                    self._record.event(report.name, report.text, **report.details)
            case messages.Event():
                self._record.event(report.name, report.text, **report.details)
            case messages.StepTimes():
                by_rank = self._times.setdefault(report.step, {})
                by_rank[report.rank] = report.values
                if len(by_rank) == self._context.ranks:
                    del self._times[report.step]
                    self._record.times(report.step, [by_rank[rank] for rank in sorted(by_rank)], self._context.attempt)
            case messages.WorkersForked():
                for rank, pid in enumerate(report.pids, report.rank):
                    self._workers.append({"rank": rank, "node": report.node, "pid": pid})
                if len(self._workers) == self._context.ranks:
                    self._record.update(workers=sorted(self._workers, key=lambda worker: worker["rank"]))
            case messages.MemoryHeadroom():
                self._fewest_nodes = max(self._fewest_nodes, self._nodes_needed(report.bytes))
                if self._fewest_nodes != self._record.state["fewest_nodes"]:
                    self._record.update(fewest_nodes=self._fewest_nodes)

    def _nodes_needed(self, headroom: int) -> int:
        """The fewest nodes that the sharded state would fit on, if each rank had this many bytes to spare."""
        config = self._context.config
        sharded = config.workload.sharded_bytes()
        ranks = sharded / (sharded / self._context.ranks + headroom + 1)
        return math.ceil(ranks / config.resolved.procs_per_node)
