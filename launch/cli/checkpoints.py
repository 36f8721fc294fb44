"""List a run's checkpoints on shared storage, or those at its checkpoint.remote.url. Exits 1 if one is damaged."""

from argparse import ArgumentParser
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from keepstep.checkpoint import reader, shared
from keepstep.checkpoint.manifest import Manifest
from keepstep.launch.config.urls import is_url
from keepstep.launch.records import configs
from keepstep.launch.records.checkpoints import not_abandoned, why_script_has_none, wrong_sizes
from keepstep.launch.remote import records
from keepstep.launch.remote.download import RemoteRun
from keepstep.launch.remote.store import RECORDS
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.utils.units import show_size

EXAMPLES = ["runs/demo --verify", "s3://bucket/demo"]


def command(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("run", metavar="RUN", help="the run folder, or its checkpoint.remote.url")
    parser.add_argument("--verify", action="store_true", help="check every hash, and not only the files' sizes")
    args = parser.parse_args(argv)
    if is_url(args.run):
        return _show_remote(RemoteRun(args.run), args.verify)
    return show(RunFolder.open(args.run), args.verify)


def show(run: RunFolder, verify: bool) -> int:
    def check(path: Path, manifest: Manifest) -> list[str]:
        return reader.verify(path) if verify else wrong_sizes(path, manifest)

    stored, config = shared.scan(run.checkpoints, run.id), configs.read(run)
    if config.script_name and not stored:
        print(f"No checkpoint yet. {why_script_has_none(config.script_name)}")
        return 0
    current = dict(shared.current(not_abandoned(stored, config)))
    return _print(stored, current, verify, check, storage.exists, lambda path: bool(shared.holds(path)))


def _show_remote(remote: RemoteRun, verify: bool) -> int:
    store = remote.store

    def check(path: Path, manifest: Manifest) -> list[str]:
        if not verify:
            return store.wrong_sizes(manifest)
        has_records = path == remote.stored[-1].path or store.bucket.entry(f"{path}/{RECORDS}")
        return store.verify(manifest) + (records.verify(store.bucket, path) if has_records else [])

    stored = [entry for entry in remote.stored if remote.step in (None, entry.step)]
    return _print(stored, dict(shared.current(remote.stored)), verify, check, store.has, lambda _: False)


def _print(
    stored: Sequence[shared.Stored],
    current: Mapping[Path, Manifest],
    verify: bool,
    check: Callable[[Path, Manifest], list[str]],
    exists: Callable[[Path], bool],
    is_held: Callable[[Path], bool],
) -> int:
    best = [*current.values()][-1].best if current else {}
    print(f"{'step':>10}  {'attempt':>7}  {'ranks':>5}  {'size':>10}  state" if stored else "No checkpoint yet.")
    damaged = False
    for path, step, manifest, problem in sorted(stored, key=lambda entry: entry.step):
        problems, (attempt, ranks, size) = [problem], ("?", "?", "?")
        if manifest:
            problems = check(path, manifest)
            attempt, ranks, size = str(manifest.attempt), str(manifest.ranks), show_size(manifest.bytes)
        if not exists(path):  # a live run has just pruned it
            continue
        state = "DAMAGED" if problems else "verified" if verify else "committed"
        if manifest and manifest.final:
            state += ", final"
        if path in current and step == best.get("step"):
            state += f", best ({best['metric']} {best['value']:.4f})"
        if is_held(path):
            state += ", held for checkpoint.on_commit"
        if manifest and path not in current:
            state += ", superseded"
        print(f"{step:>10}  {attempt:>7}  {ranks:>5}  {size:>10}  {state}")
        for text in problems:
            print(f"{'':>12}{text}")
        damaged |= bool(problems)
    return int(damaged)
