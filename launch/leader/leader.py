"""The leader runs attempts until the run is finished, stopped, handed on, or beyond help.

It may be the one that is cut off. So after any failure it first claims the next attempt, which takes the votes of
the last attempt's nodes, and only then writes or blames anything.
"""

import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from launch import jobs, journal, recovery, succession
from launch.leader import checkup, claims, muster, verdict
from launch.leader.alarms import Alarms
from launch.leader.attempt import Attempt
from launch.leader.context import Context
from launch.leader.muster import Outvoted
from launch.leader.nodes import Nodes
from launch.leader.outlets import Outlets
from launch.leader.record import Record
from launch.leader.verdict import End
from launch.recovery import Failure, Known, Plan
from trainer import files
from trainer.checkpoint import shared
from trainer.config import Config
from trainer.errors import Damage, UserError
from trainer.folder import RunFolder
from trainer.parallel.degrees import node_unit

T = TypeVar("T")
_STARTED = time.time()  # of this agent, near enough


@dataclass(frozen=True)
class Seat:
    job: int
    round: str
    node: str
    last_leader: str | None


class Leader:
    def __init__(self, run: RunFolder, config: Config, seat: Seat, listener: socket.socket) -> None:
        self._run, self._config, self._seat = run, config, seat
        self._nodes = Nodes(config.node_timeout)
        self._alarms = Alarms(run, config, seat.job, self._nodes.inbox)
        self._nodes.serve(listener, run.secret(), self._alarms.hear)
        self._blames = config.launcher.kind == "slurm" or config.launcher.nodes + config.launcher.spares > 1
        self._context: Context | None = None
        self._outlets: Outlets | None = None
        self._gone: list[str] = []  # nodes that have left this round
        self._after: int | None = None
        self._lingers = seat.last_leader is not None  # SLURM may keep a job that has lost a node

    def withdraw(self) -> None:
        """In place of `lead`, where another node has won the term."""
        self._nodes.close()

    def lead(self) -> None:
        end: End | None
        try:
            if self._config.resolved.check_only:
                checkup.full(
                    self._run, self._config, self._nodes, *muster.gather(self._config, self._nodes, self._alarms.slurm)
                )
                end = End("finished", "Checked.")
            else:
                end = self._attempts()
        except Outvoted:
            return self._stand_down()
        except (Damage, UserError) as error:
            end = End("failed", str(error))
        except Exception as error:
            end = End("failed", f"The leader raised {error!r}", traceback.format_exc())
        self._finish(end)

    def _attempts(self) -> End | None:
        """None if this node has to leave, and another goes on leading."""
        run, config, seat, alarms = self._run, self._config, self._seat, self._alarms
        found = seat.last_leader and muster.take_over(run, config, self._nodes, seat.job, seat.round, seat.last_leader)
        found = found or muster.new_round(run, config, self._nodes, seat.job, alarms.slurm, self._blames)
        known, failure, self._after = found.known, found.failure, found.after
        alarms.tolerated |= found.tolerated.keys()
        step = next((row["step"] for row in journal.tail(run.metrics)[-1:]), 0)
        while True:
            voters, plan = known.roster, Plan("restart", "")
            if lost := tuple(node for node in voters if node not in self._nodes.members):
                cause, self._lingers = f"Lost contact with {', '.join(lost[:8])}", True
                failure = Failure("lost", step, cause, lost, unnoticed=config.node_timeout)
            if failure:
                known, plan = recovery.decide(known, failure, self._limits(), time.time())
            first = self._context is None
            context = self._claim(known, plan, voters)
            if first and found.after is None:
                text = f"Job {seat.job} has started on {', '.join(voters[:8])}{', ...' * (len(voters) > 8)}."
                context.record.event("job_started", text, job=seat.job, since=_STARTED)
            if failure:
                self._gone += [node for node in failure.nodes if node not in known.roster]
                alarms.tolerated |= set(plan.exclude)
                verdict.carry_out(context, failure, plan)
            if first:
                alarms.watch(context)
                self._outlets = Outlets(run, config, context.record)
                for node in (node for node in known.active if found.tolerated.get(node)):
                    context.record.event("warning", f"Using {node} for want of others, though {found.tolerated[node]}.")
            if plan.action != "restart":
                return verdict.leave(context, plan, alarms, self._gone)
            self._nodes.admit_only(known.roster)
            if seat.node not in known.roster:
                return None
            attempt = Attempt(context, alarms)
            failure, step = attempt.run(), attempt.step
            if attempt.done and attempt.met is not None:
                return verdict.target_met(context, step, attempt.met)
            if attempt.done and step >= config.steps:
                return End("finished", f"Finished at step {step}.")
            if attempt.done and not failure and not (failure := alarms.failure(step, known.roster)):
                return End("stopped", f"Stopped at step {step}: {alarms.stop}.")

    def _limits(self) -> recovery.Limits:
        launcher, rules = self._config.launcher, self._config.recovery
        fits = (self._context.record.state if self._context else files.read_json(self._run.state)).get(
            "fewest_nodes", 1
        )
        fewest = min(launcher.nodes, max(launcher.min_nodes or launcher.nodes, fits))
        most = rules.max_restarts, rules.max_skipped_batches
        return recovery.Limits(launcher.nodes, fewest, *most, rules.skip_spikes, self._blames, node_unit(self._config))

    def _claim(self, known: Known, plan: Plan, voters: tuple[str, ...]) -> Context:
        run, seat, slurm = self._run, self._seat, self._alarms.slurm
        share = "majority" if self._after is None else recovery.share_of_vote(self._nodes.members.copy(), voters)
        if share == "minority":
            self._gone += [node for node in voters if node not in self._nodes.members]
            raise Outvoted
        if share == "half" and slurm and not slurm.standing():  # the half that can still reach SLURM goes first
            time.sleep(3 * self._config.node_timeout)

        def claim() -> int:
            while jobs.numbers(run)[-1] == seat.job:
                last = next(claims.newest_first(run), claims.Claim())
                rival = (
                    (last.job, last.round) == (seat.job, seat.round)
                    if self._after is None
                    else last.number > self._after
                )
                if rival:
                    break
                shared.clear(run.checkpoints, number := last.number + 1)  # first, since it also frees space
                if self._context:
                    self._context.record.attempt = number
                if claims.make(run, claims.Claim(number, seat.job, seat.round, plan.action, known)):
                    return number
            raise Outvoted

        self._after = number = self._persist(claim)
        self._persist(lambda: shared.fence(run.checkpoints, number))
        if self._context:
            self._context = replace(self._context, attempt=number, known=known)
        else:
            record = Record(run, seat.job, number, self._config.recovery.on_event)
            self._context = Context(run, self._config, self._nodes, record, number, known)
        return self._context

    def _finish(self, end: End | None) -> None:
        """With no end, the agents that stay choose another leader."""
        self._alarms.over = True
        number = self._after or claims.latest_number(self._run)
        record = self._context.record if self._context else Record(self._run, self._seat.job, number, [])
        if end:
            with suppress(OSError):
                shared.clear(self._run.checkpoints, number + 1)
            record.event("new_job" if end.state == "queued" else end.state, end.cause, traceback=end.traceback)
            record.update(state=end.state, cause=end.cause, traceback=end.traceback or None, workers=[])
        self._persist(record.flush)
        record.close()
        if end:
            self._lingers |= bool(self._context and set(self._context.known.roster) - self._nodes.members.keys())
            self._nodes.tell_all("end", state=end.state)
            self._nodes.admit_only(())
        else:
            self._nodes.close()
        if self._outlets:
            self._outlets.close(wait=bool(end and end.state in jobs.ENDED))
        record.hook.close()
        alarms = self._alarms
        if end and alarms.slurm and not alarms.requeued and (self._lingers or alarms.preempted):
            self._nodes.wait_until_gone(5)
            alarms.slurm.cancel()

    def _stand_down(self) -> None:
        """A minority cannot tell whether it is cut off or the others are dead. If they live, the run folder changes."""
        if self._context:
            self._context.record.close()
        if self._outlets:
            self._outlets.close(wait=False)
        self._alarms.over = True
        self._nodes.tell_all("end", state="outvoted")
        self._nodes.admit_only(())  # its own agent may not have joined yet
        if self._alarms.slurm:
            before, deadline = files.read_json(self._run.state), time.monotonic() + 4 * self._config.node_timeout
            while files.read_json(self._run.state) == before:
                if time.monotonic() > deadline:
                    succession.rescue(self._run, self._seat.job, "Most of the job's nodes are gone", self._gone)
                    return
                time.sleep(0.5)

    def _persist(self, write: Callable[[], T]) -> T:
        """Waits for a full disk to get room."""
        told = False
        while True:
            try:
                return write()
            except OSError as error:
                if not told and self._context:
                    self._context.record.event("warning", f"The run folder cannot be written: {error}. Waiting for it.")
                told = True
                time.sleep(1)
