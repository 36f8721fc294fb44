"""Keeps the module paths and names of earlier releases importable, each with a DeprecationWarning.

`MOVED` is the one table from old to new. `trainer` and `launch` call `install` when they are imported. An old module
path gives the new module itself, so setting an attribute through it works too.
"""

import importlib
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Keys and values are "module" or "module:name". A name that has moved with its module needs no entry.
MOVED = {
    "launch.branch": "launch.config.branch",
    "launch.check": "launch.cli.check",
    "launch.checkpoints": "launch.records.checkpoints",
    "launch.checkpoints:show": "launch.cli.checkpoints:show",
    "launch.code": "launch.records.code",
    "launch.compose": "launch.config.compose",
    "launch.data.command": "launch.cli.data",
    "launch.data.prepare:work": "launch.data.pool:work",
    "launch.display": "launch.monitoring.display",
    "launch.exclusions": "launch.records.exclusions",
    "launch.exclusions:main": "launch.cli.nodes:main",
    "launch.identity": "launch.config.identity",
    "launch.jobs": "launch.records.jobs",
    "launch.jobs:live": "launch.schedulers.liveness:live",
    "launch.jobs:is_live": "launch.schedulers.liveness:is_live",
    "launch.jobs:slurm_state": "launch.schedulers.slurm.controller:slurm_state",
    "launch.jobs:refuse_if_live": "launch.schedulers.liveness:refuse_if_live",
    "launch.jobs:claim": "launch.schedulers.liveness:claim",
    "launch.journal": "keepstep.run.journal",
    "launch.layouts": "launch.config.layouts",
    "launch.leader.catalog": "launch.recovery.catalog",
    "launch.leader.checkup": "launch.leader.preflight",
    "launch.leader.claims": "launch.records.claims",
    "launch.leader.evidence": "launch.recovery.diagnosis",
    "launch.leader.evidence:lying_node": "launch.recovery.diagnosis:node_with_bad_values",
    "launch.leader.leader:T": "launch.leader.loop:T",
    "launch.leader.leader:Seat": "launch.leader.term:Term",
    "launch.leader.muster": "launch.leader.rendezvous",
    "launch.leader.muster:Outvoted": "launch.leader.term:Outvoted",
    "launch.leader.muster:Muster": "launch.leader.rendezvous:Assembly",
    "launch.leader.muster:take_over": "launch.leader.rendezvous:Rendezvous.take_over",
    "launch.leader.muster:gather": "launch.leader.rendezvous:Rendezvous.gather",
    "launch.leader.muster:new_round": "launch.leader.rendezvous:Rendezvous.new_round",
    "launch.leader.outlets": "launch.leader.exporters",
    "launch.leader.outlets:Outlets": "launch.leader.exporters:Exporters",
    "launch.leader.source": "launch.leader.resume",
    "launch.leader.source:Source": "launch.leader.resume:ResumePoint",
    "launch.leader.verdict": "launch.leader.actions",
    "launch.leader.verdict:End": "launch.leader.actions:JobEnd",
    "launch.ledger": "launch.monitoring.goodput",
    "launch.ledger:Ledger": "launch.monitoring.goodput:GoodputLedger",
    "launch.local": "launch.schedulers.local",
    "launch.local:run": "launch.schedulers.local:run_agents",
    "launch.logs": "launch.cli.logs",
    "launch.node.agent": "launch.agent.agent",
    "launch.node.copier": "launch.agent.copier",
    "launch.node.forkserver": "launch.agent.forkserver",
    "launch.node.health": "launch.gpu_health",
    "launch.node.health:storage": "launch.agent.checks:storage",
    "launch.node.host": "launch.agent.host",
    "launch.node.main": "launch.agent.main",
    "launch.node.memory": "launch.agent.memory",
    "launch.node.room": "launch.agent.capacity",
    "launch.node.room:Room": "launch.agent.capacity:Capacity",
    "launch.node.scratch": "launch.agent.scratch",
    "launch.node.slots": "launch.agent.slots",
    "launch.node.telemetry": "launch.agent.telemetry",
    "launch.node.workers": "launch.agent.workers",
    "launch.optimizer": "launch.config.optimizer",
    "launch.optimizer:file_of": "launch.records.code:file_of",
    "launch.plan.answer": "launch.plan.estimate",
    "launch.plan.bill": "launch.plan.cost",
    "launch.plan.main": "launch.cli.plan",
    "launch.plan.sheet": "launch.plan.render",
    "launch.plan.work": "launch.plan.workload",
    "launch.pretrained": "launch.config.pretrained",
    "launch.processes:cores": "launch.schedulers:cores",
    "launch.processes:die_with": "keepstep.worker.forkserver:die_with",
    "launch.recovery:Failure": "launch.recovery.policy:Failure",
    "launch.recovery:Limits": "launch.recovery.policy:Limits",
    "launch.recovery:Known": "launch.recovery.policy:RecoveryState",
    "launch.recovery:Plan": "launch.recovery.policy:Plan",
    "launch.recovery:share_of_vote": "launch.recovery.policy:share_of_vote",
    "launch.recovery:decide": "launch.recovery.policy:decide",
    "launch.refusals": "launch.config.validate",
    "launch.resolve": "launch.config.resolve",
    "launch.scheduler": "launch.schedulers.slurm.controller",
    "launch.scheduler:Standing": "launch.schedulers.base:JobStatus",
    "launch.scheduler:lead_time": "launch.schedulers.deadline:lead_time",
    "launch.slurm": "launch.schedulers.slurm.sbatch",
    "launch.slurm:require": "launch.schedulers:require",
    "launch.start": "launch.cli.start",
    "launch.start:run": "launch.cli.run:main",
    "launch.start:resume": "launch.cli.resume:main",
    "launch.status": "launch.monitoring.status",
    "launch.status:main": "launch.cli.status:main",
    "launch.status:amend": "launch.records.state:amend",
    "launch.status:stop": "launch.cli.stop:stop",
    "launch.succession": "launch.schedulers.slurm.resubmit",
    "launch.trial": "launch.drill.trial",
    "launch.views.charts": "launch.monitoring.charts",
    "launch.views.history": "launch.monitoring.history",
    "launch.views.prometheus": "launch.monitoring.prometheus",
    "launch.views.report": "launch.monitoring.report",
    "launch.views.wandb": "launch.monitoring.wandb",
    "launch.words": "launch.monitoring.format",
    "trainer.checkpoint.boxes": "keepstep.checkpoint.boxes",
    "trainer.checkpoint.cadence": "keepstep.checkpoint.cadence",
    "trainer.checkpoint.copies": "keepstep.checkpoint.copies",
    "trainer.checkpoint.layout": "keepstep.checkpoint.layout",
    "trainer.checkpoint.load": "keepstep.checkpoint.load",
    "trainer.checkpoint.local": "keepstep.checkpoint.local",
    "trainer.checkpoint.manifest": "keepstep.checkpoint.manifest",
    "trainer.checkpoint.reader": "keepstep.checkpoint.reader",
    "trainer.checkpoint.rows": "keepstep.checkpoint.rows",
    "trainer.checkpoint.saver": "keepstep.checkpoint.manager",
    "trainer.checkpoint.saver:Saver": "keepstep.checkpoint.manager:CheckpointManager",
    "trainer.checkpoint.shared": "keepstep.checkpoint.shared",
    "trainer.checkpoint.snapshot": "keepstep.checkpoint.snapshot",
    "trainer.data.readers:open_parquet": "trainer.data.sources:open_parquet",
    "trainer.errors": "keepstep.errors",
    "trainer.errors:Damage": "keepstep.errors:RunError",
    "trainer.files": "keepstep.run.files",
    "trainer.folder:FORMAT": "keepstep.run.folder:FORMAT",
    "trainer.guard": "trainer.anomaly",
    "trainer.guard:Guard": "trainer.anomaly:AnomalyDetector",
    "trainer.hardware": "trainer.config.hardware",
    "trainer.link": "keepstep.protocol.client",
    "trainer.link:Phase": "keepstep.protocol.messages:Phase",
    "trainer.link:Link": "keepstep.protocol.client:AgentClient",
    "trainer.model.shape": "trainer.config.shape",
    "trainer.parallel.adamw": "trainer.optim.adamw",
    "trainer.parallel.custom": "trainer.optim.custom",
    "trainer.parallel.degrees": "trainer.config.dims",
    "trainer.parallel.degrees:Degrees": "trainer.config.dims:ParallelDims",
    "trainer.parallel.engine:WEIGHTS": "keepstep.checkpoint.shards:WEIGHTS",
    "trainer.parallel.engine:Piece": "keepstep.checkpoint.shards:TensorShard",
    "trainer.parallel.holding": "trainer.parallel.param_shard",
    "trainer.parallel.holding:Holding": "trainer.parallel.param_shard:ParamShard",
    "trainer.parallel.stopwatch": "keepstep.utils.stopwatch",
    "trainer.parallel.world": "keepstep.world",
    "trainer.progress": "keepstep.checkpoint.progress",
    "trainer.restore:restore": "keepstep.session:Session.restore",
    "trainer.loop:evaluate": "trainer.evaluation:evaluate",
    "trainer.schedule": "trainer.optim.schedule",
    "trainer.schema": "trainer.config.schema",
    "trainer.selftest": "keepstep.worker.selftest",
    "trainer.units": "keepstep.utils.units",
    "trainer.wire": "keepstep.protocol.channel",
    "trainer.wire:Message": "keepstep.run.files:JsonDict",
    "trainer.wire:background": "keepstep.utils.threads:background",
}

# Packages of which only the members live on.
_EMPTIED = ("launch.node", "launch.views", "trainer.checkpoint")
_WITH_MOVED_NAMES = {old.partition(":")[0] for old in MOVED if ":" in old}


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MOVED or name in _EMPTIED:
            return ModuleSpec(name, _AliasLoader(), is_package=name in _EMPTIED)
        if name not in _WITH_MOVED_NAMES:
            return None
        for finder in sys.meta_path:
            spec = None if finder is _Finder else finder.find_spec(name, path, target)
            if spec and spec.loader:
                spec.loader = _OldNamesLoader(spec.loader)
                return spec
        return None


class _AliasLoader(Loader):
    """Loads a module path that no longer has a file."""

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__
        if old in _EMPTIED:
            _warn(f"{old} is deprecated: its modules have moved.")
            return
        _warn(f"{old} is deprecated. Use {MOVED[old]}.")
        new = importlib.import_module(MOVED[old])
        if old in _WITH_MOVED_NAMES:
            _add_old_names(new, old)
        sys.modules[old] = new


class _OldNamesLoader(Loader):
    """Loads a module that has kept its path, and has lost or renamed some of its names."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _add_old_names(module, module.__name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _add_old_names(module: ModuleType, old_path: str) -> None:
    vars(module)["__getattr__"] = partial(_look_up, old_path)


def _look_up(old_path: str, name: str) -> Any:
    new = MOVED.get(f"{old_path}:{name}")
    if new is None:
        raise AttributeError(f"module {old_path!r} has no attribute {name!r}")
    _warn(f"{old_path}.{name} is deprecated. Use {new.replace(':', '.')}.")
    return pkgutil.resolve_name(new)


def _warn(text: str) -> None:
    warnings.warn(text, DeprecationWarning, stacklevel=3)  # the line that has imported or named it
