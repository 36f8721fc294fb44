"""Goodput accounting: attributes each second of a run to one cause, and gives each incident its cost.

`GoodputLedger` is a pure fold over the run's jobs, events and steps, in order of time. The leader stores it in
`state.json`, so a reader adds only the newer entries.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from keepstep.launch.records import jobs
from keepstep.run import journal
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder

CAUSES = {
    "useful": "useful steps",
    "replayed": "replayed steps",
    "evaluation": "evaluation",
    "checkpoint": "checkpoint stall",
    "queue": "queue",
    "startup": "start-up",
    "compile": "compile",
    "detection": "detection",
    "restart": "restart",
    "stopped": "stopped",
}
_LOST = ("replayed", "queue", "compile", "detection", "restart")  # the causes that count toward an incident's cost
_LISTED_EVENTS = (
    *("failed", "warning", "node_slow", "spare_lost", "batch_skipped"),
    *("checkpoint_failed", "checkpoint_damaged", "no_room"),
    *("storage_unavailable", "storage_available", "handover", "suspended"),
    *("spare_joined", "grown", "mismatch"),
)
_HOW_DETECTED = {
    "crash": "Its agent saw it at once.",
    "bug": "The worker reported it.",
    "storage": "The worker reported it.",
    "memory": "The worker or its agent reported it.",
    "hang": "No step ended in time.",
    "anomaly": "Each step's loss and gradient are checked.",
    "miscomputed": "Other nodes did the same work.",
    "mismatch": "The same work was done twice.",
    "lost": "Its heartbeat stopped.",
}


@dataclass
class GoodputLedger:
    until: float = 0.0  # `seconds` covers the run up to this time. 0: nothing has happened yet.
    phase: str = "queue"  # the presumed cause of the time after `until`
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))
    best_step: int = 0
    pace: float = 0.0  # the last step's seconds
    # [its seconds, whether it was a new step] for an attempt's first step, kept until the second step shows how much of
    # that was compilation.
    first_step: list[float] = field(default_factory=list)
    recovering: bool = False  # time lost now still counts toward the last incident
    incidents: list[JsonDict] = field(default_factory=list)
    # The time of the newest entry of each sort.
    seen: dict[str, float] = field(default_factory=lambda: {"job": 0, "event": 0, "step": 0})

    @property
    def goodput(self) -> float | None:
        return None if self._runs_without_steps else self.seconds["useful"] / (sum(self.seconds.values()) or 1)

    @property
    def _runs_without_steps(self) -> bool:
        """Whether a script has run and reported no step. How much of its work it repeats is then unknown."""
        return not self.seen["step"] and (self.phase == "script" or self.seconds["useful"] > 0)

    def take(self, entry: JsonDict) -> None:
        """Adds a job, an event or a step's metrics. Entries must come in order of time."""
        sort = sort_of(entry)
        self.until, self.seen[sort] = self.until or entry["time"], entry["time"]
        {"job": self._job, "event": self._event, "step": self._step}[sort](entry)

    def close(self, now: float, dead_since: float | None = None) -> None:
        """Accounts for the time from the last entry to `now`. Only readers call this."""
        if dead_since is not None:
            self._count_failed_step(dead_since)
            self.phase = "stopped"
        elif self.phase == "useful":  # an overdue step no longer counts as useful
            self._advance(min(now, self.until + 2 * self.pace), "useful", then="detection")
        self._advance(now, self.phase)

    def _job(self, job: JsonDict) -> None:
        if job["follows_step"] is None:  # the user launched this job, so no job was running before it
            self.recovering = False
            if self.phase in ("useful", "script", "compile", "restart"):
                done = f"Nothing ran for {show_time(job['time'] - self.until)}, until it was launched again."
                self._incident(
                    {"time": self.until, "cause": "The job ended without recording why", "text": done}, "unknown"
                )
            self._advance(job["time"], "stopped")
        else:
            self._advance(job["time"], self._idle_cause("detection"))
        self.phase = "queue" if job["job"] != "local" else "restart" if self.recovering else "startup"

    def _event(self, event: JsonDict) -> None:
        kind, now = event["kind"], event["time"]
        if kind == "job_started":
            phase = "restart" if self.recovering else "startup"
            self._advance(event["since"], self._idle_cause("detection"), then=phase)
        elif kind == "restart" and event["failure"] in ("paused", "unfit", "disputed"):
            self._advance(now, self._idle_cause("checkpoint"), then="restart")
            self._incident(event, event["failure"])
        elif kind == "restart" or (kind == "new_job" and "cause" in event):
            # A `new_job` event has a cause if the job lost its leader.
            self._incident(event, event.get("failure", "unknown"))
            if unnoticed := event.get("unnoticed"):
                self._count_failed_step(now - unnoticed)
            elif self._is_in_outage():  # a restart can be recorded only once the storage is back
                self._advance(min(now, self.until + self.pace), self._idle_cause("replayed"))
                self._advance(now, self._idle_cause("restart"))
            else:
                self._advance(now, self._idle_cause("replayed"))
            self._advance(now, "detection", then="queue" if self.phase == "queue" else "restart")
        elif kind in ("start", "resume"):
            # A script that turns out to attach has only been starting up.
            self._advance(now, "startup" if self.phase == "script" else self._idle_cause("restart"), then="compile")
            if self.recovering:
                self._last_failure()["steps_lost"] = event["steps_lost"]
        elif kind == "resume_checked":
            self._note_check(event)
        elif kind == "grown":
            self._advance(now, self._idle_cause("checkpoint"), then="restart")
        elif kind == "script_started":
            self._advance(now, self._idle_cause("restart"), then="script")
            self.recovering = False
        elif kind == "new_job":
            self._advance(now, self._idle_cause("checkpoint"), then="queue")
        elif kind == "rewound":  # the steps after a rewind count as new work, and not as replayed
            self.best_step = event["step"]
        elif kind == "suspended":
            self._advance(now - event["seconds"], self.phase)
            self._advance(now, "queue")
        elif kind in jobs.ENDED:
            if kind == "failed":
                self._count_failed_step(now)
            self._advance(now, self._idle_cause("checkpoint"), then="stopped")
        if kind in _LISTED_EVENTS:
            self.incidents.append({"time": now, "kind": kind, "what": event["text"]})

    def _step(self, row: JsonDict) -> None:
        """Accounts for a step. The time by which an attempt's first step exceeds its second counts as compile time."""
        if row.get("late"):  # it ended after a hang was declared, and that event accounts for its time
            return
        new, began = row["step"] > self.best_step, self.until
        for cause in ("evaluation", "checkpoint"):
            self._advance(min(row["time"], self.until + row.get(f"{cause}_s", 0)), cause)
        work, first = max(0, row["time"] - self.until), self.phase == "compile" and bool(began)
        self._advance(row["time"], "useful" if new else "replayed", then="useful")
        if self.first_step and not first:
            excess, was_new = max(0, self.first_step[0] - work), self.first_step[1]
            self._add("useful" if was_new else "replayed", -excess)
            self._add("compile", excess)
        self.pace = work
        self.recovering &= first or not new
        self.first_step, self.best_step = [work, new] if first else [], max(row["step"], self.best_step)

    def _incident(self, event: JsonDict, failure: str) -> None:
        what = event.get("cause", "")
        done = event["text"].removeprefix(f"{what}. ")
        how = _HOW_DETECTED.get(failure, "")
        fields = {"time": event["time"], "kind": failure, "what": f"{what}.", "how": how, "done": done}
        cost = {"seconds": 0.0, "steps_lost": None if self._runs_without_steps else 0}
        self.incidents.append(fields | {"nodes": event.get("nodes", []), **cost})
        self.recovering, self.first_step = True, []

    def _note_check(self, event: JsonDict) -> None:
        """Adds the verdict on a resume to the failure that led to it. After a stop, it is an incident of its own."""
        if self.recovering:
            self._last_failure()["check"] = event["text"]
        elif event["last_resume"] != "unchecked":
            self.incidents.append({"time": event["time"], "kind": event["kind"], "what": event["text"]})

    def _count_failed_step(self, until: float) -> None:
        """Counts at most one step's length as work lost in the failed step, and the rest as detection."""
        self._advance(min(until, self.until + self.pace), self._idle_cause("replayed"))
        self._advance(until, self._idle_cause("detection"))

    def _is_in_outage(self) -> bool:
        news = [incident["kind"] for incident in self.incidents if incident["kind"].startswith("storage_")]
        return news[-1:] == ["storage_unavailable"]

    def _last_failure(self) -> JsonDict:
        return next((incident for incident in reversed(self.incidents) if "seconds" in incident), {"seconds": 0})

    def _idle_cause(self, cause: str) -> str:
        """The cause of time that produced no step: `cause` if the run was training, else the current phase."""
        return cause if self.phase == "useful" else self.phase

    def _advance(self, until: float, cause: str, then: str | None = None) -> None:
        """Attributes the time up to `until` to `cause`. Never moves backward, since nodes' clocks may differ."""
        self._add(cause, max(0, until - self.until))
        self.until, self.phase = max(until, self.until), then or self.phase

    def _add(self, cause: str, seconds: float) -> None:
        if cause == "script":  # a script that reports no steps: its running time is filed as useful
            cause = "useful"
        self.seconds[cause] += seconds
        if self.recovering and cause in _LOST:
            self._last_failure()["seconds"] += seconds


def sort_of(entry: JsonDict) -> str:
    return "job" if "follows_step" in entry else "event" if "kind" in entry else "step"


def entries(run: RunFolder, events: Iterable[JsonDict], rows: Iterable[JsonDict]) -> Iterator[JsonDict]:
    """Merges the run's jobs with these events and metrics, in order of time."""
    launches = (jobs.read(run, number) for number in jobs.numbers(run))
    job_entries = [{"time": job.time, "job": job.kind, "follows_step": job.follows_step} for job in launches]
    return heapq.merge(job_entries, events, rows, key=lambda entry: entry["time"])


def of(run: RunFolder, state: JsonDict) -> GoodputLedger:
    """The up-to-date ledger. If `state` holds none, this reads all of the run's events and metrics."""
    ledger = GoodputLedger(**state.get("ledger", {}))
    files = (journal.Follower(path, from_tail="ledger" in state) for path in (run.events, run.metrics))
    seen = ledger.seen.copy()
    for entry in entries(run, *(file.stream() for file in files)):
        if entry["time"] > seen[sort_of(entry)]:
            ledger.take(entry)
    return ledger


def sentence(incident: JsonDict) -> str:
    """Describes an incident: what failed, how it was detected, what was done, and what it cost."""
    if "seconds" not in incident:
        return str(incident["what"])
    steps = incident["steps_lost"]
    cost = f"It cost {show_time(incident['seconds'])}"
    if steps is None:
        cost = "Its cost is unknown, since the script reports no steps"
    elif steps:
        cost += f", with {steps} {'steps' if steps > 1 else 'step'} taken again"
    return " ".join(
        filter(None, (incident["what"], incident["how"], incident["done"], f"{cost}.", incident.get("check")))
    )


def show_time(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"
