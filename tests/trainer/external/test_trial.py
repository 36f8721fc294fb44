"""The trial at launch tries what the run will do: its length, its last token, and each kind of block."""

import pytest
import torch
import transformers

from tests.harness import TEXT, keepstep
from tests.models import fine_tuning, save_tokenizer
from tests.ranks import configure, first_gradients

pytestmark = pytest.mark.models

DEEPSEEK = {"head_dim": 16, "q_lora_rank": 16, "o_lora_rank": 8, "o_groups": 2, "moe_intermediate_size": 16}
DEEPSEEK |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "index_n_heads": 2, "index_head_dim": 16}
DEEPSEEK |= {"num_key_value_heads": 1, "num_attention_heads": 4, "hidden_size": 32, "vocab_size": 323}


def random_model(folder, family, **settings):
    transformers.AutoConfig.for_model(family, **settings).save_pretrained(save_tokenizer(folder))
    model = "model=transformers", "model.init=random", f"model.source={folder}"
    return *model, f"data.path={TEXT}", "train.global_batch=2", "train.device=cpu", "data.val_fraction=0"


def test_samples_that_see_each_other_only_from_afar_are_not_packed(tmp_path):
    """Each key of these layers sums up 128 tokens."""
    base = random_model(
        tmp_path, "deepseek_v4", **DEEPSEEK, num_hidden_layers=2, compress_ratios=[128, 128], num_hash_layers=0
    )
    assert not configure("data.seq_len=256", base=base).resolved.survey.isolates


def test_a_mixture_whose_first_blocks_route_by_a_hash_trains(tmp_path):
    base = random_model(tmp_path, "deepseek_v4", **DEEPSEEK, num_hidden_layers=4, compress_ratios=[128, 128, 4, 128])
    assert configure("data.seq_len=64", base=base).resolved.survey.experts == 4


def test_every_table_grows_for_an_added_token(tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 8, "global_head_dim": 8}
    tables = {"vocab_size_per_layer_input": 323, "hidden_size_per_layer_input": 8, "pad_token_id": 1}
    base = fine_tuning(tmp_path, "gemma4_text", **layers, **tables)
    added = ",".join(f"'<{number}>'" for number in range(5))
    engine, *_ = first_gradients(config := configure(f"data.added_tokens=[{added}]", base=base))
    last = torch.full((1, 4), config.model.vocab - 1)
    assert config.model.vocab > 323 and engine.model(last, last).isfinite()


@pytest.mark.slow
def test_an_adapter_that_peft_would_refuse_is_exported_only_merged(tmp_path, new_run):
    run = new_run("adapter=lora", "train.steps=1", base=fine_tuning(tmp_path, "mamba")).complete()
    assert "Only `keepstep export --merge` will work" in run.output
    assert "Export it with --merge" in keepstep("export", run.path, tmp_path / "out", code=2)
    assert not (tmp_path / "out").exists()
    keepstep("export", run.path, tmp_path / "out", "--merge")
