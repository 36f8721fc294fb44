"""Finds the built-in trainer's settings that are accepted and have no effect."""

from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path

from keepstep.launch.setup.ineffective import Rule, broken, launcher_rules
from keepstep.trainer.config import Adapter, Config, Model, length
from keepstep.trainer.config.resolved import Survey
from keepstep.trainer.config.shape import EXTERNAL_KEYS
from keepstep.trainer.data import samples, sources


def warnings(config: Config) -> list[str]:
    """The warnings for a resolved config."""
    rules = [*_model(config.model), *_data(config), *_training(config), *launcher_rules(config), *_supervision(config)]
    return [*broken(rules, config), *_profiles(config), *_unreached(config), *_undropped(config.adapter)]


def replaced_shape(given: Config, resolved: Config, named: Collection[str]) -> list[str]:
    """Warns of shape keys on the command line (`named`) that model.source overrides."""
    if resolved.model.is_external:  # a value other than the default has been refused
        keys = [key for key in asdict(given.model) if f"model.{key}" in named and key not in EXTERNAL_KEYS]
        return [f"model.{key} has no effect: it is only for keepstep's decoder." for key in keys]
    if not resolved.model.source:
        return []
    lines = []  # `pretrained.describe` refuses a conflicting value, unless it is the default, which looks unset
    for key, value in asdict(given.model).items():
        actual = getattr(resolved.model, key)
        if f"model.{key}" in named and key not in ("source", "revision") and value not in (None, actual):
            lines.append(f"model.{key}={value} has no effect: model.source gives the shape, and it has {actual}.")
    return lines


def past_profiles(config: Config, saved_step: int, named: Collection[str]) -> list[str]:
    """Warns if this command sets profile steps that the run has already passed.

    Past steps that come only from the stored config get no warning, since they have been traced.
    """
    past = [step for step in config.monitor.profile_steps if step <= saved_step]
    if past and "monitor.profile_steps" in named:
        return [f"monitor.profile_steps has no effect for {past}: the run goes on after step {saved_step}."]
    return []


def _profiles(config: Config) -> Iterator[str]:
    monitor = config.monitor
    if steps := [step for step in monitor.profile_steps if step > config.steps]:
        yield f"monitor.profile_steps has no effect for {steps}: the run's last step is {config.steps}."
    ranks = [rank for rank in monitor.profile_ranks if rank >= config.ranks]
    if ranks and monitor.profile_steps:
        yield f"monitor.profile_ranks has no effect for {ranks}: the run's last rank is {config.ranks - 1}."


def _unreached(config: Config) -> Iterator[str]:
    tokens = config.resolved.budget or length.end(config, length.Point()).tokens
    for number, stage in enumerate(config.data.stages, 1):
        if stage.at >= tokens:
            yield f"Stage {number} of data.stages has no effect: the run ends at {tokens:,} tokens, before it."
    if config.train.batch_ramp and (until := config.train.batch_ramp[-1].until) >= tokens:
        yield f"train.global_batch is never reached: the ramp takes {until:,} tokens, and the run has {tokens:,}."


def _undropped(adapter: Adapter) -> Iterator[str]:
    if adapter.dropout and adapter.adapts_experts:
        yield "adapter.dropout has no effect on the experts' adapters, since PEFT has no dropout for them."


def _model(model: Model) -> Iterator[Rule]:
    if model.source:  # the values are the source's, not the user's
        return
    scaling = ("rope_type", "rope_context", "rope_low", "rope_high")
    yield Rule("model", ("revision",), "model.source", False)
    yield Rule("model", ("max_positions",), "model.family=gpt2", model.gpt)
    yield Rule("model", ("rope_theta", "rope_scaling", *scaling), "a model.family other than gpt2", not model.gpt)
    yield Rule("model", scaling, "model.rope_scaling", bool(model.rope_scaling))
    yield Rule("model", ("rope_low", "rope_high"), "model.rope_type=llama3", model.rope_type == "llama3")


def _data(config: Config) -> Iterator[Rule]:
    data = config.data
    train, held_out = samples.split(config)
    paths = [path for path in (*data.paths, data.val_path, *config.resolved.other_data) if path]
    yield Rule("data", ("weights",), "several paths in data.path", len(data.paths) > 1)
    yield Rule("data", ("columns",), "data in JSON, CSV or Parquet", not all(map(_is_plain_text, paths)))
    yield Rule("data", ("chat_template",), "fine-tuning samples in the data", train.packed or held_out.packed)
    if data.val_fraction:  # 0 asks for no split, and gets none
        yield Rule("data", ("val_fraction",), "data.val_path=null", not data.val_path)
    yield Rule("data", ("login_node_limit", "prepare_jobs"), "launcher=slurm", config.launcher.kind == "slurm")
    needs = "held-out data (data.val_fraction or data.val_path)"
    evaluates = len(held_out) > 0 or bool(config.eval.sets)
    if config.eval.every:  # 0 asks for no periodic evaluation, and gets none
        yield Rule("eval", ("every",), needs, evaluates or bool(config.eval.prompts))
    yield Rule("eval", ("max_samples",), needs, evaluates)
    yield Rule("eval", ("max_new_tokens", "plain_prompts"), "eval.prompts", bool(config.eval.prompts))


def _training(config: Config) -> Iterator[Rule]:
    optim, parallel = config.optim, config.parallel
    decays = optim.schedule != "wsd" or optim.decay_fraction > 0
    yield Rule("run", ("init_optimizer",), "run.init_from", bool(config.run.init_from))
    if config.train.deterministic:
        yield Rule("train", ("deterministic",), "a GPU (CPU kernels always repeat)", config.train.device != "cpu")
    yield Rule("train", ("attention",), "a GPU", config.train.device != "cpu")
    yield Rule("optim", ("decay_fraction",), "optim.schedule=wsd", optim.schedule == "wsd")
    yield Rule("optim", ("min_lr_fraction",), "an optim.schedule other than constant", optim.schedule != "constant")
    yield Rule("optim", ("min_lr_fraction",), "optim.decay_fraction above 0", decays)
    adamw = "the built-in AdamW (optim.custom takes its own arguments)"
    yield Rule("optim", ("beta1", "beta2", "eps"), adamw, not optim.custom)
    yield Rule("optim", ("momentum",), "optim=muon", optim.kind == "muon")
    yield Rule("parallel", ("schedule", "stages_per_rank"), "parallel.pp above 1", parallel.pp > 1)
    yield Rule("parallel", ("stages_per_rank",), "parallel.schedule=interleaved", parallel.interleaved)
    survey = config.resolved.survey or Survey()
    yield Rule("loss", ("balance_over",), "a mixture with a balancing loss", survey.balance_weight > 0)
    yield Rule(
        "optim", ("router_bias_rate",), "a mixture whose routers have a bias, and no adapter", bool(survey.biases)
    )
    precision = config.precision
    yield Rule("precision", ("scaling",), "precision=fp8", precision.kind == "fp8")
    yield Rule("precision", ("min_width",), "precision=fp8, mxfp8 or nvfp4", precision.is_narrow)
    yield Rule("precision", ("first_bf16_blocks", "last_bf16_blocks"), "precision=nvfp4", precision.kind == "nvfp4")
    yield Rule("script", tuple(vars(config.script)), "a script, as in `keepstep run -- train.py`", False)
    # The other keys of `plan` feed the warning that a run will not fit.
    costs = ("power_overhead", "price_per_kwh", "life_years", "upkeep_per_year", "utilisation")
    yield Rule("plan", ("tokens", "days", "measured_run", *costs), "`keepstep plan`", False)


def _supervision(config: Config) -> Iterator[Rule]:
    local, shared, monitor = config.checkpoint.local, config.checkpoint.shared, config.monitor
    yield Rule("checkpoint.local", ("dir",), "a checkpoint.local.every other than never", local.every != "never")
    yield Rule("checkpoint.local", ("drive_writes_per_day",), "checkpoint.local.every=auto", local.every == "auto")
    reached = (shared.keep_every or 0) <= config.steps
    yield Rule("checkpoint.shared", ("keep_every",), f"a run of {shared.keep_every} steps or more", reached)
    yield Rule("recovery", ("slow_factor", "slow_after"), "launcher.nodes above 1", config.launcher.nodes > 1)
    if config.recovery.replay_share:
        on_gpus = config.train.device == "cuda" or (config.train.device == "auto" and config.launcher.gpus > 0)
        yield Rule("recovery", ("replay_share",), "train.deterministic=true", config.is_deterministic or not on_gpus)
        interval = config.recovery.replay_interval(is_deterministic=True) or 0
        yield Rule("recovery", ("replay_share",), f"a run of {interval} steps or more", interval <= config.steps)
    yield Rule("recovery", ("skip_spikes",), "recovery.spike above 0", config.recovery.spike > 0)
    yield Rule("monitor", ("profile_steps",), "monitor.profile_ranks", bool(monitor.profile_ranks))
    if monitor.profile_ranks:
        yield Rule("monitor", ("profile_ranks",), "monitor.profile_steps", bool(monitor.profile_steps))


def _is_plain_text(path: str) -> bool:
    return Path(path).is_file() and sources.format_of(Path(path)) == "text"
