"""The planner's explanations: why a request cannot be met, what to change, and warnings about a plan."""

from collections.abc import Sequence

from keepstep.checkpoint.cadence import SLOTS
from keepstep.trainer.config import dims
from keepstep.trainer.plan import overrides
from keepstep.trainer.plan.inputs import Work
from keepstep.trainer.plan.search import Outcome
from keepstep.utils.units import show_size

_FABRIC_SHARE = 0.15  # warn if a step spends more than this share waiting on one interconnect
_MORE_GOODPUT = "more launcher.spares, a longer launcher.time or a higher plan.storage_gb_s"


def too_large(work: Work, chosen: Outcome, room: float, others: Sequence[Outcome]) -> str:
    """Explains that `chosen` does not fit in memory, and suggests the first of `others`, the layouts that do fit."""
    needs, gpus = sum(chosen.memory) / 2**30, chosen.layout.gpus
    text = f"The run does not fit: each GPU needs {needs:,.1f} GiB, and has room for {room / 2**30:,.1f}."
    if (share := work.offloaded_bytes / chosen.nodes) > work.host_bytes:
        text = f"The run does not fit: each host needs {show_size(share)}, and has {show_size(work.host_bytes)}."
    elif work.state_bytes > gpus * room and not work.offloaded_bytes:
        text += f" The state alone takes {show_size(work.state_bytes)}, and the GPUs have {show_size(gpus * room)}."
    if not others:
        remedy = "parallel=fsdp with no offloading" if work.offloaded_bytes else "another train.global_batch"
        return f"{text} No layout does. Try a shorter data.seq_len, {remedy}, or larger GPUs."
    layout = " ".join(overrides.as_arguments(overrides.of_layout(work.config.parallel, others[0].layout)))
    return f"{text} This would fit, and take {others[0].days:,.1f} days: {layout} launcher.nodes={others[0].nodes}"


def late(work: Work, fastest: Outcome, layout_given: bool) -> str:
    """Explains why even the fastest layout misses `plan.days`, and what would help."""
    plan = work.config.plan
    if fastest.upkeep.goodput < 0.5:
        why, remedies = f"goodput is {fastest.upkeep.goodput:.0%}", [_MORE_GOODPUT]
    elif fastest.nodes > 0.7 * plan.max_nodes:
        why, remedies = f"plan.max_nodes={plan.max_nodes} allows no more", ["a higher plan.max_nodes"]
    else:
        why = f"a batch of {fastest.batch:,} sequences keeps no more GPUs busy"
        remedies = ["a larger train.global_batch that has many divisors"]
    if work.config.hardware.fp8_tflops and not (work.config.precision.is_narrow or work.config.adapter.kind == "qlora"):
        remedies.append("precision=fp8")
    if layout_given:
        remedies.append("leaving the layout's keys out")
    return (
        f"The run cannot end in {plan.days:g} days: {why}. The fastest layout takes {fastest.days:,.3g} days on "
        f"{fastest.layout.gpus:,} GPUs. Raise plan.days, or try fewer plan.tokens, or {', or '.join(remedies)}."
    )


def warnings(work: Work, chosen: Outcome) -> list[str]:
    step, found = chosen.step, []
    for key, seconds, remedy in (
        ("network_gbit_s", step.between_nodes, "parallel=hsdp"),
        ("link_gb_s", step.inside_nodes, "a smaller parallel.tp"),
    ):
        if (share := seconds / sum(step)) > _FABRIC_SHARE:
            found.append(
                f"The interconnect limits the speed: {share:.0%} of a step waits on hardware.{key}. "
                f"Try a larger train.micro_batch, or {remedy}."
            )
    if chosen.upkeep.goodput < 0.8:
        found.append(f"Goodput is low. Try {_MORE_GOODPUT}.")
    if chosen.batch % 2 and chosen.batch == work.config.train.global_batch > 1:
        found.append(f"train.global_batch={chosen.batch} divides among few layouts. Try a multiple of 8.")
    if (held := (SLOTS * work.checkpoint_bytes + work.offloaded_bytes) / chosen.nodes) > work.host_bytes:
        found.append(
            f"With all tiers a host needs {show_size(held)}, and has {show_size(work.host_bytes)}. "
            "The run would take fewer snapshots than this plan counts on."
        )
    return (found if chosen.fits else []) + _emulation(work)


def _emulation(work: Work) -> list[str]:
    if not work.emulated:
        return []
    has_kernels = work.config.hardware.fp4_tflops
    why = f"the model's widths are not multiples of {dims.TILE}" if has_kernels else "this GPU has no such matmuls"
    return [
        f"precision={work.config.precision.kind} is only emulated, since {why}. "
        "The run is slower than in BF16, and probably slower than this plan says."
    ]
