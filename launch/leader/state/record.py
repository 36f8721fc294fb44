"""Writes the run's record: metrics, events, samples and state.json.

A background thread does the writing, and buffers what it cannot write yet. So slow, full or unavailable storage blocks
nothing. Two other nodes keep a copy of the buffered metrics and events, for the next leader.
"""

import json
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from keepstep.launch.config import Rewind
from keepstep.launch.monitoring import goodput
from keepstep.launch.monitoring.event_hook import Hook
from keepstep.launch.records import claims, jobs
from keepstep.protocol import messages
from keepstep.run import files, journal, storage
from keepstep.run.background_file import BackgroundFile
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.utils import clock, threads, units

log = logging.getLogger(__name__)

_BEAT_SECONDS = 2
_CLOSE_SECONDS = 2
_SUSPENDED_SECONDS = 3  # shorter pauses are normal on a busy machine, and are not recorded
_LOSSES = 200
_INCIDENTS = 20
_SPLIT = ("compute_s", "communication_s", "data_s", "checkpoint_s", "free_gib")
_FRESH: JsonDict = {
    "restarts": 0,
    "checkpoints": {},
    "copy_seconds": {},
    "best_step": 0,
    "step_seconds": 0.0,
    "fewest_nodes": 1,
    "spare_jobs": [],
    "script_began": None,  # when a script that has not attached was first started
    "attaches": True,  # see `messages.WorkerError.ends_attaching`
    "uploaded": None,  # the newest step of the remote tier
    # The last step not suspected of silent corruption. Retention keeps a checkpoint at or before it, for a rollback.
    "trusted": 0,
    "last_resume": None,  # see `checkpoints.proof`, for this and the next three
    "last_resume_reason": None,
    "proved": None,
    "ahead": [],
}


class Record:
    """Any thread may add to it: `_changing` guards the state, and `_writing` the files."""

    def __init__(
        self,
        run: RunFolder,
        job: int,
        attempt: int,
        on_event: Sequence[str],
        waiter: storage.Waiter | None = None,
        rewind: Rewind | None = None,
    ) -> None:
        """Raises OSError if the storage is unavailable, and has then started nothing."""
        self._run, self.attempt, self._waiter = run, attempt, waiter or storage.Waiter()
        self._files = {path: journal.Appender(path) for path in (run.metrics, run.events)}
        for path in self._files:
            journal.drop_torn_line(path)
        self._rows = deque(journal.tail(run.metrics), _LOSSES)
        self._first_step = 0  # the run's step while `_rows` is empty
        last_event = max((event["time"] for event in journal.tail(run.events)[-1:]), default=0)
        self._last_written = {"step": self._rows[-1]["time"] if self._rows else 0, "event": last_event}
        self.code_updates = sum(b'"code_updated"' in text for text in journal.Follower(run.events).lines())
        last = files.read_json(run.state)
        self._goodput = goodput.of(run, last)
        self.state: JsonDict = {key: last.get(key, fresh) for key, fresh in _FRESH.items()}
        self.state |= {"job": job, "state": "running", "workers": [], "cause": None, "traceback": None}
        self.state["first_saved"] = last.get("first_saved", self.state["checkpoints"].get("shared"))
        self.state |= {"waiting_for": None, "save_error": None}
        self._pause = clock.last_pause()  # the last pause of this process that has been handled
        self.hook = Hook(on_event, run.path)
        # Called with each row and event, to send a copy to other nodes.
        self.share: Callable[[messages.KeepEntry], None] = lambda _: None
        # An entry's number is (this leader's first attempt, a counter), so the numbers keep rising from leader to
        # leader.
        self._number, self._written = (attempt, 0), (0, 0)
        self._to_print = queue.SimpleQueue[str | None]()
        self._closed, self._stale = False, True
        self._flush_began: float | None = None
        self._wake, self._writing, self._changing = threading.Event(), threading.Lock(), threading.Lock()
        self._wake.set()
        self._printer = threads.restarting(self._keep_printing)
        self._samples = {
            path: BackgroundFile(path, has_rows=True, may_write=self._is_current) for path in (run.ranks, run.nodes)
        }
        if rewind:
            self._go_back(rewind, is_new=last.get("rewind") != vars(rewind))
        threads.restarting(self._keep_writing)

    @property
    def last_step(self) -> int:
        return self._rows[-1]["step"] if self._rows else self._first_step

    @property
    def recent_rows(self) -> list[JsonDict]:
        return list(self._rows)

    @property
    def last_time(self) -> float:
        return self._rows[-1]["time"] if self._rows else time.time()

    @property
    def trained_seconds(self) -> float:
        return self._goodput.seconds["useful"] + self._goodput.seconds["replayed"]

    def losses(self, step: int) -> list[float]:
        """The losses of the latest steps, up to this one."""
        by_step = {row["step"]: row["loss"] for row in self._rows if row["step"] <= step and "loss" in row}
        return [loss for _, loss in sorted(by_step.items())]

    def superseded(self) -> bool:
        # This leader increases `self.attempt` before its own next claim, so compare again after the read.
        attempt = self.attempt
        return claims.superseded(self._run, attempt) and attempt == self.attempt

    @property
    def stalled_seconds(self) -> float:
        """How long the current write has been blocked.

        0 if there is none, or if this leader has written nothing yet.
        """
        began = self._flush_began
        return clock.since(began) if began is not None and self._written > (0, 0) else 0

    def close(self) -> None:
        """Stops all writes to the run folder, except for a call that already hangs on storage."""
        self._closed = True
        if self._writing.acquire(timeout=_CLOSE_SECONDS):
            self._writing.release()
        for file in self._samples.values():
            file.close()
        self._to_print.put(None)
        self._printer.join(_CLOSE_SECONDS)

    def catch_up(self, entries: Sequence[JsonDict]) -> None:
        """Adds the rows and events that other nodes kept for the previous leader, except those already in the files."""
        written = self._last_written
        for entry in entries:
            sort = goodput.sort_of(entry)
            if entry["time"] > written[sort] and sort == "step":
                self.step(entry, None)
            elif entry["time"] > written[sort]:
                self._enter(self._run.events, entry)

    def update(self, **fields: Any) -> None:
        with self._changing:
            for key, value in fields.items():
                self.state[key] = self.state[key] | value if isinstance(value, dict) else value
        self._stale = True
        self._wake.set()

    def event(self, kind: str, text: str, /, **details: Any) -> None:
        self._note_pause()
        self._to_print.put(text)
        log.info("Event %s: %s", kind, text)
        self._enter(self._run.events, event := journal.event(kind, text, **details))
        self.hook.call(event)

    def step(self, row: JsonDict, snapshot: int | None, replicated: int | None = None) -> None:
        self._note_pause()
        with self._changing:
            self.state |= {"best_step": max(row["step"], self.state["best_step"]), "step_seconds": row["seconds"]}
            self.state["snapshot"] = snapshot or self.state.get("snapshot")
            self.state["replicated"] = replicated
        self._enter(self._run.metrics, row)
        self._rows.append(row)

    def times(self, step: int, by_rank: Sequence[Sequence[float]], attempt: int) -> None:
        columns = zip(_SPLIT, zip(*by_rank, strict=True), strict=True)
        rounded = {key: [float(f"{value:.4g}") for value in values] for key, values in columns}
        self._samples[self._run.ranks].add(journal.line({"step": step, "attempt": attempt, **rounded}))

    def sample(self, node: str, values: JsonDict) -> None:
        self._samples[self._run.nodes].add(journal.line({"time": time.time(), "node": node, **values}))

    def flush(self) -> None:
        """Writes all that is buffered, or raises OSError. An error on one file does not keep the others unwritten."""
        self._flush(list(self._files))

    def make_durable(self) -> None:
        """Syncs the metrics. Call it before a commit, so that a checkpoint is never ahead of them."""
        self._flush([self._run.metrics], with_state=False)
        with suppress(FileNotFoundError):  # there has been no step
            files.sync(self._run.metrics)

    def finish(self) -> None:
        """Returns once the metrics, the events and the state are written. It waits only briefly for the samples."""
        self._waiter.retry(f"writing the record in {self._run.path}", self.flush, final=())
        for file in self._samples.values():
            file.wait(_CLOSE_SECONDS)

    def _go_back(self, rewind: Rewind, is_new: bool) -> None:
        """Forgets the steps that a rewind has abandoned, so that they are not reported as lost."""
        self._rows = deque((row for row in self._rows if not rewind.abandons(row["attempt"], row["step"])), _LOSSES)
        self._first_step = rewind.step
        self.state["rewind"] = vars(rewind)
        if is_new:
            self.state |= {"best_step": rewind.step, "checkpoints": {"shared": rewind.step} if rewind.step else {}}
        if is_new and rewind.is_asked:
            self.event(
                "rewound", f"Went back to step {rewind.step}. The steps after it are abandoned.", step=rewind.step
            )

    def _is_current(self) -> bool:
        return not (self._closed or self.superseded())

    def _flush(self, paths: Sequence[Path], with_state: bool = True) -> None:
        errors = []
        with self._writing:
            self._flush_began, number = clock.now(), self._number
            try:
                if not self._is_current():
                    return
                writes: list[Callable[[], None]] = [partial(self._write_lines, path) for path in paths]
                if with_state:
                    writes.append(self._write_state)
                for write in writes:
                    try:
                        write()
                    except OSError as error:
                        errors.append(error)
            finally:
                self._flush_began = None
            if errors:
                raise errors[0]
            if self._run.events in paths:
                self._written = number

    def _write_lines(self, path: Path) -> None:
        if self._files[path].held:
            self._files[path].flush(allowed=lambda: not self._closed)

    def _write_state(self) -> None:
        if self._closed or not (self._stale or time.time() - self.state["time"] > _BEAT_SECONDS):
            return
        with self._changing:
            self._stale, self.state["time"] = False, time.time()
            del self._goodput.incidents[:-_INCIDENTS]
            text = json.dumps(self.state | {"ledger": vars(self._goodput)})
            is_last = self.state["state"] in (*jobs.ENDED, "queued")
        try:
            # Cancel an earlier leader's stalled write: if it completed after this last one, nothing would correct it.
            if is_last:
                files.cancel_replacements(self._run.state)
            files.replace(self._run.state, text, allowed=self._is_current)
        except OSError:
            self._stale = True
            raise

    def _note_pause(self) -> None:
        """Records a suspension of the job, if there has been one.

        Call it before adding any other entry, or goodput would charge the suspended time to that entry.
        """
        with self._changing:
            pause = clock.last_pause()
            is_new, self._pause = pause != self._pause, pause
        if is_new and pause.seconds >= _SUSPENDED_SECONDS:
            self.event(
                "suspended", f"The job was suspended for {units.show_seconds(pause.seconds)}.", seconds=pause.seconds
            )

    def _enter(self, path: Path, entry: JsonDict) -> None:
        with self._changing:
            self._goodput.take(entry)
            self._files[path].add(journal.line(entry))
            self._wake.set()
            self._number = self._number[0], self._number[1] + 1
            self.share(messages.KeepEntry(entry, self._number, self._written))

    def _keep_writing(self) -> None:
        with suppress(storage.Cancelled):  # the leader has resigned
            while not self._closed:
                self._wake.wait(_BEAT_SECONDS / 2)
                self._wake.clear()
                self._note_pause()
                self._waiter.retry(f"writing the record in {self._run.path}", self.flush, final=())

    def _keep_printing(self) -> None:
        """Prints events on a thread of its own: standard output and the run folder can each hang without the other."""
        while (text := self._to_print.get()) is not None:
            with suppress(OSError):  # the text is also in the events file
                print(text, flush=True)
