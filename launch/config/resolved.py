"""The values that keepstep derives at each launch. They are stored with the config, and users do not set them."""

import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rewind:
    """A return to the shared checkpoint of `step`.

    All later steps of the attempts up to and including `attempt` are abandoned.
    """

    attempt: int
    step: int
    samples: int
    is_asked: bool = False  # True if the user ran `resume --step`; False if only a change of the data caused it

    def abandons(self, attempt: int, step: int) -> bool:
        return attempt <= self.attempt and step > self.step


@dataclass(frozen=True)
class Resolved:
    procs_per_node: int = 1
    exclusions: str | None = None  # the path of the list of excluded nodes; None: a file in the run folder
    check_only: bool = False
    rewind: Rewind | None = None
    script: list[str] = field(default_factory=list)  # a user's script and its arguments; empty for the built-in trainer
    script_folder: str = ""  # the script's working folder
    script_project: str = ""  # the script's project folder, whose code is copied into the run folder
    script_seed: int = 0  # what the script's random generators start from, until it seeds them itself
    reopened_after: int = 0  # if a script has finished in this attempt or an earlier one, it trains on all the same

    @property
    def script_program(self) -> list[str]:
        """The start of `script`: a file's absolute path, -m and a module, or the name of a console script."""
        return self.script[: 2 if self.script[:1] == ["-m"] else 1]

    @property
    def script_is_file(self) -> bool:
        return os.path.isabs(self.script[0])

    @property
    def script_arguments(self) -> list[str]:
        return self.script[len(self.script_program) :]
