"""A leader's background services: the exporters, the commit hook, uploads, and requests for new nodes."""

from collections.abc import Callable

from keepstep.launch.leader.background.exporters import Exporters
from keepstep.launch.leader.background.replacements import Replacements
from keepstep.launch.leader.checkpoints.commit_hook import CommitHook
from keepstep.launch.leader.checkpoints.uploads import Uploads
from keepstep.launch.leader.state.context import Context
from keepstep.launch.schedulers.base import Allocation


class Services:
    """Starts and stops the services together.

    The leader calls `start` after its first claim. Until then the other methods do nothing.
    """

    def __init__(self) -> None:
        self._exporters: Exporters | None = None
        self._commit_hook: CommitHook | None = None
        self._replacements: Replacements | None = None
        self._uploads: Uploads | None = None

    def start(self, context: Context, job: int, allocation: Allocation) -> None:
        self._exporters = Exporters(context.run, context.config, context.record)
        self._commit_hook = CommitHook(context)
        if replacer := allocation.replacer(context.run, context.config, job, context.record):
            self._replacements = Replacements(context, replacer)
        if context.config.checkpoint.remote.url:
            self._uploads = Uploads(context)

    def await_uploads(self, patience: float, is_hurried: Callable[[], bool]) -> bool:
        """Returns whether the remote tier, if there is one, has the newest checkpoint."""
        return not self._uploads or self._uploads.finish(patience, is_hurried)

    def upload_records(self) -> None:
        if self._uploads:
            self._uploads.renew_records()

    def await_commit_hook(self, give_up: Callable[[], bool]) -> bool:
        """Waits for `checkpoint.on_commit`. Returns whether it has been called for every checkpoint."""
        return not self._commit_hook or self._commit_hook.wait(give_up)

    def stop_replacing(self, job_ends: bool) -> None:
        if self._replacements:
            self._replacements.close(job_ends)

    def stop_acting(self) -> None:
        """Stops every service except the exporters, which only read the run's record."""
        self.stop_replacing(job_ends=False)
        if self._commit_hook:
            self._commit_hook.close()
        if self._uploads:
            self._uploads.close()

    def close_exporters(self, wait: bool) -> None:
        if self._exporters:
            self._exporters.close(wait=wait)
