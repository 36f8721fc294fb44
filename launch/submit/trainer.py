"""The launch of a run of the built-in trainer."""

import math
from dataclasses import replace
from typing import Self

from keepstep.errors import UserError, warn
from keepstep.launch.config import LaunchConfig
from keepstep.launch.config.schema import key_of
from keepstep.launch.config.urls import is_url
from keepstep.launch.records import configs
from keepstep.launch.records.parents import Parent
from keepstep.launch.setup import identity
from keepstep.launch.submit import compose
from keepstep.launch.submit.launch import Launch, Request
from keepstep.run import files, storage
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config
from keepstep.trainer.data.order import Position
from keepstep.trainer.plan import warning
from keepstep.trainer.setup import (
    branch,
    budget,
    changing,
    consequences,
    data_usage,
    defaults,
    existing,
    external,
    ineffective,
    inherit,
    layouts,
    optimizer,
    own_code,
    pretrained,
    validate,
)
from keepstep.trainer.setup.resolve import absolute, resolve

_MAX_BYTE_VOCAB = 1024  # more rows than any padding of the byte tokenizer's 257 explains
_ADAPTER_SHAPE_KEYS = (
    "adapter.kind",
    "adapter.rank",
    "adapter.alpha",
    "adapter.targets",
    "adapter.tokens",
    "adapter.modules_to_save",
)
_FIXED_KEYS = ("model.", "run.init_", "optim.kind", "optim.custom.", "loss.custom._target_", *_ADAPTER_SHAPE_KEYS)


class TrainerLaunch(Launch):
    config: Config
    given: Config

    @classmethod
    def for_run(cls, given: Config, request: Request, member: str | None) -> Self:
        config, parent = _resolved_for_run(given, member, request.overrides)
        config = defaults.for_run(config, member)
        return cls(RunFolder(identity.folder_of(config, member)), config, given, request, parent=parent)

    @classmethod
    def for_resume(cls, run: RunFolder, given: Config, request: Request) -> Self:
        if request.after_dashes is not None:
            raise UserError("This run has no script, so it takes nothing after --.")
        config = _resolved_for_resume(configs.read_as(Config, run), given, set(request.named))
        if request.update_code:
            _try_updated_code(config)
        elif any(key.startswith("loss.custom") for key in request.named):
            own_code.try_loss(config)
        return cls(run, config, given, request)

    def begin(self) -> None:
        config = self.config
        optimizer.try_out(config)
        own_code.try_loss(config)
        if self.given.train.global_batch == config.train.global_batch:  # else the data or a parent has chosen it
            validate.even_batch(config)
        if config.data.tokenizer == "bytes" and config.model.vocab > _MAX_BYTE_VOCAB:
            warn(f"the model has {config.model.vocab:,} tokens, and data.tokenizer=bytes uses 257. Set a tokenizer.")
        if self.parent:
            self.parent_checkpoint, manifest = branch.find(self.parent.checkpoint)
            branch.check_model(config, self.parent_checkpoint, manifest)
            self.notes += consequences.of_branch(config, self.parent, manifest)
        else:
            self.notes += data_usage.notes(config, Position())

    def inherit(self) -> None:
        config, frozen = self.config, configs.read_as(Config, self.run)
        if config.model.custom and frozen.model.custom:  # the file here may have been edited since
            config = replace(config, resolved=replace(config.resolved, survey=frozen.resolved.survey))
        if frozen.resolved.budget and config.resolved.budget:  # its steps depend on the batches that it has had
            config = budget.continued(config, frozen, changing.point(self.run, config))
        self.config = config

    def proceed(self, frozen: LaunchConfig) -> None:
        assert isinstance(frozen, Config)
        self.config = budget.with_stored_budget(frozen, self.config)
        self.notes += data_usage.notes(self.config, changing.position(self.run, self.config))

    def apply_changes(self) -> None:
        frozen, named, goes_back = (
            configs.read_as(Config, self.run),
            set(self.request.named),
            self.request.step is not None,
        )
        self.config, position = changing.applied(self.run, frozen, self.config, goes_back)
        self.notes += consequences.of_change(self.run, frozen, self.config, position, named, goes_back)
        self.step = position.step

    def ineffective_settings(self) -> list[str]:
        config, named = self.config, set(self.request.named)
        warnings = ineffective.warnings(config) + ineffective.replaced_shape(self.given, config, named)
        if config.monitor.profile_steps and self.run.exists():
            saved_step = files.read_json(self.run.state).get("checkpoints", {}).get("shared") or 0
            warnings += ineffective.past_profiles(config, saved_step, named)
        return warnings

    def check(self, trains: bool) -> None:
        """Checks the GPUs' memory and the free disk space."""
        config = self.config
        if survey := config.resolved.survey:  # here, since only now is it known whether the run is deterministic
            own_code.refuse_nondeterministic(config, "The model", survey.nondeterministic)
        if text := warning.of(config):
            warn(text)
        if trains and (text := validate.space(config, self.run.path, _checkpoint_bytes(self.run))):
            warn(text)
        if not config.launcher.dry_run and (problem := layouts.uneven_batch(config)):
            self.notes.append(f"Note: {problem}. Batches are padded at zero weight, so each step keeps its samples.")

    def last_step(self, state: JsonDict) -> int:
        has_met_target = state.get("met", math.inf) <= (self.config.eval.target_loss or -1)
        return int(state["best_step"]) if has_met_target else self.config.steps

    def finished_text(self, state: JsonDict) -> str:
        step = min(self.config.steps, state["best_step"])
        remedy = "train.steps=N" if step == self.config.steps else "eval.target_loss=null"
        return f"{self.run.path} is finished, at step {step}. To train on: keepstep resume RUN {remedy}"


def _resolved_for_run(given: Config, member: str | None, overrides: list[str]) -> tuple[Config, Parent | None]:
    """The whole config and, for a branch, what it has taken from its parent."""
    named = set(map(key_of, overrides))
    if given.run.init_from or given.model.source:  # they supply each key that is not given, even at its default
        named |= compose.given_keys(overrides)
    if not given.resolved.precision_is_named:  # with precision=auto too, a branch has its parent's
        named -= {"precision", "precision.kind"}
    url = given.run.init_from if is_url(given.run.init_from or "") else None
    given = budget.with_given_warmup(existing.pinned(absolute(given), member))
    given = pretrained.with_named_rope(given, named)
    if given.run.init_from:
        return inherit.resolve_branch(given, member, named, url)
    return existing.resolved(given, member), None


def _resolved_for_resume(frozen: Config, given: Config, named: set[str]) -> Config:
    """Resolves the amended config. Refuses a change that can never be made, and one of the data that is not named."""
    named_data = any(key.startswith(inherit.DATA_KEYS) for key in named)
    given = budget.restored(given, named)
    if "optim.warmup_steps" in named:
        given = budget.with_given_warmup(given)
    config = resolve(changing.forget_named_data(given, named), reread_data=named_data)
    changes = identity.changes(frozen, config)
    if fixed := {key: change for key, change in changes.items() if key.startswith(_FIXED_KEYS)}:
        raise UserError(
            f"A run's model, loss, optimizer and origin never change:\n{identity.show(fixed)}\nStart a new run."
        )
    unnamed = [key for key in changes if key.startswith("resolved.") or (key == "data.stages" and key not in named)]
    if unnamed and not named_data:
        raise UserError(
            f"The data is not what this run has trained on:\n{identity.show(changes)}\n"
            "Set data.path to the original data, or to the changed data to continue on that."
        )
    return config


def _try_updated_code(config: Config) -> None:
    """Gives the user's files in this folder the trials that a new run's get."""
    own_code.try_loss(config, prefer_frozen=False)
    optimizer.try_out(config, prefer_frozen=False)
    if config.model.custom:
        updated = external.surveyed(config, prefer_frozen=False)
        if updated.checkpoint_bytes != config.checkpoint_bytes:
            counts = f"{updated.trained_parameters:,} parameters, and the run {config.trained_parameters:,}"
            raise UserError(f"The model in this folder trains {counts}. Start a new run.")


def _checkpoint_bytes(folder: RunFolder) -> int:
    steps = [folder.checkpoints / name for name in storage.names(folder.checkpoints) if name.startswith("step-")]
    return sum((step / name).stat().st_size for step in steps for name in storage.names(step))
