"""The part of the built-in trainer's config that each launch works out. Users do not set it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keepstep.launch.config import resolved


@dataclass(frozen=True)
class Survey:
    """Facts about an external model (from transformers, or the user's own), found by a trial run at launch."""

    parameters: int = 0
    trained: int = 0
    hidden: int = 0  # the number of trained parameters in the blocks' matrices, which Muon can update
    active: int = 0  # the number of matmul weights that each token passes through
    attention_width: int = 0  # the width of the query projections, summed over the layers
    linears: list[str] = field(default_factory=list)  # the blocks' layers that an adapter or FP8 may replace
    narrow: list[str] = field(default_factory=list)  # the entries of `linears` that suit FP8
    unused: list[str] = field(default_factory=list)  # modules that text input never uses, which are frozen
    attention: str | None = None  # transformers' attn_implementation; None: its default
    isolates: bool = False  # whether the model keeps packed samples apart, given their position ids
    # The factor applied to the head's output before the soft cap. None if the logits are computed in another way.
    logit_scale: float | None = None
    logit_cap: float | None = None
    experts: int = 0  # the experts that a router chooses among; 0 if their choices cannot be seen
    experts_per_token: int = 0
    balance_weight: float = 0.0
    autocast_linears: list[str] = field(default_factory=list)  # the entries of `linears` that always run under autocast
    heads: int = 0  # the number of attention heads if our attention can replace the model's own, or else 0
    head_size: int = 0
    # The model's operators that have no deterministic GPU kernel.
    nondeterministic: list[str] = field(default_factory=list)
    has_standard_experts: bool = False  # if so, `external.experts` runs them, and they can be divided or adapted
    biases: dict[str, int] = field(default_factory=dict)  # the routers' biases that train, each with its experts' index
    idle_trained: int = 0  # the number of trained parameters in the experts that a token does not use
    in_experts: int = 0  # the number of parameters in the stacks of experts, without adapters
    sizes: dict[str, int] = field(default_factory=dict)  # for the planner: keys of `model` for a decoder of like work

    def biases_in(self, loop: dict[str, Any]) -> list[str]:
        """The biases that a checkpoint holds, by its manifest's `loop`. Those of release 0.1.0 hold none."""
        return list(self.biases) if loop.get("router_biases") else []


@dataclass(frozen=True)
class Resolved(resolved.Resolved):
    cache_dir: str = ""
    data: str = ""  # each training source's fingerprint (a hash of its contents and tokenizer), joined by commas
    val_data: str | None = None
    weights: str | None = None  # the folder that model.source was fetched into
    other_data: dict[str, str] = field(default_factory=dict)  # the fingerprints of stages' and eval.sets' paths
    signed_urls: dict[str, str] = field(default_factory=dict)  # each full URL, by its form without credentials
    budget: int | None = None  # the run's length in tokens, if it was given as tokens or epochs
    budget_epochs: float | None = None
    warmup_tokens: int = 0  # the warm-up's length in tokens, used by the schedule when `budget` is set
    has_default_warmup: bool | None = None  # whether the warm-up was derived from the run's original length
    prompts: list[list[int]] = field(default_factory=list)  # eval.prompts, tokenized
    stop_tokens: list[int] = field(default_factory=list)  # the token ids that end a generated reply
    eval_only: bool = False
    rope_keys: list[str] = field(default_factory=list)  # the RoPE keys of `model` that override the source's values
    transformers_config: str = ""  # the text of the source's config.json, for model.implementation=transformers
    survey: Survey | None = None
    # Whether the user set the precision; if not, the first launch chose it for the device.
    precision_is_named: bool | None = None

    @property
    def source_folder(self) -> Path:
        """`weights` as a path. It has a meaning only if there is a model.source."""
        return Path(self.weights or "")
