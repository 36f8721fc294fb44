"""Saves a snapshot to the local or shared tier, once all ranks have finished writing it to host memory.

The nodes' copier processes write the files. A shared save is then committed by `shared.commit`, which is one rename. A
local save counts once each file is on a disk.
"""

import shutil
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from keepstep import faults
from keepstep.checkpoint import manifest as manifests
from keepstep.checkpoint import shared
from keepstep.checkpoint.copies import remote
from keepstep.checkpoint.manifest import Key, Manifest
from keepstep.launch.leader.checkpoints.resume import ResumePoint
from keepstep.launch.leader.state.context import Context
from keepstep.launch.leader.state.nodes import NodeLost
from keepstep.launch.leader.state.outages import ALONE_SECONDS
from keepstep.launch.recovery.policy import RecoveryState
from keepstep.protocol import messages
from keepstep.run import storage
from keepstep.run.files import JsonDict
from keepstep.utils import clock
from keepstep.utils.units import show_size

_REMIND_SECONDS = 60
_RETRY_SECONDS = 2

# For each file: the node that copies it, its part of the manifest, and its source.
Copies = list[tuple[str, JsonDict, JsonDict]]


class _CopyFailed(Exception):
    def __init__(self, text: str, retryable: bool) -> None:
        super().__init__(text)
        self.retryable = retryable


class Saves:
    """One attempt's saves. Each tier has a thread, so neither waits for the other."""

    def __init__(self, context: Context, roster: Callable[[], RecoveryState] | None = None) -> None:
        """`roster` returns the current recovery state. Pass it if the spares may change during the attempt."""
        self._roster = roster or (lambda: context.recovery)
        self._context, self._run, self._nodes, self._record = context, context.run, context.nodes, context.record
        self._retention = context.config.checkpoint.shared
        self._sealed: dict[tuple[str, int], dict[int, messages.SnapshotReady]] = defaultdict(dict)  # by tier and step
        self._threads = {tier: ThreadPoolExecutor(1) for tier in ("local", "shared")}
        self._reported = dict.fromkeys(self._threads, 0.0)
        self._stood_in_for: set[str] = set()
        self._milestones: dict[str, shared.Stored] = {}  # see `shared.survey`
        self._open = self._prunes = True

    def snapshot_ready(self, message: messages.SnapshotReady) -> None:
        """Starts the saves once all ranks have reported that step."""
        for tier in message.tiers:
            key = tier, message.part["step"]
            self._sealed[key][message.part["files"][0]["rank"]] = message
            if len(self._sealed[key]) == message.part["ranks"]:
                copies = [(sealed.node, sealed.part, sealed.place) for sealed in self._sealed.pop(key).values()]
                self._threads[tier].submit(self._save, tier, copies).add_done_callback(self._check)

    def abandon(self) -> None:
        self._open = False
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    def rescue(self, resume: ResumePoint) -> None:
        """Copies the newest step from the nodes' memory or disks to the shared tier, if it is not there yet.

        This needs no workers. The nodes' copies are lost when the job ends, so it waits through a storage outage, for
        up to `ALONE_SECONDS`.
        """
        # After a divergence, the older step is kept too, so that the next resume can be checked again.
        self._prunes = self._record.state["last_resume"] != "diverged"
        older = [] if self._prunes or resume.manifest == resume.to_keep else [resume.manifest]
        began = clock.now()
        for manifest in filter(None, [*older, resume.to_keep]):
            if not resume.is_in_shared_tier(manifest.step):
                while self._save("shared", resume.catalog.one_copy(manifest.key)):
                    if clock.since(began) > ALONE_SECONDS:
                        return
                    time.sleep(_RETRY_SECONDS)

    def _check(self, save: "Future[bool]") -> None:
        """Ends the attempt if a save's thread has raised. Otherwise the workers would wait forever for its result."""
        if not save.cancelled() and (error := save.exception()):
            trace = "".join(traceback.format_exception(error))
            self._nodes.inbox.put(messages.SaveRaised(repr(error), trace, attempt=self._context.attempt))

    def _save(self, tier: str, copies: Copies) -> bool:
        """Copies, commits and reports one save. Returns True if it failed and a retry may succeed."""
        began, error, retryable = time.monotonic(), None, False
        manifest = manifests.merge([manifests.from_plain(part) for _, part, _ in copies])
        try:
            (self._save_shared if tier == "shared" else self._save_local)(manifest, copies)
        except NodeLost:
            if not self._nodes.members.keys() >= set(self._context.recovery.active):
                return False  # losing an active node ends the attempt anyway
            error = "the spare that was to hold the replica is lost"
        except _CopyFailed as failure:
            error, retryable = str(failure), failure.retryable
        except OSError as failure:
            error, retryable = storage.reason(failure), True
        if not self._open:
            return False
        seconds, details = time.monotonic() - began, {"tier": tier, "step": manifest.step}
        if tier == "shared":
            self._record.update(save_error=error and f"saving step {manifest.step}: {error}")
        if error is None:
            self._reported[tier], self._context.saved_at[tier] = 0, began
            self._record.update(checkpoints={tier: manifest.step}, copy_seconds={tier: seconds})
            if tier == "shared":
                if self._record.state["first_saved"] is None:
                    self._record.update(first_saved=manifest.step)
                self._record.update(trusted=manifest.trusted_step)
                text = f"Saved step {manifest.step} ({show_size(manifest.bytes)}, {seconds:.1f} s in the background)."
                self._record.event("checkpoint", text, **details, bytes=manifest.bytes, seconds=seconds)
                self._context.committed.set()
                if self._prunes:
                    prune(self._context, self._milestones)
                if manifest.final or self._record.state["first_saved"] <= manifest.trusted_step:
                    # A branched run no longer needs its copy of the parent's checkpoint.
                    shutil.rmtree(self._run.init, ignore_errors=True)
        else:
            if time.time() - self._reported[tier] > _REMIND_SECONDS:
                self._reported[tier] = time.time()
                text = f"Step {manifest.step} was not saved to the {tier} tier: {error}. The last good checkpoint "
                self._record.event("checkpoint_failed", text + "stays, and saving is retried.", **details, cause=error)
            self._discard(tier, manifest.key)
        self._nodes.tell_all(messages.SaveResult(tier, manifest.key, error is None, seconds))
        return retryable

    def _save_shared(self, manifest: Manifest, copies: Copies) -> None:
        root, attempt = self._run.checkpoints, self._context.claim
        shared.make_folder(shared.staging(root, (attempt, manifest.step)))
        self._copy_to_shared(copies)
        self._record.make_durable()
        # Unreadable checkpoints are ignored here. At worst, one checkpoint too many is kept as a milestone.
        stored, _ = shared.survey(root, self._run.id, self._milestones)
        history = [earlier for _, earlier in shared.current(stored)]
        milestone = shared.is_milestone(manifest.step, history, self._retention.keep_every)
        staged = shared.staging(root, (attempt, manifest.step))
        if self._context.config.checkpoint.on_commit and not shared.holds(staged):
            shared.hold(staged)
        self._milestones.pop(staged.name, None)  # the commit replaces it
        faults.point("commit", step=manifest.step)
        shared.commit(root, replace(manifest, milestone=milestone), attempt)

    def _copy_to_shared(self, copies: Copies) -> None:
        """Has each node write its files. If only a few nodes cannot, the holders of their replicas write for them."""
        few = max(1, len(self._roster().roster) // 4)
        waiting = self._context.outages.waiting()
        stuck = waiting & {node for node, _, _ in copies} if len(waiting) <= few else set()
        if not self._can_stand_in(stuck):
            stuck = set()
        failures = self._order("shared", [copy for copy in copies if copy[0] not in stuck])
        stuck |= failures.keys()
        if failures and not (len(stuck) <= few and self._can_stand_in(stuck)):
            raise next(iter(failures.values()))
        if not stuck:
            return
        if again := self._order("shared", self._by_holders([copy for copy in copies if copy[0] in stuck])):
            raise next(iter((failures or again).values()))
        holders = self._nodes.holders(self._roster())
        for node in sorted(stuck - self._stood_in_for):
            text = f"{holders.get(node)} writes the checkpoints' files of {node}, which cannot use the shared storage."
            self._record.event("warning", text, node=node)
        self._stood_in_for = stuck

    def _can_stand_in(self, stuck: Collection[str]) -> bool:
        holders = self._nodes.holders(self._roster()) if stuck else {}
        return all(node in holders and holders[node] not in stuck for node in stuck)

    def _save_local(self, manifest: Manifest, copies: Copies) -> None:
        self._copy("local", copies)
        if self._nodes.holders(self._roster()):
            self._copy("local", self._by_holders([(node, part, {"tier": "local"}) for node, part, _ in copies]))
        if self._open:
            self._nodes.tell_all(messages.PruneLocal((0, 0), manifest.key, keep=manifest.key))

    def _by_holders(self, copies: Copies) -> Copies:
        """Reassigns each copy to the holder of its node's replicas, which fetches the file from that node."""
        holders, members, moved = self._nodes.holders(self._roster()), self._nodes.members, []
        for node, part, place in copies:
            if node not in members or node not in holders:
                raise NodeLost
            key, rank = (part["attempt"], part["step"]), part["files"][0]["rank"]
            moved.append((holders[node], part, remote(place, node, members[node].replicas, key, rank)))
        return moved

    def _copy(self, tier: str, copies: Copies) -> None:
        for failure in self._order(tier, copies).values():
            raise failure

    def _order(self, tier: str, copies: Copies) -> dict[str, _CopyFailed]:
        """Has the nodes make these copies, and waits for them. Returns the failures, by node."""
        orders: dict[str, messages.CopyFiles] = defaultdict(lambda: messages.CopyFiles(tier, self._context.claim, []))
        for node, part, place in copies:
            orders[node].files.append({"part": part, "place": place})
        results = self._nodes.ask(orders, seconds=None)  # the copier has its own deadline
        failed = {node: result for node, result in results.items() if result.error}
        return {node: _CopyFailed(f"{result.error} (on {node})", result.retryable) for node, result in failed.items()}

    def _discard(self, tier: str, key: Key) -> None:
        if tier == "local":
            self._nodes.tell_all(messages.PruneLocal(key, key, keep=None))
        else:
            with suppress(OSError):  # the next try writes over it, and the next attempt clears it
                shared.remove(shared.staging(self._run.checkpoints, (self._context.claim, key[1])))


def prune(context: Context, milestones: dict[str, shared.Stored] | None = None) -> None:
    run = context.run
    try:
        keep, damaged = context.config.checkpoint.shared.keep, context.corrupt.keys()
        shared.prune(run.checkpoints, run.id, keep, damaged, context.uploading, context.config.abandons, milestones)
    except OSError as error:
        context.record.event("warning", f"Old checkpoints could not be pruned: {error}")
