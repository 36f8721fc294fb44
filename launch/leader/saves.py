"""Takes a snapshot that all ranks have sealed down to a lower tier, and commits it."""

import shutil
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from launch.leader.knowledge import Knowledge
from launch.leader.nodes import NodeLost, Nodes
from launch.leader.record import Record
from trainer.checkpoint import manifest, shared
from trainer.checkpoint.manifest import Key, Manifest
from trainer.config import SharedTier
from trainer.folder import RunFolder
from trainer.units import show_size
from trainer.wire import Message

_REMIND_SECONDS = 60


class Saves:
    """One attempt's saves. Each tier has a thread, so neither waits for the other."""

    def __init__(self, run: RunFolder, retention: SharedTier, nodes: Nodes, record: Record, known: Knowledge) -> None:
        self._run, self._retention, self._nodes, self._record, self._known = (run, retention, nodes, record, known)
        self._sealed: dict[int, list[Message]] = defaultdict(list)
        self._threads = {tier: ThreadPoolExecutor(1) for tier in ("local", "shared")}
        self._reported = dict.fromkeys(self._threads, 0.0)
        self._open = True

    def sealed(self, message: Message) -> None:
        step = message["part"]["step"]
        self._sealed[step].append(message)
        if len(self._sealed[step]) == message["part"]["ranks"]:
            parts = self._sealed.pop(step)
            for tier in message["tiers"]:
                self._threads[tier].submit(self._save, tier, parts)

    def abandon(self) -> None:
        self._open = False
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    def _save(self, tier: str, parts: list[Message]) -> None:
        began, error = time.monotonic(), None
        listing = manifest.merge([manifest.from_plain(message["part"]) for message in parts])
        try:
            (self._save_shared if tier == "shared" else self._save_local)(listing, parts)
        except NodeLost:
            return
        except Exception as failure:  # whatever it is, the workers wait to hear
            error = getattr(failure, "strerror", None) or str(failure)
        if not self._open:
            return
        seconds, about = time.monotonic() - began, {"tier": tier, "step": listing.step}
        if error is None:
            self._reported[tier] = 0
            self._known.copy_seconds[tier], self._known.saved_at[tier] = seconds, began
            self._record.update(checkpoints={tier: listing.step})
            if tier == "shared":
                text = f"Saved step {listing.step} ({show_size(listing.bytes)}, {seconds:.1f} s in the background)."
                self._record.event("checkpoint", text, **about, bytes=listing.bytes, seconds=seconds)
                self._prune()
        else:
            self._discard(tier, listing.key)
            if time.time() - self._reported[tier] > _REMIND_SECONDS:
                self._reported[tier] = time.time()
                text = f"Step {listing.step} was not saved to the {tier} tier: {error}. The last good checkpoint "
                self._record.event("checkpoint_failed", text + "stays, and saving is retried.", **about, cause=error)
        self._nodes.tell_all("settled", **about, key=listing.key, saved=error is None, seconds=seconds)

    def _save_shared(self, listing: Manifest, parts: list[Message]) -> None:
        shared.make_folder(shared.staging(self._run.checkpoints, listing.key))
        self._copy("shared", [(m["node"], m["part"], m["place"]) for m in parts])
        self._record.make_durable()
        shared.commit(self._run.checkpoints, listing)

    def _save_local(self, listing: Manifest, parts: list[Message]) -> None:
        self._copy("local", [(m["node"], m["part"], m["place"]) for m in parts])
        order = self._known.order
        if distance := len(order) // 2:  # neighbours in SLURM's order tend to share a rack
            partner = {node: order[i - distance] for i, node in enumerate(order)}
            replicas = []
            for message in parts:
                node, rank = message["node"], message["part"]["files"][0]["rank"]
                place = {"node": node, "address": self._nodes.members[node].replicas, "key": listing.key, "rank": rank}
                replicas.append((partner[node], message["part"], place))
            self._copy("local", replicas)
        if self._open:
            self._nodes.tell_all("prune", through=listing.key, keep=listing.key)

    def _copy(self, tier: str, copies: list[tuple[str, Message, Message]]) -> None:
        orders: dict[str, Message] = defaultdict(lambda: {"tier": tier, "files": []})
        for node, part, place in copies:
            orders[node]["files"].append({"part": part, "place": place})
        for node, reply in self._nodes.ask("copy", orders).items():
            if reply["error"]:
                raise OSError(f"{reply['error']} (on {node})")

    def _prune(self) -> None:
        try:
            keep, every = self._retention.keep, self._retention.keep_every
            shared.prune(self._run.checkpoints, self._run.id, keep, every, self._known.damaged.keys())
            shutil.rmtree(self._run.init, ignore_errors=True)  # a branch now stands on its own
        except OSError as error:
            self._record.event("warning", f"Old checkpoints could not be pruned: {error}")

    def _discard(self, tier: str, key: Key) -> None:
        if tier == "local":
            self._nodes.tell_all("prune", since=key, through=key, keep=None)
        else:
            with suppress(OSError):
                shared.remove(shared.staging(self._run.checkpoints, key))
