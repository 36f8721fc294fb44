"""A launch: one start of a run by `keepstep run` or `keepstep resume`, while it is being prepared."""

from dataclasses import dataclass, field
from pathlib import Path

from keepstep.launch.config import LaunchConfig
from keepstep.launch.config.schema import key_of
from keepstep.launch.records.parents import Parent
from keepstep.launch.setup import identity
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder


@dataclass(frozen=True)
class Request:
    """What the command line asks for."""

    overrides: list[str]
    after_dashes: list[str] | None = None  # a script and its arguments
    update_code: bool = False
    step: int | None = None
    url: str | None = None  # the run folder becomes the one that uploads there

    @property
    def named(self) -> list[str]:
        """The keys that the overrides set."""
        return [key_of(text) for text in self.overrides]


@dataclass
class Launch:
    """Each workload has a subclass. Its methods complete the fields, or raise UserError to refuse the launch."""

    run: RunFolder
    config: LaunchConfig
    given: LaunchConfig  # the config before it was resolved
    request: Request
    changes: identity.Changes = field(default_factory=dict)
    step: int = 0  # the changes apply after this step
    notes: list[str] = field(default_factory=list)  # what the launch will do, for the user
    parent: Parent | None = None  # the run that this one branches from
    parent_checkpoint: Path | None = None  # set only for a new run
    brings_back: bool = False  # a checkpoint that was set aside. The record follows it only once a job has run.
    has_bucket: bool = False  # there is a remote tier, and it answers
    # A command for the run's frozen code to run in our place, if another version has made that code.
    handed_over_as: list[str] = field(default_factory=list)

    @property
    def takes_over(self) -> bool:
        """Whether the run folder takes the remote tier over from any other copy of the run."""
        return bool(self.request.url) and self.request.url == self.config.checkpoint.remote.url

    def begin(self) -> None:
        """Prepares a new run."""
        raise NotImplementedError

    def inherit(self) -> None:
        """Takes from the stored run what its first launch has chosen, so that the two configs can be compared."""
        raise NotImplementedError

    def proceed(self, frozen: LaunchConfig) -> None:
        """Prepares to continue the stored run, which has the same settings."""
        raise NotImplementedError

    def apply_changes(self) -> None:
        """Works out what the overrides of `keepstep resume` do to the stored run."""

    def ineffective_settings(self) -> list[str]:
        """A warning for each setting that has no effect."""
        raise NotImplementedError

    def check(self, trains: bool) -> None:
        """The last checks. `trains` is False for a dry run, and for a run that is finished."""

    def is_reopened(self) -> bool:
        """Whether the run was told to train on, and has had no job since. Its record may then still say "finished"."""
        return False

    def last_step(self, state: JsonDict) -> int | None:
        """The step that a run must have saved to count as finished. None if it keeps its own checkpoints."""
        raise NotImplementedError

    def finished_text(self, state: JsonDict) -> str:
        """Says that the run is finished, and how to train on."""
        raise NotImplementedError
