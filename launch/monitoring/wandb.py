"""Uploads a run's record to Weights & Biases, as one W&B run, from any machine that sees the run folder.

W&B's step is not the training step: it counts the rows of `metrics.jsonl` and the score records logged between them. So
it keeps rising when steps are replayed, and the server's count shows where the last upload ended, whichever process
made it.
"""

import json
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

from keepstep.errors import RunError, UserError, warn
from keepstep.launch.monitoring import goodput, status, wandb_id
from keepstep.launch.records import configs, jobs, scores
from keepstep.launch.schedulers import liveness
from keepstep.run import files, journal, storage
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder

_POLL_SECONDS = 2
_RETRIES, _RETRY_SECONDS = 4, 900  # this many retries within this time count as an outage
_INCIDENTS = 50
_ALERTS = {
    "restart": "WARN",
    "node_excluded": "WARN",
    "batch_skipped": "WARN",
    "checkpoint_failed": "WARN",
    "storage_unavailable": "WARN",
    "failed": "ERROR",
}


def sync(run: RunFolder, offline: Path | None = None) -> str:
    """Uploads the record so far, and returns its URL. With `offline`, returns a folder for `wandb sync` instead."""
    if not offline and configs.read(run).wandb.mode == "online" and liveness.live(run):
        raise UserError(f"{run.path} is live with wandb.mode=online, so it uploads by itself. Sync it once it ends.")
    return _upload(run, offline, follow=False)


def follow(folder: str) -> None:
    """Uploads, and sends alerts, until the run ends. The leader runs this in a subprocess."""
    _upload(RunFolder(folder), None, follow=True)


def _upload(run: RunFolder, offline: Path | None, follow: bool) -> str:
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            remote = _open(wandb, run, offline or Path(scratch), bool(offline))
            where = str(Path(remote.dir).parent if offline else remote.url)
            if not (refusal := _failure_of(remote, partial(_send, run, remote, follow))):
                wandb.teardown()
                return where
        except wandb.Error as error:
            wandb.teardown()
            cause = str(error).strip().partition("\n")[0]
            raise RunError(f"W&B: {cause} (`wandb login` sets the key, and WANDB_BASE_URL the server.)") from None
    print(f"keepstep: W&B did not take the rows ({refusal}). `keepstep sync` uploads the rest.", file=sys.stderr)
    os._exit(1)  # on a normal exit, the client would wait for the server


def _failure_of(remote: Any, upload: Callable[[], object]) -> str | None:
    """Runs `upload`, and returns why it failed, from the client's log. The client itself just retries for days."""
    log, retries = journal.Follower(Path(remote.settings.log_internal)), deque[float](maxlen=_RETRIES)
    done, over = ThreadPoolExecutor(1).submit(upload), False
    while not over:
        over = bool(wait([done], 0.5).done)
        for row in log.rows():
            if "retrying" in (text := str(row.get("msg"))):
                retries.append(time.monotonic())
            if "fatal error" in text or (len(retries) == _RETRIES and retries[-1] - retries[0] < _RETRY_SECONDS):
                return f"{text} {row.get('status') or row.get('error') or ''}".partition("\n")[0][:300].strip()
    done.result()
    return None


def _open(wandb: Any, run: RunFolder, folder: Path, offline: bool) -> Any:
    """Opens the W&B run, without sending anything about this machine."""
    config = configs.read(run)
    folder.mkdir(parents=True, exist_ok=True)
    remote = wandb.init(
        id=_id_of(run),
        name=config.wandb.name or run.path.name,
        project=config.wandb.project,
        entity=config.wandb.entity,
        dir=folder,
        mode="offline" if offline else "online",
        resume=None if offline else "allow",
        settings=wandb.Settings(
            console="off", disable_git=True, x_disable_stats=True, x_disable_meta=True, x_save_requirements=False
        ),
    )
    remote.config.update(config.shareable(), allow_val_change=True)
    remote.define_metric("*", step_metric="step")
    return remote


def _id_of(run: RunFolder) -> str:
    try:
        return wandb_id.record(run)
    except OSError as error:  # a folder that is full or read-only can still be uploaded
        warn(f"{run.path / wandb_id.FILE} was not updated ({storage.reason(error)}).")
        return wandb_id.of(run)


class _Rows:
    """Logs rows and scores in an order that is the same in every upload, and skips those that the server has.

    A score may be written at any time. To fix its position, the first upload that finds it stores the number of rows
    that came before it.
    """

    def __init__(self, run: RunFolder, remote: Any) -> None:
        self._run, self._remote, self._file = run, remote, run.logs / "wandb-scores.json"
        self._places: list[int] = files.read_json(self._file).get("rows_before", [])
        self._scores = deque(zip(self._places, scores.read(run), strict=False))
        self._uploaded, self._count, self._rows = remote.step, 0, 0

    def add(self, row: JsonDict) -> None:
        self._add_placed_scores()
        self._log(row)
        self._rows += 1

    def add_new_scores(self) -> None:
        if new := scores.read(self._run, skip=len(self._places)):
            self._places += [self._rows] * len(new)
            self._scores += ((self._rows, record) for record in new)
            if not self._remote.offline:
                files.replace(self._file, json.dumps({"rows_before": self._places}))
        self._add_placed_scores()

    def _add_placed_scores(self) -> None:
        while self._scores and self._scores[0][0] <= self._rows:
            _, record = self._scores.popleft()
            named = {f"score/{name}": value for name, value in record["scores"].items()}
            self._remote.define_metric("scored_step")  # by name, or else the pattern for all metrics would apply
            for name in named:
                self._remote.define_metric(name, step_metric="scored_step")
            self._log(named | {"scored_step": record["step"], "_timestamp": record["time"]})

    def _log(self, row: JsonDict) -> None:
        if self._count >= self._uploaded:
            self._remote.log(row, step=self._count, commit=True)
        self._count += 1


def _send(run: RunFolder, remote: Any, follow: bool) -> None:
    ledger, events, metrics = goodput.GoodputLedger(), journal.Follower(run.events), journal.Follower(run.metrics)
    rows, restarts = _Rows(run, remote), 0
    while True:
        run_status, launched = status.describe(run, live=follow or None), ledger.seen["job"]
        for entry in goodput.entries(run, events.stream(), metrics.stream()):
            if (sort := goodput.sort_of(entry)) == "job" and entry["time"] <= launched:
                continue
            ledger.take(entry)
            if sort == "step":
                logged = {key: value for key, value in entry.items() if value is not None and key != "fingerprint"}
                rows.add(logged | {"goodput": ledger.goodput, "restarts": restarts, "_timestamp": entry["time"]})
            elif sort == "event" and entry.get("failure") != "paused":
                restarts += entry["kind"] == "restart"
                if follow and entry["kind"] in _ALERTS:
                    _alert(run, remote, entry)
        rows.add_new_scores()
        incidents = [
            _dated(incident["time"], goodput.sentence(incident)) for incident in ledger.incidents[-_INCIDENTS:]
        ]
        summary = {
            "state": run_status["state"],
            "goodput": run_status["goodput"],
            "wall_seconds": run_status["seconds"],
        }
        remote.summary.update(summary | {"incidents": incidents})
        if not follow or run_status["state"] in jobs.ENDED:
            remote.finish(int(run_status["state"] == "failed"))
            return
        time.sleep(_POLL_SECONDS)


def _alert(run: RunFolder, remote: Any, event: JsonDict) -> None:
    """Sends an alert, unless it was sent already or the event precedes the last launch by a person."""
    launches = (jobs.read(run, number) for number in reversed(jobs.numbers(run)))
    since, mark = next((job.time for job in launches if job.follows_step is None), 0), run.logs / "wandb-alerts.json"
    if event["time"] > max(since, files.read_json(mark).get("until", 0)):
        title, text = f"{run.path.name[:40]}: {event['kind'].replace('_', ' ')}", _dated(event["time"], event["text"])
        remote.alert(title, text[:4000], _ALERTS[event["kind"]], wait_duration=0)
        files.replace(mark, json.dumps({"until": event["time"]}))


def _dated(when: float, text: str) -> str:
    return f"{time.asctime(time.gmtime(when))} UTC: {text}"
