"""Detects silent data corruption, by comparing different nodes' results for the same work. The leader assigns blame.

A *share* is one data-parallel rank's part of a batch. A *replay* runs a step's batch once more, with each share on the
next node, and compares each share's gradients before they are reduced. So one replay covers all ranks. Replicas of the
weights are compared before each save to shared storage.

A mixture's ranks exchange results within a pass, so an error spreads to all shares. Each such result is compared too,
and only the first that differs counts. Experts move with the shares if there is another expert group, and else stay.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

import torch
import xxhash
from torch import Tensor

from keepstep.protocol import messages
from keepstep.protocol.client import AlreadyReported
from keepstep.session import Session
from keepstep.trainer.config import Config
from keepstep.trainer.config.dims import ParallelDims
from keepstep.trainer.data.batches import Batch, Batches
from keepstep.trainer.parallel import checksums
from keepstep.trainer.parallel.engine import Engine
from keepstep.trainer.parallel.models import seed_rounding

Results = list[tuple[list[int], int]]  # each time that some work was done: the ranks, and their checksum
Checksums = dict[str, Results]  # see `messages.Mismatch`

_EXACT = 2**52 - 1  # masks a checksum to the bits that are compared, since checksums are exchanged as float64


class CorruptionDetector:
    def __init__(self, config: Config, engine: Engine, data: Batches, session: Session, last_step: int) -> None:
        self._config, self._engine, self._data, self._session = config, engine, data, session
        self._world, self._client, self._last_step = session.world, session.worker.client, last_step
        self._dims = dims = ParallelDims.of(config, session.world.size)
        is_deterministic = self._world.device.type == "cpu" or config.is_deterministic
        self._interval = config.recovery.replay_interval(is_deterministic)
        stored = int(session.progress.loop.get("trusted", session.step))
        self._trusted = max(stored, session.worker.start.trusted_step)  # the last step whose state is trusted
        self._shift = _shift(dims, config.resolved.procs_per_node)
        self._of_experts: list[bool] = []  # for each result that a pass exchanges
        if dims.replicas > 1:
            session.checkpoints.before_shared_save = self._compare_weights
        if not is_deterministic and config.recovery.replay_share != 0 and not session.worker.start.restarts:
            self._announce(
                "No step is replayed to find a GPU that computes wrong numbers, since that needs "
                "train.deterministic=true. Gradients are only checked to be finite."
            )

    @contextmanager
    def checking(self, step: int, batch: Batch) -> Iterator[None]:
        """Wraps a step's backward pass.

        If a replay is due, it runs first and its gradients are discarded. Its checksums are then compared with those of
        the real pass.
        """
        if not self._is_due(step):
            yield
            return
        passes = {self._shift: self._replay(step, batch, self._shift)}
        with checksums.of_backward(self._engine.meters, self._world.device) as own:
            yield
        passes[0] = self._gather_pass(own)
        is_disputed = step == self._session.worker.start.disputed_step
        if not (is_disputed or self._compared(passes)):
            self._trusted = step if step == self._last_step else step - 1
            return
        self._engine.discard()
        self._compare_weights(step - 1)  # replicas with different weights would explain the mismatch
        if self._dims.data >= 3 * self._shift:
            passes[2 * self._shift] = self._replay(step, batch, 2 * self._shift)
        self._report(step, "gradients", self._compared(passes, everything=is_disputed))

    def plain(self) -> dict[str, Any]:
        """The last trusted step, as plain data for the `loop` field of a checkpoint's manifest.

        Retention uses it to keep the newest checkpoint that is not suspected of corruption.
        """
        return {"trusted": self._trusted} if self._interval else {}

    def _is_due(self, step: int) -> bool:
        if not self._interval:
            return False
        is_last = self._interval <= step == self._last_step
        is_disputed = step == self._session.worker.start.disputed_step
        return (step % self._interval == 0 or is_last or is_disputed) and self._ranks_are_alike

    @cached_property
    def _ranks_are_alike(self) -> bool:
        """Whether all ranks have the same kind of device.

        Other hardware, or another number of CPU threads, may round differently, so results could not be compared.
        """
        device = self._world.device
        cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        kind = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
        kinds = self._gather(torch.tensor(xxhash.xxh32_intdigest(kind.encode()), device=device))
        if other := next((rank for rank, its in enumerate(kinds) if its != kinds[0]), None):
            self._announce(
                f"Neither replays nor replicas are compared, since rank {other} computes on another kind of device "
                f"than rank 0 ({kind})."
            )
        return other is None

    def _replay(self, step: int, batch: Batch, shift: int) -> list[list[int]]:
        with checksums.of_backward(self._engine.meters, self._world.device) as sums:
            self._run(step, self._data.again(batch, shift))
        self._engine.discard()
        self._client.mark("compile" if step == self._session.worker.start.last_saves["memory"][0] + 1 else "step")
        return self._gather_pass(sums)

    def _gather_pass(self, sums: checksums.OfBackward) -> list[list[int]]:
        """Each rank's checksums: those of its stages, and then those that it has exchanged."""
        self._of_experts = [of_experts for _, of_experts in sums.exchanged]
        return self._gather(torch.stack([*sums.stages.flatten(), *(checksum for checksum, _ in sums.exchanged)]))

    def _run(self, step: int, batch: Batch) -> None:
        seed_rounding(self._config.precision, step)
        self._engine.backward(batch)

    def _compared(self, passes: dict[int, list[list[int]]], everything: bool = False) -> Checksums:
        """For each share, the first result on which the passes differ, in the order of computation.

        Later differences follow from the first, so they are left out. With `everything`, all results are returned.
        `passes` maps the shift of the shares in a pass to each rank's checksums.
        """
        dims, stages, found = self._dims, self._config.parallel.stages, Checksums()
        for number, of_experts in enumerate(self._of_experts):
            name = f"exchange {number + 1} of " + ("the experts beside share" if of_experts else "share")
            by_share = [self._results(passes, share, 0, 2 + number, of_experts) for share in range(dims.data)]
            found |= {f"{name} {share}": each for share, each in enumerate(by_share) if everything or _differ(each)}
            if any(map(_differ, by_share)):
                return found
        order = [(stage, 0, "output") for stage in range(stages)]
        order += [(stage, 1, "gradients") for stage in reversed(range(stages))]
        for share in range(dims.data):
            for stage, column, name in order:
                results = self._results(passes, share, stage, column)
                if everything or _differ(results):
                    found[f"the {name} of share {share}" + (f" in stage {stage}" if stages > 1 else "")] = results
                    if not everything:
                        break
        return found

    def _results(
        self, passes: dict[int, list[list[int]]], share: int, stage: int, column: int, of_experts: bool = False
    ) -> Results:
        """For each pass, the ranks that computed one result of a share, and their checksum."""
        dims, results = self._dims, []
        width = dims.tp * dims.cp  # the ranks that compute one share together
        for shift, sums in passes.items():
            moved = shift - shift % dims.ep if of_experts else shift
            first = (stage % dims.pp * dims.data + (share - moved) % dims.data) * width
            ranks = list(range(first, first + width))
            own = [sums[rank][2 * (stage // dims.pp) + column] for rank in ranks]
            results.append((ranks, xxhash.xxh3_64_intdigest(repr(own).encode())))
        return results

    def _compare_weights(self, step: int) -> None:
        dims = self._dims
        if dims.replicas == 1 or not self._ranks_are_alike:
            return
        self._client.mark("saving")
        differing = self._differing_replicas("the weights", dims, self._engine.weights())
        if dims.ep > 1:
            differing |= self._differing_replicas("the experts", dims.of_experts, self._engine.weights(of_experts=True))
        if differing:
            self._report(step, "weights", differing)
        self._client.mark("step")

    def _differing_replicas(self, name: str, dims: ParallelDims, weights: list[Tensor]) -> Checksums:
        width, groups = dims.shards * dims.tp, defaultdict(list)
        for rank, (checksum,) in enumerate(self._gather(checksums.of(weights, self._world.device))):
            groups[rank // (dims.replicas * width) * width + rank % width].append(([rank], checksum))
        return {
            f"{name} of shard {shard}" if len(groups) > 1 else name: results
            for shard, results in groups.items()
            if _differ(results)
        }

    def _report(self, step: int, what: Literal["gradients", "weights"], found: Checksums) -> None:
        """Reports a mismatch, which ends the attempt.

        The leader kills the workers, or tells them to stop so that a spare node can repeat the work and break the tie.
        """
        self._client.mark("saving")
        trusted = self._trusted if self._interval else self._session.checkpoints.last_shared_step
        if self._world.rank in (0, self._world.size // 2, self._world.size - 1):
            self._client.send(messages.Mismatch(step, what, found, trusted))
        self._stop_when_told()

    def _stop_when_told(self) -> None:
        self._client.receive(messages.MismatchVerdict)
        if self._session.step:
            self._session.finish(final=False)
        else:  # at step 0 there is nothing to save
            self._client.finish(messages.TrainingDone(0, final=False, target_met=None))
        raise AlreadyReported

    def _gather(self, own: Tensor) -> list[list[int]]:
        """All-gathers `own`, masked by `_EXACT`. Returns a list of integers for each rank."""
        count, world = own.numel(), self._world
        table = torch.zeros(world.size, count, dtype=torch.float64, device=world.device)
        table[world.rank] = own.flatten() & _EXACT
        flat = list(map(int, world.sum_over_ranks(table)))
        return [flat[start : start + count] for start in range(0, len(flat), count)]

    def _announce(self, text: str) -> None:
        if self._world.rank == 0:
            self._client.event("unchecked", text)


def _shift(dims: ParallelDims, procs_per_node: int) -> int:
    """How far a replay moves the shares: to another node if it can, and by whole expert groups if there are several."""
    on_a_node = max(1, procs_per_node // (dims.tp * dims.cp))
    group = 1 if dims.ep == dims.data else dims.ep
    far = math.lcm(on_a_node, group)
    return far if dims.data >= 2 * far else group


def _differ(results: Results) -> bool:
    return len({checksum for _, checksum in results}) > 1
