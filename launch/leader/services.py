"""What a leader runs beside its attempts, from its first claim on: exporters, the commit hook, and replenishing."""

from collections.abc import Callable

from launch.leader.commit_hook import CommitHook
from launch.leader.context import Context
from launch.leader.exporters import Exporters
from launch.leader.replenish import Replenisher
from launch.schedulers.base import Allocation


class Services:
    """The methods do nothing before `start`."""

    def __init__(self) -> None:
        self._exporters: Exporters | None = None
        self._commit_hook: CommitHook | None = None
        self._replenisher: Replenisher | None = None

    def start(self, context: Context, job: int, allocation: Allocation) -> None:
        self._exporters = Exporters(context.run, context.config, context.record)
        self._commit_hook = CommitHook(context)
        self._replenisher = Replenisher(context, job, allocation)

    def await_commit_hook(self, give_up: Callable[[], bool]) -> bool:
        """Returns whether `checkpoint.on_commit` has had each checkpoint."""
        return not self._commit_hook or self._commit_hook.wait(give_up)

    def stop_replenishing(self, job_ends: bool) -> None:
        if self._replenisher:
            self._replenisher.close(cancel=job_ends)

    def stop_acting(self) -> None:
        """Ends all but the exporters, which only read the record."""
        self.stop_replenishing(job_ends=False)
        if self._commit_hook:
            self._commit_hook.close()

    def close_exporters(self, wait: bool) -> None:
        if self._exporters:
            self._exporters.close(wait=wait)
