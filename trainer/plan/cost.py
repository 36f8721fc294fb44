"""Estimates a run's storage, host memory, energy and cost."""

import math

from keepstep.checkpoint.cadence import MOST_SLOTS, PEER_BUFFERS, SLOTS
from keepstep.run.files import JsonDict
from keepstep.trainer.plan.failures import DAY
from keepstep.trainer.plan.inputs import Work
from keepstep.trainer.plan.search import Outcome

_HOURS_PER_YEAR = 8766


def storage(work: Work, outcome: Outcome, tokens: int) -> JsonDict:
    """The run's storage and host memory needs, in bytes."""
    one, every, nodes = work.checkpoint_bytes, outcome.upkeep.every, outcome.nodes
    on_disk, shared = one / nodes * min(2, nodes), work.config.checkpoint.shared
    milestones = tokens // (outcome.batch * work.seq_len * shared.keep_every) if shared.keep_every else 0
    saves = DAY / every["shared"] + DAY / outcome.upkeep.job_seconds + milestones / outcome.days
    return {
        "data": tokens * (2 if work.vocab <= 2**16 and not work.model.source else 4),
        "checkpoint": one,
        "checkpoints_kept": one * (shared.keep + 1 + milestones),
        "shared_writes_per_day": one * saves,
        "shared_bytes_per_s": one * saves / DAY,
        "local_disk_per_node": 2 * on_disk,
        "local_writes_per_day_per_node": on_disk * DAY / every["local"],
        "host_memory_per_node": (MOST_SLOTS + PEER_BUFFERS if math.isfinite(every["peer"]) else SLOTS) * one / nodes,
        "offloaded_per_node": work.offloaded_bytes / nodes,
    }


def cost(work: Work, outcome: Outcome) -> JsonDict:
    """Energy and cost of the nodes and spares over the whole run. A figure is None if its inputs are not known."""
    hardware, plan, hours = work.config.hardware, work.config.plan, 24 * outcome.node_days
    share = work.per_node / hardware.gpus_per_node  # the prices are for a whole node
    kw = hardware.watts and work.per_node * hardware.watts * plan.power_overhead / 1000
    power = kw and kw * plan.price_per_kwh  # power, fixed and rent are costs per node-hour
    yearly_share = 1 / plan.life_years + plan.upkeep_per_year  # the yearly cost, as a share of the purchase price
    fixed = hardware.node_price and share * hardware.node_price * yearly_share / _HOURS_PER_YEAR
    rent = hardware.node_rent_per_month and share * hardware.node_rent_per_month * 12 / _HOURS_PER_YEAR
    break_even = fixed / (rent - power) if fixed and rent and power is not None and rent > power else None
    return {
        "megawatt_hours": kw and kw * hours / 1000,
        "owned": (fixed / plan.utilisation + power) * hours if fixed and power is not None else None,
        "rented": rent and rent * hours,
        "break_even_utilisation": break_even,
    }
