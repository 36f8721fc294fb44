"""The config of a model and of its adapter, and the tensors that follow from them. It needs no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from keepstep.errors import UserError
from keepstep.launch.config.schema import BelowOne, Call, Count, Line, Name, Positive

Shapes = dict[str, tuple[int, ...]]

# The keys of `model` that also apply to an external model (from transformers, or the user's own). The other keys
# describe our decoder.
EXTERNAL_KEYS = ("name", "source", "revision", "vocab_size", "implementation", "init", "trust_remote_code", "custom")


def loss_rows(vocab: int, cpu: bool) -> int:
    """Tokens in a chunk of the loss. A GPU needs large matmuls; a CPU is faster if the logits stay near its cache."""
    return max(1, 2 ** (22 if cpu else 28) // vocab // 128) * 128


def holds_all_scores(length: int, cpu: bool) -> bool:
    """Whether BF16 attention keeps its probabilities for the backward pass. See `model.short_attention`."""
    return cpu and length < 512


def is_hidden_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a parameter of our decoder is a matrix in a block."""
    return name.startswith("layers.") and len(shape) == 2


class Linear(NamedTuple):
    inputs: int
    outputs: int
    bias: bool
    split: int  # the dimension of the weight that tensor parallelism divides
    parent: str


@dataclass(frozen=True)
class Model:
    name: Name = "tiny"
    source: Line | None = None
    revision: Line | None = None
    family: Literal["llama", "mistral", "qwen2", "qwen3", "gpt2"] = "llama"
    dim: Count = 128
    n_layers: Count = 4
    n_heads: Count = 4
    n_kv_heads: Count | None = None
    head_size: Count | None = None
    ffn_dim: Count | None = None
    vocab_size: Count | None = None
    tie_embeddings: bool = False
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 10000.0
    rope_scaling: Positive | None = None
    rope_type: Literal["llama3", "linear"] = "llama3"
    rope_context: Count = 8192
    rope_low: Positive = 1.0
    rope_high: Positive = 4.0
    max_positions: Count | None = None
    qk_norm: bool = False
    init_std: Positive = 0.02
    implementation: Literal["keepstep", "transformers"] = "keepstep"
    init: Literal["pretrained", "random"] = "pretrained"
    trust_remote_code: bool = False
    custom: Call = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.family == "qwen3":
            object.__setattr__(self, "qk_norm", True)

    @property
    def is_external(self) -> bool:
        """Whether the model comes from transformers or from the user's code, and is not our decoder.

        Of the sizes in this class, only `vocab` then applies. `resolved.survey` has the others.
        """
        return self.implementation == "transformers" or bool(self.custom)

    @property
    def is_pretrained(self) -> bool:
        return bool(self.source) and self.init == "pretrained"

    @property
    def gpt(self) -> bool:
        return self.family == "gpt2"

    @property
    def head_dim(self) -> int:
        return self.head_size or self.dim // self.n_heads

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def ffn(self) -> int:
        return self.ffn_dim or (4 * self.dim if self.gpt else -(-self.dim * 8 // (3 * 128)) * 128)

    @property
    def vocab(self) -> int:
        assert self.vocab_size, "set when the data is prepared"
        return self.vocab_size

    @property
    def tables(self) -> tuple[str, ...]:
        """The names of the *tables*, the layers with a row for each token: the embedding, and the head if untied."""
        return ("embed_tokens",) if self.tie_embeddings else ("embed_tokens", "lm_head")

    @property
    def linears(self) -> dict[str, Linear]:
        """A block's linear layers."""
        q, kv = self.n_heads * self.head_dim, self.kv_heads * self.head_dim
        widths, bias = {"q_proj": q, "k_proj": kv, "v_proj": kv}, self.family in ("gpt2", "qwen2")
        linears = {name: Linear(self.dim, width, bias, 0, "self_attn") for name, width in widths.items()}
        linears["o_proj"] = Linear(q, self.dim, self.gpt, 1, "self_attn")
        for name in ("up_proj",) if self.gpt else ("gate_proj", "up_proj"):
            linears[name] = Linear(self.dim, self.ffn, self.gpt, 0, "mlp")
        return linears | {"down_proj": Linear(self.ffn, self.dim, self.gpt, 1, "mlp")}

    @property
    def block(self) -> Shapes:
        shapes = self._norm("input_layernorm") | self._norm("post_attention_layernorm")
        for name, layer in self.linears.items():
            shapes[f"{layer.parent}.{name}.weight"] = layer.outputs, layer.inputs
            if layer.bias:
                shapes[f"{layer.parent}.{name}.bias"] = (layer.outputs,)
        return shapes | {f"self_attn.{x}_norm.weight": (self.head_dim,) for x in "qk" if self.qk_norm}

    @property
    def outside_blocks(self) -> Shapes:
        tables = {"embed_tokens": self.vocab, "embed_positions": self.max_positions if self.gpt else None}
        tables["lm_head"] = None if self.tie_embeddings else self.vocab
        return {f"{name}.weight": (rows, self.dim) for name, rows in tables.items() if rows} | self._norm("norm")

    @property
    def tensors(self) -> Shapes:
        block = self.block
        return self.outside_blocks | {f"layers.{n}.{name}": block[name] for n in range(self.n_layers) for name in block}

    @property
    def block_parameters(self) -> int:
        return sum(map(math.prod, self.block.values()))

    @property
    def parameters(self) -> int:
        return self.n_layers * self.block_parameters + sum(map(math.prod, self.outside_blocks.values()))

    def _norm(self, name: str) -> Shapes:
        return {f"{name}.{kind}": (self.dim,) for kind in (("weight", "bias") if self.gpt else ("weight",))}


@dataclass(frozen=True)
class Adapter:
    kind: Literal["none", "lora", "qlora"] = "none"
    rank: Count = 16
    alpha: Positive = 32.0
    dropout: BelowOne = 0.0
    targets: list[Name] = field(default_factory=lambda: ["all"])
    tokens: list[int | Line] = field(default_factory=list)  # ids, once the config is resolved
    modules_to_save: list[Literal["embed_tokens", "lm_head"]] = field(default_factory=list)

    def check_fits(self, linears: Sequence[tuple[str, int]], has_experts: bool = False) -> None:
        """Refuses an adapter that does not fit a model's linear layers, each given by its name and input width."""
        names = [*dict(linears), *(["experts"] if has_experts else [])]
        if not self.targets or set(self.targets) - {"all", *names}:
            raise UserError(f"adapter.targets must be all, or some of this model's {', '.join(names)}.")
        if self.kind == "qlora" and (odd := [width for _, width in linears if width % 64]):
            raise UserError(f"NF4 takes widths in multiples of 64, and this model has {odd[0]}. Try adapter=lora.")

    def check_parts(self, widths: Sequence[int], tp: int) -> None:
        """Refuses QLoRA if tensor parallelism would cut a block of NF4. `widths` are the inputs that it divides."""
        if self.kind == "qlora" and (odd := [width for width in widths if width % (64 * tp)]):
            problem = f"NF4 takes widths in multiples of 64, and parallel.tp={tp} leaves a rank {odd[0] // tp}"
            raise UserError(f"{problem}. Try adapter=lora, or parallel.tp={math.gcd(tp, *(w // 64 for w in widths))}.")

    def whole_tables(self, model: Model) -> list[str]:
        """The tables (embedding and head) that train in full. A tied model has only the embedding."""
        return [
            name
            for name in model.tables
            if name in self.modules_to_save or (model.tie_embeddings and self.modules_to_save)
        ]

    def row_tables(self, model: Model) -> list[str]:
        """The tables in which only the rows of `tokens` train."""
        return [name for name in model.tables if self.tokens and name not in self.whole_tables(model)]

    def adapts(self, layer: str) -> bool:
        return self.kind != "none" and ("all" in self.targets or layer in self.targets)

    @property
    def adapts_experts(self) -> bool:
        return "experts" in self.targets

    def tensors(self, model: Model) -> Shapes:
        """The shapes of all trained tensors. `NAME_rows.delta` is added to the rows of `tokens` in the table NAME."""
        whole: Shapes = {f"{name}.weight": (model.vocab, model.dim) for name in self.whole_tables(model)}
        rows: Shapes = {f"{name}_rows.delta": (len(self.tokens), model.dim) for name in self.row_tables(model)}
        return self.factors(model) | whole | rows

    def factors(self, model: Model) -> Shapes:
        return {
            f"layers.{number}.{layer.parent}.{name}.{factor}": shape
            for name, layer in model.linears.items()
            if self.adapts(name)
            for factor, shape in (("lora_A", (self.rank, layer.inputs)), ("lora_B", (layer.outputs, self.rank)))
            for number in range(model.n_layers)
        }
