"""An exported tokenizer gives the run's ids, in transformers 4 as in 5."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from keepstep.errors import RunError
from keepstep.trainer import tokenizer_files
from keepstep.trainer.data import tokenizer
from keepstep.trainer.export.tokenizer import write
from tests.models import CHATML, save_tokenizer

TEXT = "In 2024,  the ford  wasn't dry.\n<|end|> é"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def exported(home, coder, family):
    (home / "out").mkdir(parents=True)
    coder.save(home / "saved", chat=True)
    (home / "out/config.json").write_text(json.dumps({"model_type": family}))
    write(home / "saved", home / "out")
    return home / "out"


def ids_of(coder):
    return list(map(int, coder.encode([TEXT])[0]))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_each_family_loads_the_runs_own_tokenizer(tmp_path, family):
    for number, coder in enumerate((tokenizer.Bytes(), tokenizer.load(str(save_tokenizer(tmp_path / "bpe"))))):
        loaded = AutoTokenizer.from_pretrained(exported(tmp_path / str(number), coder, family))
        assert loaded.encode(TEXT, add_special_tokens=False) == ids_of(coder) and loaded.decode(ids_of(coder)) == TEXT


def test_a_tokenizer_that_cannot_be_written_rightly_fails_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_files, "write", lambda *_: None)
    tokenizer.Bytes().save(tmp_path / "saved")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(RunError, match="a probe text gives the ids"):
        write(tmp_path / "saved", tmp_path / "out")


def test_a_class_that_does_not_fit_its_vocabulary_is_noticed_and_set_aside(tmp_path, capsys):
    expected = ids_of(tokenizer.load(str(save_tokenizer(tmp_path / "bpe"))))
    (tmp_path / "bpe/tokenizer_config.json").write_text('{"tokenizer_class": "GemmaTokenizer", "eos_token": "</s>"}')
    coder = tokenizer.load(str(tmp_path / "bpe"))
    assert ids_of(coder) == expected and "is used as it stands" in capsys.readouterr().err
    assert (
        AutoTokenizer.from_pretrained(exported(tmp_path, coder, "llama")).encode(TEXT, add_special_tokens=False)
        == expected
    )


@pytest.mark.examples
def test_transformers_4_loads_each_export_and_an_unchanged_tokenizer_is_a_copy(tmp_path):
    (template := tmp_path / "template").write_text(CHATML)
    cases = [
        (tokenizer.load(SMOL), "llama"),
        (tokenizer.load(SMOL, str(template), added_tokens=["<|end|>"]), "llama"),
        (tokenizer.load(SMOL), "qwen2"),
        (tokenizer.load("openai-community/gpt2"), "gpt2"),
        (tokenizer.load(str(save_tokenizer(tmp_path / "bpe"))), "qwen3"),
        (tokenizer.Bytes(), "qwen2"),
    ]
    folders = [exported(tmp_path / str(number), *case) for number, case in enumerate(cases)]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (folders[0] / name).read_bytes() == Path(hf_hub_download(SMOL, name)).read_bytes()
    script = f"""
import json, sys, transformers
assert transformers.__version__.startswith("4.57")
for folder in sys.argv[1:]:
    for trust in (None, True):
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        ids = loaded.encode({TEXT!r}, add_special_tokens=False)
        print(json.dumps([ids, loaded.eos_token_id, loaded.chat_template]))
"""
    python = Path(sys.prefix, "transformers-4/bin/python")  # from `make .venv/transformers-4`
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    done = subprocess.run(
        [python, "-c", script, *folders], capture_output=True, text=True, env=env, stdin=subprocess.DEVNULL
    )
    expected = [[ids_of(coder), coder.eos, coder.for_chat().chat_template] for coder, _ in cases for _ in range(2)]
    assert list(map(json.loads, done.stdout.splitlines())) == expected, done.stderr
