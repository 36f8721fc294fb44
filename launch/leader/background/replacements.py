"""Keeps the scheduler informed of the nodes that the job lacks, so that it replaces them. New nodes join as spares."""

import threading

from keepstep.launch.leader.state.context import Context
from keepstep.launch.schedulers.replacer import Replacer, Vacancies
from keepstep.utils import threads

_POLL_SECONDS = 0.5


class Replacements:
    def __init__(self, context: Context, replacer: Replacer) -> None:
        self._context, self._replacer = context, replacer
        self._closed = threading.Event()
        threads.restarting(self._keep_filling)

    def close(self, job_ends: bool) -> None:
        self._closed.set()
        self._replacer.close(self._vacancies(), job_ends)

    def _keep_filling(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._replacer.fill(self._vacancies())

    def _vacancies(self) -> Vacancies:
        context, nodes, launcher = self._context, self._context.nodes, self._context.config.launcher
        members = nodes.members
        in_job = nodes.roster | members.keys()
        return Vacancies(
            missing=launcher.all_nodes - len(in_job),
            lost=context.lost.copy(),
            avoid={*in_job, *context.departed, *context.exclusions.entries()},
            joined={member.guest_job for member in members.values() if member.guest_job},
            has_refused_a_guest=nodes.has_refused_a_guest(),
        )
