"""Claims on attempts. A leader claims one by creating its file exclusively, and stores the recovery state in it."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from keepstep.launch.recovery.policy import Dispute, Failure, RecoveryState
from keepstep.protocol.channel import Address
from keepstep.run import files, storage
from keepstep.run.folder import RunFolder

_RECOVERY_KEY = "known"  # the name of `Claim.recovery` in the file


@dataclass(frozen=True)
class Claim:
    number: int = 0
    job: int = 0
    round: str = ""  # a requeued job keeps its number, and starts a new round
    action: str = ""
    recovery: RecoveryState = field(default_factory=RecoveryState)
    time: float = 0  # set by `make`
    term: int = 0  # the term of the leader that made the claim
    invitations: dict[str, Address] = field(default_factory=dict)  # where each node listens for the next leader


def file(run: RunFolder, number: int) -> Path:
    return run.attempts / f"{number:04d}.json"


def newest_first(run: RunFolder) -> Iterator[Claim]:
    for number in range(latest_number(run), 0, -1):
        plain = files.read_json(file(run, number))
        state = _with_tuples(plain.get(_RECOVERY_KEY, {}))
        state["failures"] = tuple(Failure(**_with_tuples(failure)) for failure in state.get("failures", ()))
        given = {key: plain[key] for key in ("job", "round", "action", "time", "term", "invitations") if key in plain}
        yield Claim(number, recovery=RecoveryState(**state), **given)


def latest(run: RunFolder) -> Claim:
    """The newest claim, or an empty one if there is none."""
    return next(newest_first(run), Claim())


def latest_number(run: RunFolder) -> int:
    return max(files.numbered(run.attempts), default=0)


def make(run: RunFolder, claim: Claim) -> bool:
    """Creates the claim's file. Returns False if another leader has claimed this attempt first."""
    plain = asdict(claim) | {"time": time.time()}
    plain[_RECOVERY_KEY] = plain.pop("recovery")
    return files.create(file(run, claim.number), json.dumps(plain))


def superseded(run: RunFolder, number: int) -> bool:
    return storage.exists(file(run, number + 1))


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    fields = {name: _tuples(value) for name, value in fields.items()}
    return fields | {"dispute": Dispute(*fields["dispute"])} if fields.get("dispute") else fields


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
