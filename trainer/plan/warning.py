"""The warning at submission that a run will not fit in memory, with a layout that would."""

from dataclasses import replace

import psutil

from keepstep.launch import gpu_health
from keepstep.trainer.config import Config
from keepstep.trainer.plan import hardware, memory, overrides
from keepstep.trainer.plan.inputs import Layout, Work
from keepstep.trainer.plan.search import Search


def of(config: Config) -> str | None:
    """The warning, or None if the run fits or its needs or the memory of its devices are not known."""
    launcher, local = config.launcher, config.launcher.kind == "local"
    card = gpu_health.card() if local and config.train.device != "cpu" else None
    on_gpus = config.train.device != "cpu" and bool(card if local else launcher.gpus or config.hardware.name)
    if not (on_gpus or local):  # the memory of a cluster's CPU nodes is not known here
        return None
    if config.model.is_external:
        return None
    named, config = config.hardware.name, hardware.filled(config, card[0] if card else "")
    where = f"each {config.hardware.name}" + ("" if named else " (name your GPU with hardware=)")
    if local:
        size = card[1] if card else psutil.virtual_memory().total / config.ranks
        where, train = "each GPU" if card else "each worker", replace(config.train, device="cuda" if card else "cpu")
        config = replace(config, hardware=replace(config.hardware, memory_gib=size / 2**30), train=train)
    work, batch = Work(config), config.train.global_batch
    search = Search(work, config.steps * batch * work.seq_len, {"batch": batch})
    if (share := work.offloaded_bytes / launcher.nodes) > work.host_bytes:
        return f"This will probably not fit: the optimizer takes {share / 2**30:,.0f} GiB of each host. Add nodes."
    if (needs := sum(memory.of(work, Layout.of(config)))) <= search.room:
        return None
    text = f"This will probably not fit: it needs {needs / 2**30:,.1f} GiB, "
    text += f"and {where} has room for {search.room / 2**30:,.1f}."
    if not (found := search.on(launcher.nodes) or ([] if local else search.smallest())):
        return f"{text} No layout does with this train.global_batch. `keepstep plan` can size a cluster."
    settings = overrides.of_layout(config.parallel, found[0].layout)
    if found[0].nodes != launcher.nodes:
        settings["launcher.nodes"] = found[0].nodes
    return f"{text} This would: {' '.join(overrides.as_arguments(settings))}"
