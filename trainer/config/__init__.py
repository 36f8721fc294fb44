"""The built-in trainer's config, which extends the launcher's. `conf/config.yaml` says what each key means.

`shape` has the model's keys and `hardware` the planner's. `dims` derives parallel sizes,
and `length` counts steps and tokens.

The defaults here are part of the run folder's format: a stored config that lacks a key gets its default,
and the name of a run hashes only what differs from them. Never change one.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

from keepstep.launch import config as launch
from keepstep.launch.config import LaunchConfig, Size, secrets
from keepstep.launch.config.schema import (
    BelowOne,
    Call,
    Count,
    Fraction,
    Line,
    Name,
    Natural,
    NonNegative,
    Positive,
    Variable,
    flatten,
    must,
)
from keepstep.trainer.config.hardware import Hardware, Plan
from keepstep.trainer.config.resolved import Resolved as Resolved
from keepstep.trainer.config.shape import EXTERNAL_KEYS, is_hidden_matrix
from keepstep.trainer.config.shape import Adapter as Adapter
from keepstep.trainer.config.shape import Model as Model

Column = Literal[
    "text",
    "messages",
    "instruction",
    "input",
    "output",
    "prompt",
    "completion",
    "system",
    "tools",
    "history",
    "chosen",
    "rejected",
    "label",
]


@dataclass(frozen=True)
class Run(launch.Run):
    seed: Natural = 0
    init_optimizer: bool = True


@dataclass(frozen=True)
class Stage:
    at: Count  # the stage begins after this many tokens
    path: list[Line] = field(default_factory=list)  # if empty, the stage keeps the previous stage's sources
    weights: list[NonNegative] = field(default_factory=list)


@dataclass(frozen=True)
class Data:
    path: Line | list[Line] | None = None
    weights: list[NonNegative] = field(default_factory=list)
    columns: dict[Column, Line | None] = field(default_factory=dict)
    chat_template: Line | None = None
    tokenizer: Line = "bytes"
    seq_len: Count = 128
    val_fraction: BelowOne = 0.01
    val_path: Line | None = None
    cache_dir: Line | None = None
    login_node_limit: Size = "256M"
    prepare_jobs: Count = 64
    stages: list[Stage] = field(default_factory=list)
    added_tokens: list[Line] = field(default_factory=list)

    @property
    def named_columns(self) -> dict[str, str]:
        """`columns`, with "" in place of None for a column that is turned off."""
        return {str(key): name or "" for key, name in self.columns.items()}

    @property
    def paths(self) -> list[str | None]:
        return [*self.path] if isinstance(self.path, list) else [self.path]

    @property
    def stage_paths(self) -> list[list[str | None]]:
        """The sources of each stage. Stage 0 is `path` and `weights`, and stage 1 the first of `stages`."""
        paths = [self.paths]
        for stage in self.stages:
            paths.append([*stage.path] or paths[-1])
        return paths

    @property
    def stage_weights(self) -> list[list[float]]:
        return [self.weights, *(stage.weights for stage in self.stages)]

    def stage_at(self, tokens: int) -> int:
        """The number of the data stage for a step that begins after `tokens` tokens."""
        return sum(tokens >= stage.at for stage in self.stages)


@dataclass(frozen=True)
class RampPart:
    batch: Count
    until: Count  # this part of the ramp ends after this many tokens
    increment: Count | None = None


@dataclass(frozen=True)
class Train(launch.Train):
    steps: Count | None = None
    tokens: Count | None = None
    epochs: Positive | None = None
    global_batch: Natural = 24
    micro_batch: Count | None = None
    compile: bool | None = None
    recompute: Literal["none", "selective", "full"] = "none"
    batch_ramp: list[RampPart] = field(default_factory=list)
    attention: Literal["cudnn", "flex", "sdpa"] | None = None

    def compiles(self, on_gpus: bool) -> bool:
        return on_gpus if self.compile is None else self.compile


@dataclass(frozen=True)
class Loss:
    z_weight: NonNegative = 0.0
    custom: Call = field(default_factory=dict)
    balance_over: Literal["batch", "sequence"] = "batch"


@dataclass(frozen=True)
class Group:
    match: Line  # a glob over the names of parameters
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None


@dataclass(frozen=True)
class Optim:
    lr: NonNegative = 1e-3
    schedule: Literal["cosine", "wsd", "linear", "constant"] = "cosine"
    warmup_steps: Natural | None = None
    decay_fraction: Fraction = 0.2
    min_lr_fraction: Fraction = 0.1
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    grad_clip: NonNegative = 1.0
    custom: dict[Variable, int | float | bool | Line | list[float]] = field(default_factory=dict)
    kind: Literal["adamw", "muon"] = "adamw"
    momentum: BelowOne = 0.95
    groups: list[Group] = field(default_factory=list)
    router_bias_rate: NonNegative = 1e-3


@dataclass(frozen=True)
class Eval:
    every: Natural = 100
    max_samples: Count = 2048
    target_loss: Positive | None = None
    sets: dict[Name, Line | None] = field(default_factory=dict)  # a path of None removes the set at launch
    prompts: list[str] = field(default_factory=list)
    plain_prompts: bool = False
    max_new_tokens: Count = 64


@dataclass(frozen=True)
class Parallel:
    kind: Literal["ddp", "fsdp", "hsdp", "zero3"] = "ddp"
    tp: Count = 1
    pp: Count = 1
    schedule: Literal["1f1b", "interleaved"] = "1f1b"
    stages_per_rank: Annotated[int, must("between 2 and 1,024", lambda v: 2 <= v <= 1024)] = 2
    shards: Count | None = None
    offload_optimizer: bool = False
    cp: Count = 1
    ep: Count = 1

    @property
    def interleaved(self) -> bool:
        return self.pp > 1 and self.schedule == "interleaved"

    @property
    def is_plain_ddp(self) -> bool:
        return self.kind == "ddp" and self.tp == self.cp == self.pp == 1

    @property
    def label(self) -> str:
        sizes = {"ep": self.ep, "cp": self.cp, "tp": self.tp, "pp": self.pp}
        return " x ".join([self.kind, *(f"{name} {size}" for name, size in sizes.items() if size > 1)])

    @property
    def stages(self) -> int:
        return self.pp * (self.stages_per_rank if self.interleaved else 1)


@dataclass(frozen=True)
class Precision:
    kind: Literal["fp32", "bf16", "fp8", "mxfp8", "nvfp4"] = "fp32"
    scaling: Literal["tensorwise", "rowwise"] = "tensorwise"
    min_width: Count | None = None
    first_bf16_blocks: Natural | None = None
    last_bf16_blocks: Natural | None = None

    @property
    def is_block_scaled(self) -> bool:
        return self.kind in ("mxfp8", "nvfp4")

    @property
    def is_narrow(self) -> bool:
        """Whether some matmuls have fewer bits than BF16."""
        return self.kind == "fp8" or self.is_block_scaled


@dataclass(frozen=True)
class Monitor(launch.Monitor):
    peak_tflops: Positive | None = None
    profile_steps: list[Count] = field(default_factory=list)
    profile_ranks: list[Natural] = field(default_factory=lambda: [0])


@dataclass(frozen=True)
class Config(LaunchConfig):
    run: Run = Run()
    model: Model = field(default_factory=Model)
    adapter: Adapter = field(default_factory=Adapter)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    optim: Optim = field(default_factory=Optim)
    eval: Eval = field(default_factory=Eval)
    parallel: Parallel = Parallel()
    precision: Precision = Precision()
    monitor: Monitor = field(default_factory=Monitor)
    hardware: Hardware = field(default_factory=Hardware)
    plan: Plan = field(default_factory=Plan)
    resolved: Resolved = field(default_factory=Resolved)
    loss: Loss = field(default_factory=Loss)

    def _workload_class(self) -> str:
        return "keepstep.trainer.workload:TrainerWorkload"

    @property
    def is_deterministic(self) -> bool:
        return self.train.deterministic is not False

    @property
    def steps(self) -> int:
        assert self.train.steps, "set when the data is prepared"
        return self.train.steps

    @property
    def batch_tokens(self) -> int:
        return self.train.global_batch * self.data.seq_len

    @property
    def parameters(self) -> int:
        return self.resolved.survey.parameters if self.resolved.survey else self.model.parameters

    @property
    def trained_parameters(self) -> int:
        if self.resolved.survey:
            return self.resolved.survey.trained
        return sum(map(math.prod, self.adapter.tensors(self.model).values())) or self.model.parameters

    @property
    def muon_parameters(self) -> int:
        """The number of parameters that Muon updates. Each has one moment, while AdamW keeps two."""
        if self.optim.kind != "muon":
            return 0
        if self.resolved.survey:
            return self.resolved.survey.hidden
        trained = self.adapter.tensors(self.model) or self.model.tensors
        return sum(math.prod(shape) for name, shape in trained.items() if is_hidden_matrix(name, shape))

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.trained_parameters - 4 * self.muon_parameters  # a weight and its moments, in fp32

    @property
    def flops_per_token(self) -> int:
        """Training FLOPs per token, as the PaLM paper counts them.

        Each matmul weight costs 6 (4 if frozen), and attention is added. Recomputation is not counted, nor are the
        experts that a token does not use.
        """
        if survey := self.resolved.survey:
            weights, attention_width = survey.active, survey.attention_width
        else:
            model = self.model
            weights = model.n_layers * model.block_parameters + model.vocab * model.dim
            attention_width = model.n_layers * model.n_heads * model.head_dim
        attention = 12 * attention_width * self.data.seq_len
        if self.adapter.kind == "none":
            return attention + 6 * weights
        return attention + 4 * weights + 6 * (self.trained_parameters - (survey.idle_trained if survey else 0))

    @property
    def draws_noise(self) -> bool:
        """Whether training needs a random key for each token, for LoRA's dropout or NVFP4's stochastic rounding."""
        return not self.model.is_external and (self.adapter.dropout > 0 or self.precision.kind == "nvfp4")

    @property
    def stage_data(self) -> list[list[str]]:
        """The fingerprints of each stage's sources."""
        first = self.resolved.data.split(",")
        known = dict([*self.resolved.other_data.items(), *zip(self.data.paths, first, strict=False)])
        return [first, *([known[path] for path in paths] for paths in self.data.stage_paths[1:])]

    def with_data_paths(self, change: Callable[[str], str]) -> "Config":
        """The config with `change` applied to each path of training or held-out data. Removed sets are dropped."""
        paths = [change(path) for path in self.data.paths if path]
        data = replace(
            self.data,
            path=paths if len(paths) > 1 else next(iter(paths), None),
            val_path=self.data.val_path and change(self.data.val_path),
            stages=[replace(stage, path=list(map(change, stage.path))) for stage in self.data.stages],
        )
        sets: dict[str, str | None] = {name: change(path) for name, path in self.eval.sets.items() if path}
        return replace(self, data=data, eval=replace(self.eval, sets=sets))

    def shareable(self) -> dict[str, Any]:
        """The config with its secrets hidden (`redacted`), without the model keys that this run does not use."""
        plain = self.redacted()
        if self.model.is_external:
            plain["model"] = {key: plain["model"][key] for key in EXTERNAL_KEYS}
        return plain


# Prefixes of the config keys that decide the order of the samples, and of all keys that affect the training result.
ORDER_KEYS = ("run.seed", "resolved.data", "resolved.val_data", "data.seq_len", "data.val_fraction", "data.weights")
_TRAINING_KEYS = ("run.init_", "model.", "train.steps", "train.global_batch", "optim.", "precision.", "adapter.")
_RESULT_KEYS = (*ORDER_KEYS, *_TRAINING_KEYS, "loss.")
CUSTOM_KEYS = ("model.custom", "loss.custom", "optim.custom")  # once flattened, these keys exist only if empty
# Keys that match those prefixes but do not affect the result. model.revision identifies the weights, whatever their
# source.
_NOT_RESULT_KEYS = ("model.name", "model.source", *CUSTOM_KEYS)


def result_settings(config: Config) -> dict[str, Any]:
    """The settings that affect the training result, by dotted key. Secrets are hidden, so renewing one is no change."""
    return {key: secrets.in_config(value, key) for key, value in naming_settings(config).items()}


def naming_settings(config: Config) -> dict[str, Any]:
    """The result settings with their secrets left in. A run's default folder is named after their hash."""
    flat = flatten(asdict(config))
    kept = {key: value for key, value in flat.items() if key.startswith(_RESULT_KEYS) and key not in _NOT_RESULT_KEYS}
    if config.model.family == "qwen3":  # Qwen3 implies QK-norm, so runs stored without the key must compare equal
        kept["model.qk_norm"] = False
    if config.train.batch_ramp:
        kept["train.batch_ramp"] = flat["train.batch_ramp"]
        kept["train.tokens"] = config.resolved.budget  # under a ramp, scheduling by tokens and by steps differ
    if config.data.stages and config.resolved.data:  # like data.path, a stage's sources are compared by content
        stages = zip(config.data.stages, config.stage_data[1:], strict=True)
        kept["data.stages"] = [{"at": stage.at, "weights": stage.weights, "data": data} for stage, data in stages]
    return kept
