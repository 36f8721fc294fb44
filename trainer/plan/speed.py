"""Estimates a step's time, split by what it is spent on. docs/guides/planning.md has the formulas."""

from typing import NamedTuple

from keepstep.trainer.config.hardware import Hardware
from keepstep.trainer.plan.inputs import Layout, Work

_FP32_SLOWER = 15  # times slower than BF16, since fp32 does not use the tensor cores
_RAMP = 256  # a matmul with a dimension of this size runs at half the full rate
# Values read or written outside the matmuls in a forward pass, per element of (the residual stream, the FFN).
_TRAFFIC = {True: (12, 3), False: (36, 5)}  # by whether the model is compiled
_ROW_TRAFFIC = 8  # likewise per element of a token's row for one expert: it is sorted, sorted back and summed
_LOGIT_BYTES = {True: 10, False: 30}  # by whether the loss is fused
# Bytes moved per value into or out of a matmul below BF16: its amax, and a row-major and a column-major cast.
_CAST_BYTES = 10


class Step(NamedTuple):
    arithmetic: float
    memory_traffic: float
    inside_nodes: float  # collectives that do not overlap with compute
    between_nodes: float
    pipeline_bubble: float


def _narrow_tflops(kind: str, hardware: Hardware, best: float) -> float:
    """The best matmul TFLOP/s in a format below BF16, given `best`, the rate in BF16.

    NVFP4 is assumed to reach the same fraction of its peak as FP8 does.
    """
    assert hardware.bf16_tflops
    peak = hardware.fp8_tflops or hardware.bf16_tflops
    fp8 = min(hardware.matmul_fp8_tflops or 0.7 * peak, best * peak / hardware.bf16_tflops)
    return fp8 * hardware.fp4_tflops / peak if kind == "nvfp4" and hardware.fp4_tflops else fp8


class Speed:
    def __init__(self, work: Work, correction: float = 1) -> None:
        """All times are multiplied by `correction`."""
        hardware = work.config.hardware
        assert hardware.bf16_tflops and hardware.memory_tb_s and hardware.link_gb_s and hardware.network_gbit_s
        plan, best = work.config.plan, min(hardware.matmul_tflops or 0.8 * hardware.bf16_tflops, hardware.bf16_tflops)
        self._work, self._correction, self._hop = work, correction, plan.hop_microseconds * 1e-6
        slower = _FP32_SLOWER if work.size == 4 else 1
        self._rate = 1e12 * best * plan.matmul_efficiency / slower
        narrow = best if work.emulated else _narrow_tflops(work.config.precision.kind, hardware, best)
        self._narrow_rate = 1e12 * narrow * plan.matmul_efficiency
        self._attention_rate = 1e12 * min(hardware.attention_tflops or 0.42 * best, 0.75 * best) / slower
        self._bandwidth = 1e12 * hardware.memory_tb_s * plan.memory_efficiency
        self._link = 1e9 * hardware.link_gb_s * plan.fabric_efficiency
        self._network = 1e9 / 8 * hardware.network_gbit_s * plan.fabric_efficiency
        fastest = max(self._rate, self._narrow_rate) if work.narrow_parameters else self._rate
        self._flops_per_weight = 4 if work.frozen else 6  # per token; frozen weights need no gradient
        # A lower bound on the GPU seconds per token.
        self.least_seconds = correction * self._flops_per_weight * work.model.n_layers * work.block / fastest

    def of(self, layout: Layout) -> Step:
        work, tp, passes, tokens = self._work, layout.tp, layout.passes, self._work.tokens(layout)
        (block, block_traffic, tp_comm), (head, head_traffic) = self._block(layout), self._head(layout)
        stage = max(work.stages(layout), key=lambda s: s.layers * (block + block_traffic + tp_comm) + s.head * head)
        arithmetic = tokens * (stage.layers * block + stage.head * head)
        traffic = tokens * (stage.layers * block_traffic + stage.head * head_traffic)
        tp_comm *= tokens * stage.layers
        cp_comm = stage.layers * self._all_to_all_seconds(layout)
        ep_comm = stage.layers * self._dispatch_seconds(layout)
        if work.survey.balance_weight and work.config.loss.balance_over == "batch":
            # All micro-batches but the first are routed ahead, in a forward pass.
            ahead = 1 + (passes - 1) / passes / (3 if layout.recompute == "none" else 4)
            arithmetic, traffic, ep_comm = ahead * arithmetic, ahead * traffic, ahead * ep_comm
        busy = arithmetic + traffic + tp_comm + cp_comm + ep_comm  # for one micro-batch

        trained = (stage.layers * work.block_trained + (0 if work.frozen else stage.tables * work.table)) / tp
        gathers_fp8 = work.fp8 and work.config.precision.scaling == "tensorwise" and layout.kind != "zero3"
        fp8_saves = work.narrow_parameters if gathers_fp8 and not work.frozen else 0
        in_use = (stage.layers * (work.block_bytes - fp8_saves) + work.size * stage.tables * work.table) / tp
        gather, scatter = (self._ring(count, layout.shards, tp, stage.layers) for count in (in_use, 4 * trained))
        of_experts, expert_share = layout.of_experts, stage.layers / layout.ep
        experts_trained = expert_share * work.experts_trained
        calls = stage.layers if layout.ep > 1 else 0  # undivided experts travel with their block
        gather += self._ring(expert_share * work.size * work.experts, of_experts.shards, layout.ep, calls)
        scatter += self._ring(4 * experts_trained, of_experts.shards, layout.ep, calls)
        if layout.pp > 1:  # once a step, with no compute to overlap
            sharding = gather + scatter
        else:  # all but one block's collectives overlap with each forward and backward pass
            exposed = max(0, gather - busy / 3) + max(0, gather + scatter - 2 * busy / 3)
            sharding = passes * (exposed + (gather + scatter) / stage.layers)
        all_reduce = 2 * self._ring(4 * trained / layout.shards, layout.replicas, tp * layout.shards, stage.layers)
        stride = layout.ep * of_experts.shards
        all_reduce += 2 * self._ring(4 * experts_trained / of_experts.shards, of_experts.replicas, stride, calls)
        all_reduce = max(all_reduce / stage.layers, all_reduce - 2 * busy / 3 if layout.pp == 1 else all_reduce)
        near = tp * layout.shards * layout.replicas * layout.pp <= work.per_node
        sending = 2 * layout.stages * tokens * work.dim * work.size / tp / (self._link if near else self._network)
        sending *= passes if layout.pp > 1 else 0
        waits = [passes * tp_comm, 0.0]  # indexed by whether the traffic crosses nodes
        waits[tp * layout.shards > work.per_node] += sharding
        waits[tp * layout.shards * layout.replicas > work.per_node] += all_reduce
        waits[tp * layout.cp > work.per_node] += passes * cp_comm
        waits[layout.ep > work.per_node] += passes * ep_comm
        waits[not near] += sending

        offloaded = work.config.parallel.offload_optimizer
        seconds_per_byte = 1 / (1e9 * work.config.plan.host_gb_s if offloaded else self._bandwidth)
        updated = trained / layout.shards + experts_trained / of_experts.shards
        update = updated * seconds_per_byte * 40  # the optimizer moves 40 bytes per parameter
        bubble = (layout.pp - 1) / layout.stages * busy
        times = passes * arithmetic, passes * traffic + update, *waits, bubble
        return Step(*(self._correction * seconds for seconds in times))

    def _block(self, layout: Layout) -> tuple[float, float, float]:
        """One block's seconds per token, forward and backward: arithmetic, memory traffic, and TP collectives."""
        work, tp, tokens = self._work, layout.tp, self._work.tokens(layout)
        again = {"none": 0, "selective": work.recomputed_share, "full": 1}[layout.recompute]
        small = 1 + _RAMP / tokens + _RAMP * tp / (work.q + work.ffn) + _RAMP / work.dim
        narrow = work.narrow_parameters
        forward = 2 * small * ((work.block - narrow) / self._rate + narrow / self._narrow_rate)
        # The causal mask halves attention's FLOPs, and its backward pass takes 2.5 times the forward.
        attention = (3.5 + (layout.recompute == "full")) * 2 * work.seq_len * work.q / self._attention_rate
        (stream, inner), rounds = _TRAFFIC[work.compiles_blocks(layout)], 3 + (layout.recompute != "none")
        values = stream * work.dim + inner * work.ffn + sum(layer.inputs + 2 * layer.outputs for layer in work.adapted)
        if work.experts:
            values += _ROW_TRAFFIC * work.survey.experts_per_token * work.dim
        moved: float = rounds * work.size * values + _CAST_BYTES * work.narrow_widths
        if work.config.adapter.kind == "qlora":  # NF4 is unpacked for each use
            moved += rounds * 3 * work.block / tokens
        collectives = {"none": 8, "selective": 10, "full": 11}[layout.recompute]
        tp_comm = collectives * self._ring(tokens * work.dim * work.size, tp, 1, 1)
        return ((3 - work.frozen + again) * forward + attention) / tp, moved / self._bandwidth / tp, tp_comm / tokens

    def _all_to_all_seconds(self, layout: Layout) -> float:
        """Seconds of context parallelism's all-to-alls, for one block and micro-batch. Nothing overlaps them."""
        work, rounds = self._work, 2 + (layout.recompute != "none")
        count = work.tokens(layout) * work.all_to_all_values(layout) * work.size / layout.tp
        rate = self._link if layout.tp * layout.cp <= work.per_node else self._network
        return rounds * (layout.cp - 1) * (count / layout.cp / rate + 4 * self._hop)

    def _dispatch_seconds(self, layout: Layout) -> float:
        """Seconds of expert parallelism's all-to-alls, for one block and micro-batch, if the load is even."""
        work, rounds = self._work, 4 + 2 * (layout.recompute != "none")
        count = work.tokens(layout) * work.survey.experts_per_token * work.dim * work.size
        rate = self._link if layout.ep <= work.per_node else self._network
        return rounds * (layout.ep - 1) * (count / layout.ep / rate + self._hop)

    def _head(self, layout: Layout) -> tuple[float, float]:
        work, tp = self._work, layout.tp
        moved = _LOGIT_BYTES[work.compiled and tp == 1 and not work.config.plan.logit_bytes] * work.vocab
        return self._flops_per_weight * work.table / self._rate / tp, moved / self._bandwidth / tp

    def _ring(self, count: float, ranks: int, stride: int, calls: int) -> float:
        """Seconds to all-gather or reduce-scatter `count` bytes over ranks `stride` apart, each with its own NIC."""
        local = max(1, self._work.per_node // stride)
        rate = self._link if ranks <= local else min(self._link, local * self._network)
        return (ranks - 1) * (count / ranks / rate + calls * self._hop)
