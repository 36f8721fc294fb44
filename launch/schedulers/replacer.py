"""The interface through which a leader has a scheduler replace the nodes that its job has lost."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from keepstep.run.files import JsonDict


class Vacancies(NamedTuple):
    """What the leader knows of the nodes that its job lacks."""

    missing: int  # how many nodes the job lacks, spares included
    lost: Sequence[str]  # the nodes that have fallen silent under this leader, oldest first
    avoid: Collection[str]  # the nodes that cannot fill a vacancy: those in the job, departed or excluded
    joined: Collection[str]  # the ids of the jobs that the connected guests came from
    has_refused_a_guest: bool  # whether the leader has refused a guest since the last call


class RunRecord(Protocol):
    """The leader's record of the run: state.json and the events."""

    state: JsonDict

    def update(self, **fields: Any) -> None: ...

    def event(self, kind: str, text: str, /, **details: Any) -> None: ...


class Replacer(Protocol):
    def fill(self, vacancies: Vacancies) -> None:
        """Asks the scheduler for what is due. One thread calls this twice a second, and it may block."""

    def close(self, vacancies: Vacancies, job_ends: bool) -> None:
        """Makes the last requests, or withdraws the pending ones. Another thread may still be in `fill`."""
