"""Saves a snapshot that all ranks have sealed to a lower tier: has the nodes' copiers write it, and commits it.

A shared save is committed by `shared.commit`, which is one rename. A local save counts once each file is on a disk.
"""

import shutil
import time
import traceback
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from keepstep import faults
from keepstep.checkpoint import manifest, shared
from keepstep.checkpoint.manifest import Key, Manifest
from keepstep.protocol import messages
from keepstep.run import storage
from keepstep.run.files import JsonDict
from keepstep.utils import clock
from keepstep.utils.units import show_size
from launch.leader.context import Context
from launch.leader.nodes import NodeLost
from launch.leader.outages import ALONE_SECONDS
from launch.leader.resume import ResumePoint

_REMIND_SECONDS = 60
_RETRY_SECONDS = 2

Copies = list[tuple[str, JsonDict, JsonDict]]  # who copies, the file's part of the manifest, and from where


class _CopyFailed(Exception):
    def __init__(self, text: str, retryable: bool) -> None:
        super().__init__(text)
        self.retryable = retryable


class Saves:
    """One attempt's saves. Each tier has a thread, so neither waits for the other."""

    def __init__(self, context: Context) -> None:
        self._context, self._run, self._nodes, self._record = context, context.run, context.nodes, context.record
        self._retention = context.config.checkpoint.shared
        self._sealed: dict[int, list[messages.SnapshotReady]] = defaultdict(list)
        self._threads = {tier: ThreadPoolExecutor(1) for tier in ("local", "shared")}
        self._reported = dict.fromkeys(self._threads, 0.0)
        self._open = True

    def snapshot_ready(self, message: messages.SnapshotReady) -> None:
        """Starts the saves once all ranks have reported that step."""
        step = message.part["step"]
        self._sealed[step].append(message)
        if len(self._sealed[step]) == message.part["ranks"]:
            copies = [(sealed.node, sealed.part, sealed.place) for sealed in self._sealed.pop(step)]
            for tier in message.tiers:
                self._threads[tier].submit(self._save, tier, copies).add_done_callback(self._check)

    def abandon(self) -> None:
        self._open = False
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    def rescue(self, resume: ResumePoint) -> None:
        """Saves the newest step of the upper tiers, with no worker, if the shared tier lacks it.

        They are lost with the job, so this waits through an outage.
        """
        if resume.listing and resume.step > resume.last_shared:
            began = clock.now()
            while self._save("shared", resume.catalog.one_copy(resume.listing.key)):
                if clock.since(began) > ALONE_SECONDS:
                    return
                time.sleep(_RETRY_SECONDS)

    def _check(self, save: "Future[bool]") -> None:
        """The workers would wait for ever to hear of a save whose thread has raised, so the attempt ends."""
        if not save.cancelled() and (error := save.exception()):
            trace = "".join(traceback.format_exception(error))
            self._nodes.inbox.put(messages.SaveRaised(repr(error), trace, attempt=self._context.attempt))

    def _save(self, tier: str, copies: Copies) -> bool:
        """Copies, commits and reports. Returns whether it has failed in a way that another try may mend."""
        began, error, retryable = time.monotonic(), None, False
        listing = manifest.merge([manifest.from_plain(part) for _, part, _ in copies])
        try:
            (self._save_shared if tier == "shared" else self._save_local)(listing, copies)
        except NodeLost:
            if tier == "shared" or not self._nodes.members.keys() >= set(self._context.recovery.active):
                return False  # that ends the attempt
            error = "the spare that was to hold the replica is lost"
        except _CopyFailed as failure:
            error, retryable = str(failure), failure.retryable
        except OSError as failure:
            error, retryable = storage.reason(failure), True
        if not self._open:
            return False
        seconds, about = time.monotonic() - began, {"tier": tier, "step": listing.step}
        if tier == "shared":
            self._record.update(save_error=error and f"saving step {listing.step}: {error}")
        if error is None:
            self._reported[tier], self._context.saved_at[tier] = 0, began
            self._record.update(checkpoints={tier: listing.step}, copy_seconds={tier: seconds})
            if tier == "shared":
                text = f"Saved step {listing.step} ({show_size(listing.bytes)}, {seconds:.1f} s in the background)."
                self._record.event("checkpoint", text, **about, bytes=listing.bytes, seconds=seconds)
                self._context.committed.set()
                prune(self._context)
        else:
            if time.time() - self._reported[tier] > _REMIND_SECONDS:
                self._reported[tier] = time.time()
                text = f"Step {listing.step} was not saved to the {tier} tier: {error}. The last good checkpoint "
                self._record.event("checkpoint_failed", text + "stays, and saving is retried.", **about, cause=error)
            self._discard(tier, listing.key)
        self._nodes.tell_all(messages.SaveResult(tier, listing.key, error is None, seconds))
        return retryable

    def _save_shared(self, listing: Manifest, copies: Copies) -> None:
        root, attempt = self._run.checkpoints, self._context.attempt
        shared.make_folder(shared.staging(root, (attempt, listing.step)))
        self._copy("shared", copies)
        self._record.make_durable()
        stored, _ = shared.survey(root, self._run.id)  # one that is missed can only make one milestone too many
        line = [earlier for _, earlier in shared.current(stored)]
        milestone = shared.is_milestone(listing.step, line, self._retention.keep_every)
        staged = shared.staging(root, (attempt, listing.step))
        if self._context.config.checkpoint.on_commit and not shared.holds(staged):
            shared.hold(staged)
        faults.point("commit", step=listing.step)
        shared.commit(root, replace(listing, milestone=milestone), attempt)

    def _save_local(self, listing: Manifest, copies: Copies) -> None:
        self._copy("local", copies)
        recovery = self._context.recovery
        spares = [node for node in recovery.spares if node in self._nodes.members]
        order = recovery.active if len(recovery.active) > 1 else (*recovery.active, *spares[:1])
        if distance := len(order) // 2:  # neighbours in the scheduler's order tend to share a rack
            partner, members = {node: order[i - distance] for i, node in enumerate(order)}, self._nodes.members
            if not members.keys() >= set(order):
                raise NodeLost
            replicas = []
            for node, part, _ in copies:
                place = {"node": node, "address": members[node].replicas, "key": listing.key}
                replicas.append((partner[node], part, place | {"rank": part["files"][0]["rank"]}))
            self._copy("local", replicas)
        if self._open:
            self._nodes.tell_all(messages.PruneLocal((0, 0), listing.key, keep=listing.key))

    def _copy(self, tier: str, copies: Copies) -> None:
        orders: dict[str, messages.CopyFiles] = defaultdict(lambda: messages.CopyFiles(tier, self._context.attempt, []))
        for node, part, place in copies:
            orders[node].files.append({"part": part, "place": place})
        for node, result in self._nodes.ask(orders, seconds=None).items():  # the copier has its own deadline
            if result.error:
                raise _CopyFailed(f"{result.error} (on {node})", result.retryable)

    def _discard(self, tier: str, key: Key) -> None:
        if tier == "local":
            self._nodes.tell_all(messages.PruneLocal(key, key, keep=None))
        else:
            with suppress(OSError):  # the next try writes over it, and the next attempt clears it
                shared.remove(shared.staging(self._run.checkpoints, (self._context.attempt, key[1])))


def prune(context: Context) -> None:
    """Call it only once the run has a checkpoint of its own."""
    run = context.run
    try:
        shared.prune(run.checkpoints, run.id, context.config.checkpoint.shared.keep, context.corrupt.keys())
        shutil.rmtree(run.init, ignore_errors=True)  # a branch no longer needs its parent's checkpoint
    except OSError as error:
        context.record.event("warning", f"Old checkpoints could not be pruned: {error}")
