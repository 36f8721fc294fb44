"""Small random models as transformers saves them, and conversations to train them on."""

import json
import random

import tokenizers
import torch
import transformers

from tests.harness import TEXT

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
# Those that our decoder lacks, with settings that make their special parts count.
FAMILIES = {
    "gemma2": _WINDOW | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _WINDOW,
    "olmo2": {},
    "phi3": {"pad_token_id": 1, "sliding_window": 8},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "moe_intermediate_size": 32},
    "smollm3": {"pad_token_id": 1, "no_rope_layer_interval": 2},
}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_GROUPS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXTURES = {
    "mixtral": FAMILIES["mixtral"],
    "qwen3_moe": FAMILIES["qwen3_moe"],
    "deepseek_v3": _LATENT | _GROUPS | {"first_k_dense_replace": 1, "num_hidden_layers": 3, "num_key_value_heads": 4},
    "gpt_oss": _WINDOW | _EXPERTS | {"num_local_experts": 4, "intermediate_size": 32},
}
# The sizes of Qwen3-30B-A3B
QWEN3_30B = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "router_aux_loss_coef": 1e-3}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}


def save_tokenizer(folder, template=CHATML):
    """Its pad token is its end-of-text token, and a turn ends with another."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train([str(TEXT)], vocab_size=320, special_tokens=["<s>", "</s>", "<|start|>", "<|end|>"], show_progress=False)
    bpe.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, **named).save_pretrained(folder)
    return folder


def save_model(folder, family="llama", **settings):
    settings = (FAMILIES | MIXTURES).get(family, {}) | settings
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 1}
    if family != "gpt2":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 128}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=323, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide a mix-up
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="200KB")
    save_tokenizer(folder)
    return model


def save_talks(path, count=150):
    words, chance = TEXT.read_text().split(), random.Random(0)

    def turn(number):
        return {
            "role": ("user", "assistant")[number % 2],
            "content": " ".join(chance.sample(words, chance.randint(1, 2))),
        }

    rows = ({"messages": list(map(turn, range(chance.choice((2, 2, 4)))))} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def fine_tuning(folder, family="llama", **settings):
    """The overrides of a small run, in place of `SMALL`."""
    save_model(folder / "base", family, **settings)
    data = f"data.path={save_talks(folder / 'talks.jsonl')}", "data.seq_len=64", "train.global_batch=6"
    return "model=pretrained", f"model.source={folder / 'base'}", *data, "train.device=cpu", "optim.eps=1e-6"
