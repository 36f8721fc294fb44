"""One start of the workers: choose what they load, start them, and follow them to their end."""

import queue
import time
from collections.abc import Sequence

from launch.leader.catalog import NEARNESS, Catalog
from launch.leader.knowledge import Knowledge
from launch.leader.nodes import NodeLost, Nodes
from launch.leader.record import Record
from launch.leader.saves import Saves
from launch.recovery import Failure
from trainer.checkpoint import shared
from trainer.checkpoint.cadence import TIERS
from trainer.checkpoint.manifest import Key, Manifest
from trainer.config import Config
from trainer.errors import Damage
from trainer.folder import RunFolder
from trainer.wire import Message

_GRACE_SECONDS = 0.5  # an exception may be the echo of another worker's death, whose news is on its way


class Attempt:
    def __init__(
        self, run: RunFolder, config: Config, number: int, nodes: Nodes, record: Record, known: Knowledge
    ) -> None:
        self._run, self._config, self._number = run, config, number
        self._nodes, self._record, self._known = nodes, record, known
        self._saves = Saves(run, config.checkpoint.shared, nodes, record, known)
        self._workers: list[Message] = []
        self._loaded: list[Message] = []
        self._device = ""
        self.step = 0  # the last that is finished
        self.done = False

    def run(self) -> Failure | None:
        """With no failure and not `done`, the checkpoint was damaged, and the next attempt takes another."""
        try:
            self._start()
            return self._follow()
        finally:
            self._saves.abandon()
            self._nodes.ask("halt", {node: {} for node in self._known.order})
            for _ in range(self._nodes.inbox.qsize()):  # the workers' last rows
                if (message := self._nodes.inbox.get())["kind"] in ("row", "event", "stop"):
                    self._note(message)

    def _start(self) -> None:
        known, per_node = self._known, self._config.resolved.procs_per_node
        answers = self._nodes.ask("holdings", {node: {} for node in known.order})
        stored = shared.scan(self._run.checkpoints, self._run.id)
        line = shared.current(stored)
        catalog = Catalog({node: answer["holdings"] for node, answer in answers.items()}, line, self._number)
        self._source = source = self._choose(catalog, stored)
        self._on_disk = catalog.newest_on_disk(known.damaged.keys())
        self.step = source.step if source else 0
        last_shared = max((m.step for _, m in line if m.step <= self.step and m.key not in known.damaged), default=0)
        steps = {"memory": self.step, "local": self._on_disk[1] if self._on_disk else 0, "shared": last_shared}
        state, ranks = self._record.state, len(known.order) * per_node
        start = {
            "folder": str(self._run.path),
            "run": self._run.id,
            "attempt": self._number,
            "nodes": len(known.order),
            "ranks": ranks,
            "slot": source and catalog.slot(source.key),
            "last_saves": {t: {"step": steps[t], "age": time.monotonic() - known.saved_at[t]} for t in TIERS},
            "copy_seconds": known.copy_seconds,
            "seconds_run": sum(state["seconds"].values()),
            "restarts": state["restarts"],
        }
        self._catalog, self._peers = catalog, {name: m.replicas for name, m in self._nodes.members.items()}
        for position, node in enumerate(known.order):
            self._nodes.tell(node, "start", **start, first_rank=position * per_node, resuming=bool(source))
        if known.stop_cause:
            self._nodes.tell_all("stop")

    def _choose(self, catalog: Catalog, stored: Sequence[shared.Stored]) -> Manifest | None:
        damaged = self._known.damaged
        source = catalog.newest(damaged.keys())
        for entry in stored:
            if entry.problem and (not source or entry.step >= source.step) and (0, entry.step) not in damaged:
                self._give_up_on((0, entry.step), entry.problem)
        had = self._record.state["checkpoints"].get("shared")
        if not source and (damaged or had):
            found = "; ".join(damaged.values()) or f"step {had} was saved, and {self._run.checkpoints} is now empty"
            raise Damage(
                f"No checkpoint of this run is good: {found}. Put back a good one, or start afresh in a new run.dir."
            )
        return source

    def _follow(self) -> Failure | None:
        error, deadline = None, 0.0
        while not self.done:
            try:
                message = self._nodes.inbox.get(timeout=max(0, deadline - time.monotonic()) if error else None)
            except queue.Empty:
                return error
            kind, who = message["kind"], f"Rank {message.get('rank')} on {message.get('node')}"
            if kind == "lost":
                raise NodeLost(f"the agent on {message['node']} is gone")
            if kind != "stop" and message["attempt"] != self._number:
                continue
            if kind == "died":
                return Failure("died", self.step, f"{who} {message['cause']}")
            if kind == "damaged":
                if not self._source:
                    raise Damage(f"The checkpoint of run.init_from is damaged: {message['cause']}")
                self._give_up_on(self._source.key, message["cause"])
                return None
            if kind == "error" and not error:
                error = Failure("error", self.step, f"{who} raised {message['cause']}", message["traceback"])
                deadline = time.monotonic() + _GRACE_SECONDS
            self._note(message)
        return None

    def _note(self, message: Message) -> None:
        match message["kind"]:
            case "row":
                self.step = message["step"]
                self._record.step(
                    {"step": self.step, "attempt": self._number, "time": message["time"], **message["row"]}
                )
            case "sealed":
                self._saves.sealed(message)
            case "event":
                self._record.event(message["event"], message["text"], **message["details"])
            case "forked":
                self._workers += [{"rank": r, "node": message["node"], "pid": pid} for r, pid in message["workers"]]
                self._record.update(workers=sorted(self._workers, key=lambda worker: worker["rank"]))
            case "store":
                self._device = message["device"]
                self._nodes.tell_all("store", address=message["address"])
            case "need_source" if self._source:
                files = self._catalog.source(self._source.key, message["node"], message["rows"], self._peers)
                self._nodes.tell(message["node"], "source", rank=message["rank"], **files)
            case "loaded":
                self._loaded.append(message)
                if len(self._loaded) == len(self._known.order) * self._config.resolved.procs_per_node:
                    self._announce()
            case "stop" if not self._known.stop_cause:
                self._known.stop_cause = message["cause"]
                self._record.event("stopping", f"Saving and stopping: {message['cause']}.")
                self._nodes.tell_all("stop")
            case "done":
                self.step, self.done = message["step"], True

    def _announce(self) -> None:
        record, step = self._record, self._source.step if self._source else 0
        for problem in sorted({problem for message in self._loaded for problem in message["problems"]}):
            record.event(
                "checkpoint_damaged", f"Took another copy of step {step}: {problem}.", step=step, cause=problem
            )
        about = {"attempt": self._number, "step": step, "ranks": len(self._loaded), "device": self._device}
        where = f"{len(self._loaded)} {self._device.upper()} rank{'s' * (len(self._loaded) > 1)}"
        if self._source:
            far = max((tier for message in self._loaded for tier in message["tiers"]), key=NEARNESS.index)
            replicas = sorted(message["rank"] for message in self._loaded if "replica" in message["tiers"])
            tier = "local" if far == "replica" else far
            note = f" ({len(replicas)} of them from another node's copy)" if replicas else ""
            text = f"Resumed from step {step}, from the {tier} tier, on {where}{note}."
            record.event("resume", text, **about, tier=tier, replica_ranks=replicas)
        else:
            origin = f"from {self._config.run.init_from}" if self._config.run.init_from else "from fresh weights"
            again = " again, since no step had been saved" if record.state["best_step"] else ""
            record.event("start", f"Started {origin} on {where}{again}.", **about)
        for tier, had in record.state["checkpoints"].items():
            if had > step:
                record.event(
                    "checkpoint_lost", f"Step {had} of the {tier} tier is gone or damaged.", tier=tier, step=had
                )
        kept = {tier: min(had, step) for tier, had in record.state["checkpoints"].items()}
        record.update(state="running", checkpoints=kept)
        self._nodes.tell_all("prune", through=[self._number, -1], keep=self._on_disk)

    def _give_up_on(self, key: Key, cause: str) -> None:
        self._known.damaged[key] = cause
        self._record.event("checkpoint_damaged", f"Step {key[1]} is damaged: {cause}.", step=key[1], cause=cause)
