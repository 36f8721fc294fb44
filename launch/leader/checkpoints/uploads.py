"""Has the nodes upload shared checkpoints to the remote tier. A thread of the leader coordinates this.

The nodes read the committed files, and not the snapshots in memory. So a slow or unreachable bucket blocks neither a
step nor a save.
"""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from keepstep.checkpoint.manifest import File, Manifest
from keepstep.errors import CorruptCheckpointError, UserError
from keepstep.launch.leader.state.context import Context
from keepstep.launch.leader.state.nodes import NodeLost
from keepstep.launch.remote.store import folder_of
from keepstep.launch.remote.upload import Uploader
from keepstep.protocol import messages
from keepstep.run import storage
from keepstep.utils import clock, threads, units

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 300  # how long the end of a run waits for a bucket that keeps failing
_LOOK_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 30
_REMIND_SECONDS = 600
_RECORDS_SECONDS = 120


class Uploads:
    def __init__(self, context: Context) -> None:
        self._context, self._record = context, context.record
        self._url = str(context.config.checkpoint.remote.url)
        self._every = units.every(context.config.checkpoint.remote.every)
        self._closed, self._ending = threading.Event(), threading.Event()
        self._uploader: Uploader | None = None
        self._began_at = clock.now()  # when the last successful upload began
        self._settled: object = None  # the value of `_news()` when nothing was last left to upload
        self._damaged: set[Path] = set()
        # The earlier steps that are still due at the job's end, once the newest is uploaded.
        self._backlog: list[int] = []
        self._failures = 0  # in a row
        self._problem = ""
        self._reported_at = -math.inf
        threads.restarting(self._work)

    def finish(self, patience: float, is_hurried: Callable[[], bool]) -> bool:
        """Uploads the newest checkpoint. Warns and returns False once that has failed for `patience` seconds.

        It then uploads the earlier ones that are due, unless the job `is_hurried`.
        """
        self._ending.set()
        failing_since, failures = clock.now(), self._failures
        while self._settled != self._news():
            if self._backlog and is_hurried():
                text = f"{self._url} lacks the earlier steps {', '.join(map(str, self._backlog))}."
                self._record.event("warning", f"{text} The next job, or `keepstep resume`, uploads them.")
                break
            if not self._failures:
                failing_since, failures = clock.now(), 0
            has_failed_again = self._failures > failures and clock.since(failing_since) >= patience
            if has_failed_again or self._closed.wait(_LOOK_SECONDS):
                text = f"{self._url} may lack the newest checkpoint ({self._problem})."
                self._record.event("warning", f"{text} The next job, or `keepstep resume`, uploads it.")
                return False
        return True

    def renew_records(self) -> None:
        """Uploads the run's records again, so that they include its end. Call it after the end is recorded."""
        if self._uploader and self._settled == self._news():
            try:
                storage.within(_RECORDS_SECONDS, self._uploader.renew_records)
            except (OSError, UserError) as error:
                log.warning("The records in %s lack the end of this job: %s", self._url, storage.reason(error))

    def close(self) -> None:
        self._closed.set()

    def _news(self) -> object:
        """A value that changes whenever an upload may have become due."""
        state, seconds = self._record.state, self._every.seconds
        last_save = state["checkpoints"].get("shared"), self._context.saved_at["shared"]
        is_time = bool(seconds) and clock.since(self._began_at) >= seconds
        return last_save, state["restarts"], is_time, self._ending.is_set()

    def _work(self) -> None:
        while not self._closed.wait(min(_LOOK_SECONDS * 2 ** min(self._failures, 8), self._longest_pause())):
            if (news := self._news()) == self._settled:
                continue
            try:
                if not self._upload_next():
                    self._settled = news
                self._failures, self._reported_at = 0, -math.inf
            except NodeLost:  # another node uploads its files on the next try
                pass
            except UserError as error:
                self._problem = str(error).rstrip(".")
                self._record.event("warning", f"This job uploads no more: {self._problem}.")
                self._closed.set()
            except OSError as error:
                self._note_failure(storage.reason(error))
            except Exception as bug:  # `finish` must not wait for ever
                self._note_failure(repr(bug))
                raise

    def _longest_pause(self) -> float:
        return 2 if self._ending.is_set() else _LONGEST_PAUSE_SECONDS

    def _upload_next(self) -> bool:
        """Uploads one checkpoint, and prunes. Returns False if none was due."""
        uploader = self._uploader = self._uploader or Uploader(self._context.run, self._context.config)
        uploader.require_ownership()
        is_ending = self._ending.is_set()
        due = uploader.due(self._every, clock.since(self._began_at), wants_newest=is_ending)
        steps = [manifest.step for _, manifest in due]
        self._backlog = steps if is_ending and self._record.state["checkpoints"].get("shared") not in steps else []
        for path, manifest in due:
            if folder_of(manifest) not in self._damaged:
                self._upload(uploader, path, manifest)
                break
        if not self._closed.is_set():
            uploader.prune()
            self._record.update(uploaded=max((manifest.step for _, manifest in uploader.remote()), default=None))
        return any(folder_of(manifest) not in self._damaged for _, manifest in due)

    def _upload(self, uploader: Uploader, path: Path, manifest: Manifest) -> None:
        began = clock.now()
        self._context.uploading.add(path)
        try:
            if not uploader.upload(path, manifest, partial(self._send, path, manifest)):
                return
        except CorruptCheckpointError as error:
            self._damaged.add(folder_of(manifest))
            if storage.exists(path):  # otherwise the checkpoint was only pruned meanwhile
                text = f"Step {manifest.step} is not uploaded: {error}."
                self._record.event("checkpoint_damaged", text, step=manifest.step, cause=str(error))
            return
        finally:
            self._context.uploading.discard(path)
        self._began_at, seconds = began, clock.since(began)
        self._record.update(copy_seconds={"remote": seconds})
        text = f"Uploaded step {manifest.step} ({units.show_size(manifest.bytes)}, {seconds:.1f} s in the background)."
        details = {"step": manifest.step, "url": f"{self._url}/{folder_of(manifest)}", "bytes": manifest.bytes}
        self._record.event("checkpoint_uploaded", text, **details, seconds=seconds)

    def _send(self, path: Path, manifest: Manifest, files: list[File]) -> None:
        node_of = self._assignment(manifest.ranks)
        orders: dict[str, messages.CopyFiles] = defaultdict(
            lambda: messages.CopyFiles("remote", self._context.claim, [])
        )
        for file in files:
            part, place = replace(manifest, files=(file,), loop={}).plain(), {"path": str(path / file.name)}
            item = {"part": part, "place": place, "url": self._url, "name": f"{folder_of(manifest)}/{file.name}"}
            orders[node_of(file.rank)].files.append(item)
        for node, result in self._context.nodes.ask(orders, seconds=None).items():  # the copier has its own deadline
            if result.error:
                raise (OSError if result.retryable else CorruptCheckpointError)(f"{result.error} (on {node})")
        if self._closed.is_set():  # the next leader commits it
            raise NodeLost

    def _assignment(self, ranks: int) -> Callable[[int], str]:
        """Maps each rank to the node that uploads its file, which is normally the rank's own node.

        After a failure, or with no workers, the files are spread over the connected nodes, with a shift on each retry.
        """
        present = self._context.nodes.in_order()
        if not present:
            raise NodeLost
        own = {worker["rank"]: worker["node"] for worker in self._record.state["workers"]}
        if len(own) == ranks and set(own.values()) <= set(present) and not self._failures:
            return own.__getitem__
        return lambda rank: present[(rank * len(present) // ranks + self._failures) % len(present)]

    def _note_failure(self, problem: str) -> None:
        self._problem, self._failures = problem, self._failures + 1
        log.info("An upload has failed: %s", problem)
        if clock.since(self._reported_at) > _REMIND_SECONDS and not self._closed.is_set():
            self._reported_at = clock.now()
            text = f"The remote tier is unavailable: {problem}. Training goes on, and uploads are retried."
            self._record.event("checkpoint_failed", text, tier="remote", cause=problem)
