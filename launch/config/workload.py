"""The interface between the launcher and what it runs. The defaults describe a workload of which nothing is known."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Traits(NamedTuple):
    """How a workload's workers behave."""

    # The workers always use a keepstep session. If False, they may never report a step, and their output is their only
    # sign of life.
    always_attaches: bool
    exit_when_done: bool  # the workers exit after their last step; if False, they wait to be killed
    run_in_lockstep: bool  # each rank does the same work, so one that is behind the others is stuck
    can_move_batches: bool  # a suspect batch can be run again on other ranks, which tells bad data from a bad node
    saves_whole_state: bool  # if False, the first resume goes back far enough to show whether any state is lost


class Workload(Protocol):
    """What a run trains: a user's script, or the built-in trainer. Get it from `LaunchConfig.workload`.

    The launcher asks this interface, and never which workload it has. It reads the timeouts and limits in
    `config.script` directly, since they are its own keys, and `traits` says whether the timeouts apply.
    """

    # What to run in a worker.

    worker_module: str  # has `preload(run, config)` for the fork server, and `main(channel, run, config)`
    traits: Traits

    def environment(self) -> dict[str, str]:
        """Variables that a worker's interpreter starts with, unless the user has set them."""
        return {}

    # Which numbers of ranks suit it.

    def fewest_procs(self) -> int:
        """The smallest number of workers per node that the workload can run with."""
        return 1

    def node_unit(self) -> int:
        """The workload can run on any multiple of this number of nodes."""
        return 1

    def sharded_bytes(self) -> int:
        """The total size of the state that is sharded across the ranks. With fewer ranks, each holds more of it."""
        return 0

    # What a change of its settings means for a stored run.

    def result_settings(self) -> dict[str, Any]:
        """The settings that affect the result, by dotted key, with their secrets hidden."""

    def naming_settings(self) -> dict[str, Any]:
        """The settings whose hash names a run's default folder."""

    def checkpoint_settings(self) -> dict[str, Any]:
        """The subset of `result_settings` that each checkpoint records."""

    # What to prepare before a job.

    def checkpoint_bytes(self) -> int:
        """The size of one checkpoint, or 0 if it is not known before training."""
        return 0

    def compiles(self) -> bool:
        """Whether the workload compiles kernels, which the nodes should then cache with the run."""
        return False

    def input_folders(self) -> dict[str, str | None]:
        """The folders that each node must be able to read. Each key is a description of its folder, for messages."""

    def input_files(self) -> list[Path]:
        """One small file from each input. Agents read these files to detect a storage outage."""
        return []


class WorkloadInfo(Protocol):
    """What messages, the status and the report say of a workload. Get it from `LaunchConfig.workload_info`."""

    memory_advice: str  # what the user can do after the workload has run out of memory
    branch_keeps_step: bool = False  # a branch numbers its steps from its parent's step; if False, from 0
    change_label: str | None = None  # what the report shows for a change of settings; None: the change itself

    def name(self) -> str:
        """A word for the run's default folder and for messages."""

    def description(self) -> str:
        """A one-line description of what is trained."""
        return self.name()

    def layout(self) -> str:
        """The parallelism and precision, for a table that compares runs."""
        return self.name()

    def parallelism(self) -> str:
        """A label for the parallelism. If runs differ in it, the report puts their speeds before their losses."""
        return "its own"

    def origin(self) -> str:
        """Describes what a run with no checkpoint starts from, such as "fresh weights"."""

    def change_usage(self) -> str:
        """What follows `keepstep resume RUN` to change the run's settings."""
        return "KEY=VALUE"

    def steps(self) -> int | None:
        """The run's last step, if it is known."""
        return None

    def target_loss(self) -> float | None:
        """The held-out loss at which the run ends early."""
        return None

    def tokens_at(self, row: dict[str, Any]) -> int | None:
        """The tokens trained up to a row of the metrics, if they are known."""
        return None

    def total_tokens(self, step: int, tokens: int) -> int | None:
        """The total tokens at the run's end, given that it has trained on `tokens` by `step`. None if unknown."""
        return None

    def command_to_show(self, run: Path, step: int, is_skipped: bool) -> str | None:
        """The command that shows a step's batch."""
        return None
