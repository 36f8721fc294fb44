"""Loads a rank's state from the checkpoint that the leader has chosen, out of whichever tier is nearest."""

from keepstep.checkpoint import copies, load
from keepstep.checkpoint import manifest as manifests
from keepstep.checkpoint.manifest import Manifest
from keepstep.checkpoint.progress import Progress
from keepstep.checkpoint.reader import Reader
from keepstep.checkpoint.regions import Regions
from keepstep.checkpoint.rows import Spans
from keepstep.checkpoint.shards import TensorShard
from keepstep.protocol import messages
from keepstep.protocol.client import AgentClient


def from_checkpoint(shards: list[TensorShard], client: AgentClient, secret: bytes) -> Progress:
    manifest = fill(shards, client, secret)
    return Progress(manifest.step, manifest.samples, manifest.updates, manifest.loop)


def fill(shards: list[TensorShard], client: AgentClient, secret: bytes) -> Manifest:
    """Fills `shards`, and tells the leader which tiers they came from."""
    manifest, readers = open_for(shards, client, secret)
    load.fill(shards, readers)
    report(readers, client)
    return manifest


def open_for(shards: list[TensorShard], client: AgentClient, secret: bytes) -> tuple[Manifest, list[Reader]]:
    """Opens the checkpoint files that hold `shards`.

    It first asks for this rank's own file, which is enough if the parallel layout has not changed.
    """
    rows, regions = load.rows_of(shards), load.regions_of(shards)
    manifest, readers = open_files(rows, client, secret, True, regions)
    if len(readers) == 1 and not load.holds_all(readers[0], shards):
        return open_files(rows, client, secret, False, regions)
    return manifest, readers


def report(readers: list[Reader], client: AgentClient) -> None:
    tiers = sorted({tier for reader in readers for tier in reader.tiers})
    client.send(messages.StateLoaded(tiers, [problem for reader in readers for problem in reader.problems]))


def open_files(
    rows: Spans | None, client: AgentClient, secret: bytes, own_file: bool, regions: Regions | None = None
) -> tuple[Manifest, list[Reader]]:
    client.send(messages.NeedCheckpoint(rows, own_file, regions or {}))
    answer = client.receive(messages.CheckpointFiles)
    manifest = manifests.from_plain(answer.manifest)
    found = {name: [copies.find(place, secret) for place in places] for name, places in answer.places.items()}
    return manifest, [Reader(file, found[file.name], client.waiter) for file in manifest.files]
