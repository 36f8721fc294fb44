"""What saving costs. `python -m benchmarks.checkpoints [blocked] [throughput] [level] [planning] [resharding]`"""

import json
import random
import statistics
import time
from dataclasses import replace

import psutil
import torch

from benchmarks.runs import PRECISION, SHAPE, in_workers, main, report, running
from keepstep.checkpoint import layout, load, manifest
from keepstep.checkpoint.boxes import Box, row_share
from keepstep.checkpoint.manifest import File, Manifest
from keepstep.checkpoint.reader import Reader
from keepstep.checkpoint.regions import FileIndex, regions_of
from keepstep.checkpoint.rows import row_spans
from keepstep.checkpoint.shards import TensorShard
from keepstep.checkpoint.snapshot import Snapshots
from keepstep.launch.recovery.catalog import Catalog
from keepstep.launch.submit.compose import compose
from keepstep.trainer.model.decoder import Decoder

LOWER_TIERS_OFF = "checkpoint.local.every=never", "checkpoint.shared.every=never"

# Times all that the loop calls of the checkpoint manager. After each step, a plain copy of as many bytes is timed too.
_TIMED = """
from keepstep.checkpoint.manager import CheckpointManager

def _timed(method):
    def call(self, *args):
        began = time.perf_counter()
        result = method(self, *args)
        self.spent = getattr(self, "spent", 0) + time.perf_counter() - began
        return result
    return call

def _then_copy(self, *args, after_step=_timed(CheckpointManager.after_step)):
    import json, os, sys, torch
    after_step(self, *args)
    saved = bool(self._sealing)
    for sealed in self._sealing.values():
        sealed.result()
    if not hasattr(self, "plain"):
        self.plain = torch.ones(2, self._snapshots.bytes, dtype=torch.uint8)
    self._world.sum_over_ranks([0])
    began = time.perf_counter()
    self.plain[0].copy_(self.plain[1])
    row = {"saved": saved, "blocked": self.spent, "copy": time.perf_counter() - began}
    self.spent = 0
    with open(os.path.dirname(sys.argv[0]) + "/timings.jsonl", "a") as file:
        print(json.dumps(row), file=file)

CheckpointManager.vote, CheckpointManager.after_step = _timed(CheckpointManager.vote), _then_copy
"""

# Snapshots are on in half of the steps. One run holds both kinds, so the machine's drift cancels.
_ALTERNATING = """
from keepstep.checkpoint.manager import CheckpointManager
CheckpointManager._due = lambda self, tier, step, now: tier == "memory" and step % 4 in (1, 2)
"""


def blocked() -> bool:
    met = True
    for name, sizes in (("130 MB", ()), ("1.3 GB", ("model.dim=1152", "model.ffn_dim=3584"))):
        short = "data.seq_len=16", "train.global_batch=2", "checkpoint.memory.every=1", *LOWER_TIERS_OFF
        with running(*SHAPE, *sizes, *short, planted=in_workers(_TIMED)) as run:
            run.rows(25)
            rows = [row for row in run.read("timings.jsonl")[10:] if row["saved"]]
        held, copy = (statistics.median(row[key] for row in rows) for key in ("blocked", "copy"))
        met &= report(f"blocked / plain copy at {name} ({held * 1e3:.1f} ms, {copy * 1e3:.1f} ms)", held / copy, 1.5)
    return met


def throughput() -> bool:
    with running(*SHAPE, f"precision={PRECISION}", *LOWER_TIERS_OFF, planted=in_workers(_ALTERNATING)) as run:
        rows = run.rows(84)[4:]
    # A step's time holds the snapshot of the step before it, and the hashing that goes on beside it.
    on, off = (statistics.median(r["seconds"] for r in rows if r["step"] % 4 in kind) for kind in ((2, 3), (0, 1)))
    what = f"throughput lost to a snapshot at every step, {PRECISION} ({on:.3f} s, {off:.3f} s)"
    return report(what, 1 - off / on, 0.05)


def level() -> bool:
    tiny = "data.seq_len=16", "train.global_batch=2", "train.steps=1e6", "eval.every=0", "launcher.nodes=2"
    with running(*tiny, *(f"checkpoint.{tier}.every=1" for tier in ("memory", "local", "shared"))) as run:
        usage = []
        for saves in (50, 550):
            while sum(event["kind"] == "checkpoint" for event in run.read("events.jsonl")) < saves:
                run.pause()
            family, samples = psutil.Process(run.process.pid).children(recursive=True), []
            for _ in range(20):
                samples.append((sum(p.memory_full_info().pss for p in family), sum(p.num_fds() for p in family)))
                run.pause(0.05)
            usage.append([min(column) for column in zip(*samples, strict=True)])  # between saves
    (memory, files), (memory_after, files_after) = usage
    return report(f"host memory after 500 more saves / before ({memory >> 20} MiB)", memory_after / memory, 1.05) & (
        report(f"open files after 500 more saves / before ({files})", files_after / files, 1.05)
    )


def planning() -> bool:
    """70B on 4,096 ranks, with no data. Each figure is the leader's work plus one rank's: ranks plan side by side."""
    with torch.device("meta"):
        model = Decoder(compose(["model=llama3-70b"])[0][0].model)
    shapes = {f"{kind}/{name}": tuple(p.shape) for name, p in model.named_parameters() for kind in ("w", "m", "v")}

    heights = {shape[0] for shape in shapes.values()}

    def pieces(rank: int, ranks: int) -> list[TensorShard]:
        boxes = {name: row_share(shape, rank, ranks) for name, shape in shapes.items()}
        return [
            TensorShard(name, shapes[name], box, torch.empty(box.size, device="meta")) for name, box in boxes.items()
        ]

    class Lazy(Reader):
        """Makes its file's header when it is asked for, off the clock."""

        @property
        def header(self) -> bytes:
            nonlocal began
            paused, chunks = time.perf_counter(), layout.lay_out(map(load.describe, pieces(self.file.rank, 4096)))
            header = layout.header(chunks)
            self.file = replace(self.file, bytes=len(header) + sum(chunk.bytes for chunk in chunks))
            began += time.perf_counter() - paused
            return header

    def rows(rank: int, ranks: int = 4096) -> dict[str, list[int]]:
        shares = {height: row_share([height], rank, ranks) for height in heights}
        return {str(height): [box.offset[0], box.end[0]] for height, box in shares.items() if box.volume}

    files = [File(manifest.file_name(rank), rank, 2**28, 2**19, "0" * 16, rows(rank)) for rank in range(4096)]
    parts = [Manifest("run", 1, 1, 1, 1, False, 4096, 1, {}, (file,)).plain() for file in files]
    mine, began = pieces(1000, 4096), time.perf_counter()
    Snapshots(mine, 1000, torch.device("cpu"))
    listing = manifest.merge([manifest.from_plain(part) for part in parts])
    listing = manifest.from_plain(json.loads(listing.text()))
    met = report("seconds to plan and commit a save of 70B on 4,096 ranks", time.perf_counter() - began, 10)
    held = {str(n): [{"part": part, "place": {"tier": "local"}} for part in parts[8 * n :][:8]] for n in range(512)}
    for ranks in (4096, 4088, 512):
        mine, began = pieces(random.Random(0).randrange(ranks // 2), ranks), time.perf_counter()
        catalog, peers = Catalog(held, 2), dict.fromkeys(held)
        for rank in range(ranks):  # the leader answers all
            json.dumps(catalog.source(listing.key, str(rank // 8), rows(rank, ranks), peers))
        opened = {read.reader for read in load.plan(mine, [Lazy(file, []) for file in listing.files])}
        what = f"seconds to plan its load on {ranks:,} ranks (a rank reads from {len(opened)} files)"
        met &= report(what, time.perf_counter() - began, 10)
    return met


def resharding() -> bool:
    """70B, from 8 stages x 64 shards x 8 tensor ranks to 4 x 128 x 8. The headers that one rank reads, with no data."""
    tensors = compose(["model=llama3-70b"])[0][0].model.tensors
    layers = {name: int(name.split(".")[1]) if "layers" in name else 0 if "embed" in name else 79 for name in tensors}

    def file(rank: int, stages: int) -> File:
        stage, place = divmod(rank, 4096 // stages)
        chunks = []
        for name in (name for name in tensors if layers[name] * stages // 80 == stage):
            box = Box.whole(tensors[name]).share(place % 8, 8, int("o_proj" in name or "down_proj" in name))
            chunks.append(layout.Chunk(f"w/{name}", tensors[name], "F32", box.share(place // 8, 512 // stages), 0))
        return File(manifest.file_name(rank), rank, 8, 8, "", row_spans(chunks), regions_of(chunks))

    index, wanted = FileIndex([file(rank, 8) for rank in range(4096)]), [file(rank, 4) for rank in range(4096)]
    began = time.perf_counter()
    most = max(len(index.meeting(each.rows, each.regions)) for each in wanted)
    seconds, by_rows = time.perf_counter() - began, max(len(index.meeting(each.rows, {})) for each in wanted[::16])
    what = f"headers that a rank reads ({most}) / those by rows alone ({by_rows}). The leader takes {seconds:.1f} s."
    return report(what, most / by_rows, 0.01)


if __name__ == "__main__":
    main(blocked, throughput, level, planning, resharding)
