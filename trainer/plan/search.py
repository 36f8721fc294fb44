"""Estimates how a parallel layout performs, and searches for the best one for a node count or a deadline."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from keepstep.errors import UserError
from keepstep.trainer.plan import failures, memory
from keepstep.trainer.plan.inputs import Layout, Work
from keepstep.trainer.plan.speed import Speed, Step

_FINE_TUNING_BATCH = 32
_MOST_MICRO_TOKENS = 2**17
_FEWEST_CONTEXT_TOKENS = 8192  # per rank, under context parallelism; fewer tokens would make the matmuls too small


class Outcome(NamedTuple):
    """The estimates for one layout: its memory, step time, failures and duration."""

    layout: Layout
    batch: int  # sequences
    nodes: int
    memory: memory.Memory
    fits: bool
    step: Step
    upkeep: failures.Upkeep
    days: float

    @property
    def node_days(self) -> float:
        return (self.nodes + self.upkeep.spares) * self.days


def _good_batch(work: Work, tokens: int) -> int:
    """A global batch, in sequences, from DeepSeek's fit of batch size to training FLOPs (arXiv 2401.02954)."""
    if work.model.is_pretrained or work.frozen:
        return _FINE_TUNING_BATCH
    return max(1, round(0.292 * (6 * work.model.parameters * tokens) ** 0.3271 / work.seq_len))


class Search:
    def __init__(self, work: Work, tokens: int, fixed: Mapping[str, Any], correction: float = 1) -> None:
        """`fixed` holds what the search must not vary: fields of `Layout`, `batch` and `spares`.

        Step times are multiplied by `correction`.
        """
        if work.config.parallel.offload_optimizer:  # only ZeRO-3 can
            fixed = {**fixed, "kind": "zero3"}
        self._work, self._speed, self._tokens, self._fixed = work, Speed(work, correction), tokens, fixed
        self.room = 2**30 * (work.config.hardware.memory_gib or 0) * (1 - work.config.plan.reserve)  # bytes
        self._least_node_days = tokens * self._speed.least_seconds / work.per_node / failures.DAY
        self.batch: int = fixed.get("batch") or _good_batch(work, tokens)

    def evaluate(self, layout: Layout, batch: int | None = None) -> Outcome:
        work, batch, nodes = self._work, batch or layout.batch, layout.gpus // self._work.per_node
        needs, step = memory.of(work, layout), self._speed.of(layout)
        upkeep = failures.of(work, nodes, sum(step), self._fixed.get("spares"))
        seconds = math.ceil(self._tokens / (batch * work.seq_len)) * sum(step) / max(upkeep.goodput, 1e-9)
        return Outcome(layout, batch, nodes, needs, self._fits(layout), step, upkeep, seconds / failures.DAY)

    def on(self, nodes: int) -> list[Outcome]:
        """Every layout that fits in memory on this many nodes, the fastest first."""
        layouts = filter(None, (self._on_nodes(shape, nodes) for shape in self._shapes()))
        return sorted(map(self.evaluate, filter(self._fits, layouts)), key=lambda outcome: outcome.days)

    def smallest(self, days: float = math.inf) -> list[Outcome]:
        """Each layout on the fewest nodes where it fits in memory and ends within `days`, best first.

        If none ends in time, returns the late ones, fastest first.
        """
        found, late, most = list[Outcome](), list[Outcome](), self._work.config.plan.max_nodes
        quickest = math.inf
        for shape in self._shapes():
            largest = self._first(shape, most, 1)
            last = largest.gpus // self._work.per_node if largest else 0
            if not (largest and last) or self._least_node_days / last > max(days, quickest) or not self._fits(largest):
                continue
            # Start at a quarter of the largest node count or below, since more nodes may be slower.
            nodes = max(1, min(int(self._least_node_days / days), last // 4))
            while layout := self._first(shape, nodes, last):
                nodes = layout.gpus // self._work.per_node
                if not self._fits(layout):
                    wanted = nodes * 9 // 8
                elif (outcome := self.evaluate(layout)).days <= days:
                    found.append(outcome)
                    # A much larger cluster would not be listed as a runner-up.
                    most = min(most, max(nodes + 1, nodes * 5 // 4))
                    break
                else:  # jump to the node count that perfect scaling would need
                    late.append(outcome)
                    quickest = min(quickest, outcome.days)
                    wanted = min(4 * nodes, int(nodes * outcome.days / days))
                if nodes == last:
                    break
                nodes = min(last, max(nodes + 1, wanted))
        found.sort(key=lambda outcome: (outcome.nodes, outcome.days))
        return found or sorted(late, key=lambda outcome: outcome.days)

    def with_least_memory(self) -> Outcome:
        """The layout that needs the least memory, to report when none fits."""
        layouts = filter(None, (self._first(shape, self._work.config.plan.max_nodes, 1) for shape in self._shapes()))
        if not (layout := min(layouts, key=lambda layout: sum(memory.of(self._work, layout)), default=None)):
            raise UserError(
                f"No layout divides a batch of {self.batch} among whole nodes. Try another train.global_batch."
            )
        return self.evaluate(layout)

    def _fits(self, layout: Layout) -> bool:
        work, nodes = self._work, layout.gpus / self._work.per_node
        return work.offloaded_bytes / nodes <= work.host_bytes and sum(memory.of(work, layout)) <= self.room

    def _shapes(self) -> Iterator[Layout]:
        """Candidate layouts with a data-parallel size of 1, the likeliest first."""
        work, model = self._work, self._work.model
        refuses_tp = model.is_external or work.config.adapter.kind == "qlora" or work.config.precision.is_block_scaled
        max_tp = 1 if refuses_tp else math.gcd(work.per_node, model.n_heads, model.kv_heads, model.ffn, work.seq_len)
        choices: dict[str, list[Any]] = {
            "pp": [1] if model.is_external else [1, 2, 4, 8, 16],
            "stages": [1, 2, 4],
            "kind": ["fsdp", "hsdp", "ddp"],
            "tp": [n for n in range(1, min(max_tp, 8) + 1) if max_tp % n == 0],
            "cp": [n for n in (1, 2, 4, 8, 16) if n == 1 or self._suits_context_parallelism(n)],
            "ep": [n for n in (1, 2, 4, 8, 16, 32, 64) if n == 1 or self._suits_expert_parallelism(n)],
            "recompute": ["none", "selective", "full"],
            "micro": [n for n in (1, 2, 4, 8, 16, 32, 64) if n == 1 or n * work.seq_len <= _MOST_MICRO_TOKENS],
        }
        choices |= {key: [value] for key, value in self._fixed.items() if key in choices}
        for pp, stages, kind, tp, cp, ep, recompute, micro in itertools.product(*choices.values()):
            if pp == 1 and stages == choices["stages"][0]:
                stages = 1
            elif pp == 1 or pp * stages > model.n_layers:
                continue
            needless = pp > 1 and micro > 1 and micro * work.seq_len > 16384 and "micro" not in self._fixed
            needless |= kind == "hsdp" and tp == work.per_node and "kind" not in self._fixed  # the same as ddp
            needless |= cp > 1 and micro > 1 and "cp" not in self._fixed and "micro" not in self._fixed
            if not (needless or (kind == "zero3" and tp * cp * pp * ep > 1) or work.seq_len % (tp * cp)):
                yield Layout(kind, 1, 1, tp, pp, stages, recompute, micro, pp, cp, ep)

    def _suits_context_parallelism(self, parts: int) -> bool:
        model, is_long = self._work.model, self._work.seq_len // parts >= _FEWEST_CONTEXT_TOKENS
        return is_long and model.n_heads % parts == 0 and not model.is_external

    def _suits_expert_parallelism(self, parts: int) -> bool:
        return self._work.survey.has_standard_experts and self._work.survey.experts % parts == 0

    def _first(self, shape: Layout, start: int, end: int) -> Layout | None:
        """`shape` on the first node count from `start` to `end` (upward or downward) on which it is valid."""
        per_node, group = self._work.per_node, shape.tp * shape.cp * shape.pp
        widest = self.batch * (1 if "batch" in self._fixed else 2) // (shape.micro * shape.pp) or 1
        most = widest * group // per_node or 1
        counts = range(start, min(end, most) + 1) if start <= end else range(min(start, most), end - 1, -1)
        whole = (count for count in counts if count * per_node % group == 0)
        if "batch" in self._fixed:
            whole = (count for count in whole if self.batch % (count * per_node // group) == 0)
        return next(filter(None, (self._on_nodes(shape, count) for count in whole)), None)

    def _on_nodes(self, shape: Layout, nodes: int) -> Layout | None:
        """`shape` with data parallelism added to fill `nodes`. None if it is invalid there, or a duplicate."""
        data, odd = divmod(nodes * self._work.per_node, shape.tp * shape.pp)
        if odd or not data or data % shape.cp or data % shape.ep:
            return None
        in_a_node = math.gcd(self._work.per_node // shape.tp, data)
        shards = {"ddp": 1, "hsdp": self._fixed.get("shards", in_a_node)}.get(shape.kind, data)
        unit = shape.pp if shape.stages > 1 else 1
        passes = max(shape.pp, round(self.batch / (data // shape.cp * shape.micro * unit)) * unit)
        layout = shape._replace(replicas=data // shards, shards=shards, passes=passes)
        if "batch" in self._fixed:
            allowed = layout.batch == self.batch
        else:  # a batch of up to twice the best size costs little
            allowed = layout.batch <= 2 * self.batch or shape.micro * passes == 1
        same_as_another = shape.kind == "hsdp" and shards in (1, data) and "kind" not in self._fixed
        return layout if allowed and not (data % shards or same_as_another) else None
