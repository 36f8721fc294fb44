import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from keepstep.errors import RunError, UserError
from keepstep.launch.records import configs
from keepstep.run.folder import RunFolder
from keepstep.trainer.export import weight_files
from keepstep.trainer.export.main import export
from keepstep.trainer.model.decoder import Decoder
from tests.harness import keepstep


def assert_gives_our_logits(run, out, length=None):
    ours = Decoder(configs.read(run.folder).model)
    ours.load_state_dict({name[6:]: tensor for name, tensor in run.tensors().items() if name.startswith("model/")})
    theirs, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    tokenizer, text = AutoTokenizer.from_pretrained(out), "Licence, één 語 " * 40
    ids = tokenizer(text, return_tensors="pt").input_ids
    assert ids.tolist() == [list(text.encode())] and tokenizer.decode(ids[0]) == text
    ids = ids[:, :length]
    torch.testing.assert_close(theirs(ids).logits, ours(ids), rtol=0, atol=1e-5 * ours(ids).abs().max().item())


def test_the_export_gives_our_logits_in_transformers(undisturbed, tmp_path):
    keepstep("export", undisturbed("fsdp").path, tmp_path / "out")
    assert_gives_our_logits(undisturbed("fsdp"), tmp_path / "out")


def test_a_tied_and_stretched_model_exports_in_shards(new_run, tmp_path, monkeypatch):
    run = new_run("model.tie_embeddings=true", "model.rope_scaling=8", "parallel=fsdp", "launcher.procs_per_node=2")
    run.complete("precision=bf16", "optim.lr=0.02")
    assert run.curve()[30]["loss"] < 3.5
    monkeypatch.setattr(weight_files, "SHARD_VALUES", 5000)
    export(run.folder, run.checkpoints()[30], tmp_path / "out", "float32")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2
    assert_gives_our_logits(run, tmp_path / "out")
    with pytest.raises(UserError, match="not an empty folder"):
        export(run.folder, run.checkpoints()[30], tmp_path / "out", "float32")


def test_qk_norm_and_the_initial_scale_train_and_export(new_run, tmp_path):
    run = new_run("model.qk_norm=true", "model.init_std=0.1", "train.steps=2").complete()
    assert run.tensors()["model/lm_head.weight"].std().item() == pytest.approx(0.1, rel=0.05)
    assert "model/layers.0.self_attn.q_norm.weight" in run.tensors()
    export(run.folder, run.checkpoints()[2], tmp_path / "out", "float32")
    assert_gives_our_logits(run, tmp_path / "out")


def test_a_decoder_that_was_edited_is_not_exported_as_a_llama(undisturbed, tmp_path):
    run = RunFolder(shutil.copytree(undisturbed().path, tmp_path / "run"))
    decoder, checkpoint = run.code / "keepstep/trainer/model/decoder.py", undisturbed().checkpoints()[30]
    decoder.write_text(decoder.read_text().replace("F.silu(", "F.relu("))
    with pytest.raises(RunError, match="logits that differ from the run's"):
        export(run, checkpoint, tmp_path / "out", "bfloat16")
    assert not (tmp_path / "out").exists()
    export(run, checkpoint, tmp_path / "out", "bfloat16", check=False)
    assert (tmp_path / "out/model.safetensors").exists()
