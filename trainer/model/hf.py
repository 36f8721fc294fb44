"""How Hugging Face stores our models: the names and layout of the weights, and `config.json`."""

from typing import Any, NamedTuple

from keepstep.trainer.config.shape import Model

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
# Our config keys, and Hugging Face's.
GPT_KEYS = {
    "dim": "n_embd",
    "n_layers": "n_layer",
    "n_heads": "n_head",
    "ffn_dim": "n_inner",
    "max_positions": "n_positions",
    "norm_eps": "layer_norm_epsilon",
}
LLAMA_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "ffn_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
COMMON_KEYS = {"family": "model_type", "vocab_size": "vocab_size", "tie_embeddings": "tie_word_embeddings"}
ROPE_KEYS = {"rope_type": "rope_type", "rope_scaling": "factor"}
LLAMA3_KEYS = {
    "rope_context": "original_max_position_embeddings",
    "rope_low": "low_freq_factor",
    "rope_high": "high_freq_factor",
}

_FUSED = ("q_proj", "k_proj", "v_proj")
_GPT_NAMES = {
    "embed_tokens": "wte",
    "embed_positions": "wpe",
    "layers": "h",
    "norm": "ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn": "attn",
    **dict.fromkeys(_FUSED, "c_attn"),
    "o_proj": "c_proj",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


class Place(NamedTuple):
    """Where our tensor lies in Hugging Face's tensor `name`: row block `part` of `parts`, after any transpose."""

    name: str
    transposed: bool = False
    part: int = 0
    parts: int = 1
    may_be_head: bool = False  # with tied embeddings, a file may store this tensor only as the head

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of Hugging Face's tensor, given the shape of ours."""
        fused = (shape[0] * self.parts, *shape[1:])
        return fused[::-1] if self.transposed else fused

    def view(self, stored: Any) -> Any:
        """Our tensor, as a view of Hugging Face's."""
        return (stored.T if self.transposed else stored).chunk(self.parts)[self.part]


def place(shape: Model, name: str) -> Place:
    if name.startswith("lm_head"):
        return Place(name)
    if name == "embed_tokens.weight":
        return Place("transformer.wte.weight" if shape.gpt else f"model.{name}", may_be_head=shape.tie_embeddings)
    if not shape.gpt:
        return Place(f"model.{name}")
    *_, layer, kind = words = name.split(".")
    theirs = ".".join(["transformer", *(_GPT_NAMES.get(word, word) for word in words)])
    part = (_FUSED.index(layer), len(_FUSED)) if layer in _FUSED else (0, 1)
    return Place(theirs, layer in shape.linears and kind == "weight", *part)


def describe(shape: Model, seq_len: int) -> dict[str, Any]:
    """The `config.json` of a model that was trained from scratch."""

    def theirs(keys: dict[str, str]) -> dict[str, Any]:
        return {their: getattr(shape, our) for our, their in keys.items()}

    family = "qwen3" if shape.qk_norm else shape.family  # Qwen3 is Llama with QK-norm
    common = theirs(COMMON_KEYS) | {"model_type": family, "architectures": [ARCHITECTURES[family]]}
    if shape.gpt:
        return common | theirs(GPT_KEYS) | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return common | theirs(LLAMA_KEYS) | rope(shape, seq_len) | {"head_dim": shape.head_dim, "sliding_window": None}


def rope(shape: Model, seq_len: int) -> dict[str, Any]:
    """The keys of `config.json` for the rotary positions, in the form that transformers 4 and 5 both read."""
    keys = ROPE_KEYS | (LLAMA3_KEYS if shape.rope_type == "llama3" else {})
    scaling = {their: getattr(shape, our) for our, their in keys.items()} if shape.rope_scaling else None
    longest = max(seq_len, int(shape.rope_context * (shape.rope_scaling or 0)))
    return {"rope_theta": shape.rope_theta, "rope_scaling": scaling, "max_position_embeddings": longest}


def of_tuned(source: dict[str, Any], shape: Model, seq_len: int) -> dict[str, Any]:
    """The `config.json` of a model that was trained from `source`. `auto_map` is dropped: the export has no code."""
    dropped = ("auto_map", "rope_parameters", "original_max_position_embeddings", "torch_dtype")
    settings = {key: value for key, value in source.items() if key not in dropped} | {"vocab_size": shape.vocab}
    if shape.gpt:
        return settings
    ours, longest = rope(shape, seq_len), source.get("max_position_embeddings", 0)
    is_stretched = shape.rope_scaling != (source.get("rope_scaling") or source.get("rope_parameters") or {}).get(
        "factor"
    )
    longest = max(longest, ours["max_position_embeddings"] if is_stretched else seq_len)
    return settings | ours | {"max_position_embeddings": longest}
