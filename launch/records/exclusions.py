"""Reads and edits the file of excluded nodes, which runs and people (through `keepstep nodes`) share."""

import errno
import fcntl
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

from keepstep.errors import UserError, warn
from keepstep.launch.config import LaunchConfig
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder

log = logging.getLogger(__name__)

FORMAT = 1
NODE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_READ_SECONDS = 5
_LOCK_SECONDS = 10  # an edit takes milliseconds, so a process that holds the lock this long has hung
_SKEW_SECONDS = 30  # allows for clock skew between two nodes, and for the time that a leader takes to act
# The errors of a file system without locks, such as Lustre without its flock option.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class Entry:
    since: float
    until: float
    evidence: str
    by: str  # a user, or a run folder
    by_hand: bool = False


def default_file() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "keepstep/exclusions.json")


def file_of(run: RunFolder, config: LaunchConfig) -> Path:
    return Path(config.resolved.exclusions or run.path / "exclusions.json")


def read(file: Path) -> dict[str, Entry]:
    """The entries that have not expired."""
    try:
        plain = files.read_json(file) or {"format": FORMAT, "nodes": {}}
        if plain["format"] != FORMAT:
            raise UserError(f"{file} has format {plain['format']}, from a newer release. Upgrade keepstep.")
        entries = {
            node: Entry(float(e["since"]), float(e["until"]), str(e["evidence"]), str(e["by"]), bool(e["by_hand"]))
            for node, e in plain["nodes"].items()
        }
        return {
            node: entry for node, entry in entries.items() if entry.until > time.time() and NODE_NAME.fullmatch(node)
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is not a list of exclusions ({error!r}). Correct it or delete it.") from None


def of_run(run: RunFolder, config: LaunchConfig) -> dict[str, Entry]:
    """The run's exclusions. A broken or unavailable file counts as empty, with a warning: it must not end a run."""
    file = file_of(run, config)
    try:
        return storage.within(_READ_SECONDS, partial(read, file))
    except (UserError, OSError) as error:
        warn(f"going on without the exclusions in {file}: {storage.reason(error)}")
        return {}


@contextmanager
def editing(file: Path) -> Iterator[dict[str, Entry]]:
    """Yields the entries under a lock, and writes them back afterwards."""
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = file.with_name(f".{file.name}.lock")
    if files.create(lock, ""):
        lock.chmod(0o666)  # over NFS, other users can lock the file only if they can write to it
    with lock.open("r+") as held:
        if problem := _lock(held):
            log.warning("Changing %s without its lock, since %s.", file, problem)
        yield (entries := read(file))
        mode = file.stat().st_mode if storage.exists(file) else None
        nodes = {node: asdict(entry) for node, entry in entries.items()}
        files.replace(file, json.dumps({"format": FORMAT, "nodes": nodes}, indent=2))
        if mode:
            with suppress(PermissionError):  # some file systems refuse chmod. The entries are written all the same.
                file.chmod(mode)


def _lock(file: IO[str]) -> str | None:
    """Takes the lock, or returns why it could not.

    Writes are atomic, so without it only a simultaneous edit can be lost.
    """
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return None
        except BlockingIOError:
            time.sleep(0.02)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return "its file system has no locks"
    return f"another process has held it for {_LOCK_SECONDS} s"


def add(entries: dict[str, Entry], node: str, new: Entry) -> None:
    """Excludes a node, or extends its exclusion. An existing entry keeps its owner, and a reason given by a person."""
    old = entries.setdefault(node, new)
    evidence = old.evidence if old.by_hand else new.evidence
    entries[node] = replace(old, since=new.since, until=max(old.until, new.until), evidence=evidence)


def release_innocent(run: RunFolder, config: LaunchConfig, killed_at: Mapping[str, float]) -> list[str]:
    """Lifts this run's exclusions of nodes whose agents were only killed for lack of memory. Returns those nodes.

    `killed_at` has the time of each kill. An exclusion is lifted only if it began at about that time.
    """
    file, slack = file_of(run, config), config.node_timeout + _SKEW_SECONDS
    ours = {node: entry for node, entry in read(file).items() if entry.by == str(run.path)} if killed_at else {}
    innocent = [node for node, when in killed_at.items() if node in ours and abs(ours[node].since - when) < slack]
    if innocent:
        with editing(file) as entries:
            for node in innocent:
                entries.pop(node, None)
    return innocent


def capped(entries: Mapping[str, Entry], avoid: Sequence[str], pool: Mapping[str, bool], needed: int) -> list[str]:
    """Chooses the nodes that a job excludes. `pool` maps each node to whether it is in service. Pure.

    Exclusions by people always hold. The others are taken newest first, up to half of the pool, and leave `needed`
    nodes in service. `avoid` lists the nodes that left the last job, blamed or not, oldest first.
    """
    newest = [*reversed(avoid), *sorted(entries, key=lambda node: -entries[node].since)]
    chosen = [node for node in entries if entries[node].by_hand and node in pool]
    allowance = min(sum(pool.values()) - needed, len(pool) // 2) - sum(pool[node] for node in chosen)
    for node in dict.fromkeys(newest):
        if node in pool and node not in chosen and (allowance > 0 or not pool[node]):
            chosen.append(node)
            allowance -= pool[node]
    return chosen
