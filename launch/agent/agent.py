"""One node's agent: runs the workers and the copier for the leader, and passes messages between them.

All its state belongs to the thread that calls `serve`. Other threads only put messages into its inbox.
"""

import logging
import math
import queue
import signal
import time
import uuid
from dataclasses import replace

from keepstep.launch import gpu_health, processes
from keepstep.launch.agent import checks, memory, telemetry
from keepstep.launch.agent.backlog import Backlog
from keepstep.launch.agent.copies import Copies
from keepstep.launch.agent.host import Node
from keepstep.launch.agent.kernels import KernelCopies
from keepstep.launch.agent.probe import StorageProbe
from keepstep.launch.agent.rank_logs import RankLogs
from keepstep.launch.agent.running import RunningAttempt
from keepstep.launch.agent.tiers import NodeTiers
from keepstep.launch.agent.uplink import Uplink
from keepstep.launch.agent.workers import Workers, environment
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import agent_log
from keepstep.protocol import messages
from keepstep.protocol.channel import Channel
from keepstep.protocol.messages import Address, Message
from keepstep.protocol.resumable import ResumableChannel
from keepstep.run.folder import RunFolder
from keepstep.utils import clock, threads

log = logging.getLogger(__name__)

_KILL_SECONDS = 60  # a worker with much pinned memory takes long to exit
_LOOK_SECONDS = 1
_POSITION_SECONDS = 2
_LOG_SECONDS = 5  # the wait for the last of the workers' output to be written

Sender = str | int  # "leader", "copier", "forkserver", "node" for this agent's own threads, or a worker's local rank


class Agent:
    def __init__(self, run: RunFolder, config: LaunchConfig, node: Node, launch: str) -> None:
        """`launch` is an id that is shared by the nodes that were started together, and by no others."""
        self._run, self._config, self._node = run, config, node
        self._count = config.resolved.procs_per_node
        self._inbox = queue.SimpleQueue[tuple[Sender, Message]]()
        for number in processes.STOP_SIGNALS:
            signal.signal(number, lambda n, _: self._enqueue(messages.SignalReceived(signal.Signals(n).name)))
        checks.require_rdma_memory(config, node)
        self._workers = Workers(run, environment(config, node), self._watch)
        self._tiers = NodeTiers(run, config, node, launch)
        self._replicas = node.listen()
        self._copies = Copies(run, config, node.name, self._tiers, self._replicas, self._watch, self._from_copies)
        self._traits = config.workload.traits
        self._kernels = KernelCopies(run.compiled, config.workload.compiles())
        self._logs = RankLogs(run.logs)
        self._probe = StorageProbe(run, config)
        self._gpus = checks.gpus_of(config, node)
        self.backlog = Backlog()
        self.leader_gave_way = False  # the last leader's node is alive, and will join the next
        self._start = messages.Start(attempt=0, ranks=0, first_rank=0)
        self._running: RunningAttempt | None = None
        self._slot_needs: dict[int, messages.NeedSlots] = {}  # by local rank
        # A request that waits for the workers to exit, and the time at which it arrived.
        self._halt: tuple[messages.Halt, float] | None = None
        self._positions: list[tuple[int, list[int]]] = []
        self._signal: messages.SignalReceived | None = None
        self._oom_kills = 0
        self._reported_output = 0  # bytes
        self._last_wait = self._reported_wait_at = self._looked_at_workers = -math.inf
        self._start_monitors()

    def serve(self, connection: Channel, invitations: Address) -> str | None:
        """Works for one leader. Returns how the job has ended for this node, or None if the leader is lost."""
        node, address = self._node, connection.peer
        self.leader_gave_way, self._halt = False, None
        join = messages.Join(node.name, node.index, node.address_of(self._replicas), invitations, uuid.uuid4().hex)
        join = replace(join, rack=node.rack, is_guest=node.is_guest, guest_job=node.guest_job)

        def connect_again(channel: ResumableChannel, seconds: float) -> None:
            another = Channel.connect(address, self._run.secret(), seconds)
            another.post(join)
            channel.attach(another)

        connection.try_post(join)
        self._leader = leader = ResumableChannel(connection, self._config.node_timeout, connect_again)
        self._uplink = Uplink(leader, self._count)
        self._watch("leader", leader)
        if self._signal:  # the last leader may not have acted on it
            self._report(self._signal)
        while True:
            try:
                sender, message = self._inbox.get(timeout=0.25)
            except queue.Empty:
                pass
            else:
                if isinstance(message, messages.EndJob):
                    log.info("The leader has ended the job on this node: %s.", message.state)
                    if message.cause:
                        log.warning("%s cannot join: %s.", node.name, message.cause)
                    return message.state
                if sender == "leader" and isinstance(message, messages.Disconnected):
                    log.info("The leader is gone (%s). Electing another.", leader.end_cause)
                    self._lose_leader()
                    return None
                self._dispatch(sender, message)
            self._uplink.send_overdue()
            self._copies.copier.replace_if_gone()
            self._report_storage_wait()
            self._look_at_workers()
            self._answer_halt()

    def close(self, state: str | None) -> None:
        self._workers.close()
        self._copies.copier.close()
        self._logs.finish(_LOG_SECONDS)
        if state in ("finished", "stopped"):  # then the shared tier has the newest step
            self._tiers.scratch.clear()
        if state:
            self._leader.hang_up()

    def _lose_leader(self) -> None:
        """Handles the loss of the leader. Workers that are training go on, and the next leader adopts or kills them."""
        leader, running = self._leader, self._running
        leader.hang_up()
        if running:
            running.lose_leader(leader.unconfirmed())
        # A script that runs on this node alone is not stopped by a network failure. If this node is the one that is cut
        # off, a spare may restart the script, and both copies would write the same files. So the workers are killed.
        needs_no_network = not self._traits.always_attaches and self._start.ranks == self._count
        may_be_replaced = needs_no_network and not (self.leader_gave_way or leader.peer_has_died)
        if may_be_replaced or not (running and running.can_go_on):
            self._stop_work()

    def _dispatch(self, sender: Sender, message: Message) -> None:
        if isinstance(sender, int):
            self._from_worker(sender, message)
        elif sender == "leader":
            self._from_leader(message)
        elif sender == "copier":
            self._copies.hear(message)
        elif sender == "forkserver":
            self._from_fork_server(message)
        elif isinstance(message, messages.SignalReceived):
            log.info("Received %s. The leader decides what follows.", message.name)
            self._signal = message
            self._report(message)
        elif isinstance(message, messages.Report):
            self._report(message)

    def _from_leader(self, order: Message) -> None:
        if self.leader_gave_way and isinstance(order, messages.Halt):  # the next leader decides whether to halt
            return
        if self._running:
            self._running.note_order(order)
        match order:
            case messages.Bundle():
                for each in order.messages():
                    self._from_leader(each)
            case messages.Start():
                self._start_work(order)
            case messages.Halt():
                self._halt = order, clock.now()
                self._stop_work()
            case messages.DescribeAttempt():
                running = self._running.describe() if self._running else messages.Running(False, 0, "")
                self._report(replace(running, id=order.id))
            case messages.Adopt():
                self._adopt(order.claim)
            case messages.ReplicateTo():
                self._copies.replicate_to(order.holder)
            case messages.ListHeldFiles():
                self._report(replace(self._copies.held_files(), id=order.id))
            case messages.CopyFiles() | messages.PruneLocal():
                self._copies.tell(order)
            case messages.KeepEntry():
                self.backlog.keep(order)
            case messages.GetBacklog():
                rows = self._running.rows() if self._running else []
                self._report(messages.BacklogEntries(self.backlog.entries() + rows, id=order.id))
            case messages.GivingWay():
                self.leader_gave_way = True
            case messages.Diagnose():
                self._positions = []
                self._workers.tell(messages.AskPosition())
                threads.background(self._diagnose, order)
            case messages.CheckGpus() | messages.MeasureTier() | messages.ProbeStorage():
                threads.background(self._check, order)
            case messages.CheckpointFiles():
                self._workers.tell(order, order.rank - self._start.first_rank)
            case messages.SaveResult() if order.key[0] != self._start.attempt:  # the result is for an earlier attempt
                pass
            case messages.SaveResult() | messages.StoreAddress() | messages.SaveAndStop() | messages.MismatchVerdict():
                self._workers.tell(order)
            case _:
                log.warning("An agent does not expect %s from the leader.", order)

    def _from_worker(self, local_rank: int, message: Message) -> None:
        rank, node = self._start.first_rank + local_rank, self._node
        match message:
            case messages.Disconnected():
                self._workers.channels.pop(local_rank).close()
            case messages.Ready():
                gpu, cores = node.first_gpu(self._count) + local_rank, node.threads(self._count)
                paths = self._logs.pipe(rank), str(self._tiers.scratch.path)
                self._workers.tell(
                    messages.Placement(rank, gpu, cores, node.host, node.bind, *paths, self._kernels.paths()),
                    local_rank,
                )
                self._workers.tell(self._start, local_rank)
            case messages.WorkerWait():
                self._probe.hear(message.pid, message.problem)
            case messages.NeedSlots():
                self._slot_needs[local_rank] = message
                if len(self._slot_needs) == self._count:
                    self._give_slots([self._slot_needs.pop(i) for i in range(self._count)])
            case messages.Position():
                self._positions.append((rank, message.position))
            case messages.SlotTaken():
                self._tiers.slots.clear(local_rank, message.slot)
            case messages.SlotSealed():
                self._copies.sealed(local_rank, message)
            case messages.Report():
                self._report(replace(message, rank=rank))
            case _:
                log.warning("An agent does not expect %s from a worker.", message)

    def _from_fork_server(self, message: Message) -> None:
        if death := self._workers.hear_server(message):
            local_rank, cause = death
            if "SIGKILL" in cause and memory.oom_kills() > self._oom_kills:
                cause += ": the host is out of memory"
            log.info("Rank %d %s.", self._start.first_rank + local_rank, cause)
            self._report(messages.WorkerDied(cause, rank=self._start.first_rank + local_rank))
        elif isinstance(message, messages.Forked) and len(self._workers.pids) == self._count:
            pids = [self._workers.pids[i] for i in range(self._count)]
            self._report(messages.WorkersForked(pids, rank=self._start.first_rank))

    def _start_work(self, start: messages.Start) -> None:
        self._running = None
        if isinstance(start, messages.StartTraining):
            agent_log.set_attempt(start.attempt)
            self._running = RunningAttempt(start, self._count, self._traits.always_attaches, self._config.node_timeout)
        log.info("%s: forking %d workers, from rank %d.", type(start).__name__, self._count, start.first_rank)
        self._start = start
        self._slot_needs, self._oom_kills = {}, memory.oom_kills()
        self._copies.begin(start.attempt)
        self._workers.fork(self._count)

    def _adopt(self, claim: int) -> None:
        assert self._running
        log.info("The workers go on under the new leader, whose claim is %d.", claim)
        self._copies.adopt(claim)
        for report in self._running.adopted():
            self._uplink.send(report)

    def _give_slots(self, needs: list[messages.NeedSlots]) -> None:
        assert isinstance(self._start, messages.StartTraining)
        pids = self._workers.pids.values()
        try:
            events = self._tiers.prepare([need.bytes for need in needs], self._start.nodes, pids)
        except OSError as error:  # reported as a worker's error, since the workers cannot go on
            self._report(messages.WorkerError(f"OSError: {error}", rank=self._start.first_rank))
            return
        for event in events:
            self._report(event)
        for local_rank in range(self._count):
            self._workers.tell(self._tiers.slots_of(local_rank, self._start.nodes), local_rank)
        host = memory.spare(pids) // (self._count * self._node.neighbours)
        spare = min(host if need.spare_gpu_bytes is None else need.spare_gpu_bytes for need in needs)
        self._report(messages.MemoryHeadroom(spare))

    def _stop_work(self) -> None:
        if self._running:
            self._running.note_order(messages.Halt())
        self._workers.halt()
        self._copies.cancel()

    def _answer_halt(self) -> None:
        """Answers a pending `Halt` once the workers have exited, or once the wait for them has timed out.

        A worker that hangs on storage cannot die until the storage answers, which is no fault of this node.
        """
        if not self._halt:
            return
        request, since = self._halt
        if self._workers.gone or clock.since(since) > _KILL_SECONDS:
            alive = not self._workers.gone
            waiting = alive and self._last_wait > since
            self._report(messages.Halted(unkillable=alive and not waiting, waiting=waiting, id=request.id))
            self._halt = None

    def _report_storage_wait(self) -> None:
        """Repeats the report while the wait lasts, so the leader needs no message about its end."""
        if problem := self._probe.problem:
            self._last_wait = clock.now()
            if self._last_wait - self._reported_wait_at >= self._probe.interval:
                self._reported_wait_at = self._last_wait
                self._report(messages.StorageWait(problem))

    def _look_at_workers(self) -> None:
        if time.monotonic() - self._looked_at_workers >= _LOOK_SECONDS:
            self._looked_at_workers = time.monotonic()
            if (seconds := self._workers.stopped_seconds()) > _LOOK_SECONDS:
                self._report(messages.WorkerStopped(seconds))
            if not self._traits.always_attaches and self._logs.received > self._reported_output:
                self._reported_output = self._logs.received
                self._report(messages.OutputSeen())

    def _from_copies(self, news: messages.Report | messages.SaveResult) -> None:
        if isinstance(news, messages.SaveResult):
            self._workers.tell(news)
            return
        if isinstance(news, messages.CopyResult) and news.error and news.tier == "shared":
            self._probe.doubt_writes()
        self._report(news)

    def _report(self, report: messages.Report) -> None:
        report = replace(report, attempt=self._start.attempt)
        if not self._running or self._running.note_report(report):
            self._uplink.send(report)

    # The rest runs on other threads.

    def _enqueue(self, report: messages.Report) -> None:
        self._inbox.put(("node", report))

    def _start_monitors(self) -> None:
        launcher = self._config.launcher
        if self._gpus:
            threads.restarting(gpu_health.watch, self._enqueue, self._gpus.problems)
        sampling = self._node.interface, launcher.all_nodes, bool(self._gpus)
        threads.restarting(telemetry.watch, lambda values: self._enqueue(messages.NodeSample(values)), *sampling)

    def _diagnose(self, request: messages.Diagnose) -> None:
        """Collects the workers' positions, and then dumps their stacks.

        The stacks come second, since a frozen worker has to be woken to dump one.
        """
        time.sleep(_POSITION_SECONDS)
        positions = self._positions.copy()
        self._workers.dump_stacks()
        time.sleep(0.5)
        self._enqueue(messages.Positions(positions, id=request.id))

    def _check(self, request: messages.CheckGpus | messages.MeasureTier | messages.ProbeStorage) -> None:
        reply: messages.Reply
        if isinstance(request, messages.CheckGpus):
            reply = self._gpus.check() if self._gpus else messages.GpuHealth(gpus=0, problems=[])
        elif isinstance(request, messages.MeasureTier) and request.tier == "remote":
            reply = messages.TierSpeed(checks.bucket(str(self._config.checkpoint.remote.url)))
        elif isinstance(request, messages.MeasureTier):
            reply = messages.TierSpeed(checks.tier(request.tier, self._run, self._tiers.scratch, self._node))
        else:
            reply = self._probe.try_now()
        self._enqueue(replace(reply, id=request.id))

    def _watch(self, sender: Sender, channel: Channel | ResumableChannel) -> None:
        def read() -> None:
            for message in channel.read_all():
                self._inbox.put((sender, message))
            self._inbox.put((sender, messages.Disconnected()))

        threads.essential(read)
