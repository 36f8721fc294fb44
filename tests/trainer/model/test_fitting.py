"""A pretrained model that is changed to fit: added tokens, trained rows and tables, and a longer context."""

import json
from functools import partial

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import save_model as save_without_ties
from transformers import AutoModelForCausalLM, AutoTokenizer

from keepstep.checkpoint.shards import WEIGHTS
from keepstep.errors import UserError
from keepstep.launch import cli
from keepstep.launch.records import configs
from keepstep.run.folder import RunFolder
from keepstep.trainer.export.main import export
from keepstep.world import World
from tests.models import fine_tuning, save_model, save_tokenizer
from tests.ranks import configure, fresh, train
from tests.trainer.model.test_pretrained import LLAMA3, load

ALONE = World(0, 1, torch.device("cpu"))
ADDED = "data.added_tokens=[aa,bb,cc,dd,ee]"  # the tokenizer has 320 tokens, and the model 323 rows


def edit_config(folder, change):
    settings = json.loads((folder / "config.json").read_text())
    change(settings)
    (folder / "config.json").write_text(json.dumps(settings))


def assert_has_the_logits_of_transformers(folder, *overrides, **settings):
    ids, theirs = torch.randint(323, (2, 64)), AutoModelForCausalLM.from_pretrained(folder, **settings)
    torch.testing.assert_close(load(folder, *overrides)(ids), theirs(ids).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_tied_model_may_store_only_its_head(tmp_path, family):
    model = save_model(tmp_path, family, tie_word_embeddings=True)
    for path in tmp_path.glob("model*"):
        path.unlink()
    save_without_ties(model, tmp_path / "model.safetensors", {"format": "pt"})
    assert_has_the_logits_of_transformers(tmp_path)


def test_keys_that_transformers_does_not_read_for_qwen2_are_passed_over(tmp_path, capsys):
    save_model(tmp_path, "qwen2")
    edit_config(tmp_path, lambda c: c.update(attention_bias=True, auto_map={"AutoModelForCausalLM": "mine.Model"}))
    assert_has_the_logits_of_transformers(tmp_path)
    assert "auto_map is never run" in capsys.readouterr().err


@pytest.mark.parametrize("outside", [{"original_max_position_embeddings": 16}, {}])
def test_the_original_context_is_found_where_transformers_finds_it(tmp_path, outside):
    save_model(tmp_path, rope_parameters={"rope_theta": 500.0, "factor": 8.0, **LLAMA3}, max_position_embeddings=128)
    edit_config(
        tmp_path,
        lambda c: c.update(outside) if outside else c["rope_parameters"].pop("original_max_position_embeddings"),
    )
    assert_has_the_logits_of_transformers(tmp_path)


def exported(tmp_path, monkeypatch, base, overrides):
    """Gives a run random trained weights without training, and returns its model and a function that exports it."""
    assert cli.dispatch(["run", *base, *overrides.split(), "launcher=manual", f"run.dir={tmp_path}/run"]) == 0
    run = RunFolder(tmp_path / "run")
    assert cli.dispatch(["resume", str(run.path)]) == 0 and not run.events.exists()
    engine, torch_seed = fresh(ALONE, configs.read(run)), torch.Generator().manual_seed(0)
    state = {shard.name: shard.tensor for shard in engine.state() if shard.name.startswith(WEIGHTS)}
    for tensor in state.values():
        tensor += 0.05 * torch.randn(tensor.shape, generator=torch_seed)
    monkeypatch.setattr("keepstep.checkpoint.manifest.read", lambda _: None)
    monkeypatch.setattr("keepstep.checkpoint.reader.Reader.of_folder", lambda *_: None)
    monkeypatch.setattr(
        "keepstep.checkpoint.load.fill", lambda shards, _: [s.tensor.copy_(state[s.name]) for s in shards]
    )
    return engine.model, lambda name, merge=False: export(run, run.path, tmp_path / name, "float32", merge)


@pytest.mark.parametrize(
    ("family", "tied", "overrides"),
    [
        ("llama", True, f"{ADDED} adapter.tokens=['<|end|>']"),
        ("qwen2", False, f"{ADDED} adapter.modules_to_save=[lm_head]"),
        ("llama", False, "adapter.tokens=[3,7]"),
        ("gpt2", True, "adapter.modules_to_save=[embed_tokens,lm_head]"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trained_rows_and_tables_load_in_peft_and_merge(tmp_path, monkeypatch, capsys, family, tied, overrides):
    base = fine_tuning(tmp_path, family, tie_word_embeddings=tied)
    ours, write = exported(tmp_path, monkeypatch, base, f"adapter=lora {overrides}")
    write("adapter"), write("merged", merge=True)
    ids = torch.arange(ours.shape.vocab - 40, ours.shape.vocab)[None].index_fill(1, torch.tensor([5]), 3)
    for theirs in (
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        torch.testing.assert_close(theirs(ids).logits, ours(ids), rtol=0, atol=2e-5)
    assert (ours.shape.vocab >= 325) == (ADDED in overrides)
    assert 3 in json.loads((tmp_path / "adapter/generation_config.json").read_text())["eos_token_id"]
    assert "Replies end with <|end|>" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("tied", "method", "ranks", "layout"),
    [
        pytest.param(True, f"adapter=lora {ADDED} adapter.tokens=[3]", 2, "parallel.pp=2", marks=pytest.mark.slow),
        (True, "adapter=lora adapter.tokens=[3]", 2, "parallel=zero3"),
        (False, f"adapter=qlora {ADDED} adapter.modules_to_save=[embed_tokens]", 3, "parallel=fsdp"),
    ],
)
def test_rows_and_tables_train_in_each_layout_as_on_one_rank(tmp_path, tied, method, ranks, layout):
    run = partial(train, steps=3, uneven=False, base=fine_tuning(tmp_path, tie_word_embeddings=tied))
    ours = run(f"{method} {layout}", ranks)
    torch.testing.assert_close(ours, run(method), rtol=0, atol=1e-5)
    assert any(name.endswith("_rows.delta") and name.startswith(WEIGHTS) and t.any() for name, t in ours[2].items())


def test_added_tokens_start_as_the_mean_and_another_tokenizer_is_refused(tmp_path):
    base = fine_tuning(tmp_path)
    head = fresh(ALONE, configure(ADDED, base=base)).model.head
    torch.testing.assert_close(head[323:], head[:323].mean(0).expand(2, -1))
    other = AutoTokenizer.from_pretrained(save_tokenizer(tmp_path / "other"))
    other.train_new_from_iterator([" ".join(map(str, range(9999)))], 400, show_progress=False).save_pretrained(
        tmp_path / "other"
    )
    with pytest.raises(UserError, match="or one that only adds tokens"):
        configure(f"data.tokenizer={tmp_path}/other", base=base)


@pytest.mark.parametrize(
    "overrides", ["model.rope_theta=10000", "model.rope_scaling=4", "model.rope_scaling=2 model.rope_type=linear"]
)
def test_the_context_can_be_extended_and_the_export_has_it(tmp_path, monkeypatch, overrides):
    rope = {"rope_parameters": {"rope_theta": 500.0, "rope_type": "default"}, "max_position_embeddings": 32}
    ours, write = exported(tmp_path, monkeypatch, fine_tuning(tmp_path, **rope), f"adapter=lora {overrides}")
    with pytest.raises(UserError, match="Add --merge"):
        write("adapter")
    write("merged", merge=True)
    ids, theirs = torch.randint(323, (1, 64)), AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(theirs(ids).logits, ours(ids), rtol=0, atol=2e-5)
    assert theirs.config.max_position_embeddings >= 64
    assert (ours.shape.rope_theta, ours.shape.rope_scaling) != (500, None)
    assert ours.shape.rope_context == (32 if "scaling" in overrides else 8192)


def test_an_end_token_that_was_never_trained_is_warned_of(tmp_path, capsys):
    base = fine_tuning(tmp_path)
    configure("adapter=lora", base=base)
    assert "never" not in capsys.readouterr().err.replace("that_was_never", "")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.lm_head.weight.data[3] = model.lm_head.weight.data[2]
    model.save_pretrained(tmp_path / "base", max_shard_size="200KB")
    configure("adapter=lora", base=base)
    assert "never to have trained <|end|>" in capsys.readouterr().err
    configure("adapter=lora adapter.tokens=[3]", base=base)
    assert "never to have" not in capsys.readouterr().err


def test_an_adapter_says_which_new_rows_it_cannot_train_or_export(tmp_path, capsys):
    base, other = fine_tuning(tmp_path), AutoTokenizer.from_pretrained(save_tokenizer(tmp_path / "other"))
    other.add_tokens(["<one>", "<two>"])
    other.save_pretrained(tmp_path / "other")
    configure(f"adapter=lora data.tokenizer={tmp_path}/other", base=base)
    assert "Add 'adapter.tokens=[320,321]'" in capsys.readouterr().err
    with pytest.raises(UserError, match="PEFT grows"):
        configure("adapter=lora model.vocab_size=384", base=base)
