import pytest

from keepstep.launch.script import preloading


@pytest.mark.parametrize(
    ("source", "is_preloaded"),
    [
        ("from peft import LoraConfig", True),
        ("import os, peft.tuners as tuners", True),
        ("def main():\n    import peft", True),
        ("import peft\nos.environ['TOKENIZERS_PARALLELISM'] = 'false'", True),
        ("import peft\nif os.environ['HF_HOME'] == os.environ.get('HF_TOKEN'): pass", True),
        ("import pefty\nfrom . import peft\n# import peft", False),
        ("os.environ['HF_HOME'] = '/data'\nimport peft", False),
        ('os.environ.setdefault("HF_HUB_OFFLINE", "1")\nimport peft', False),
        ("os.environ[name] = value\nimport peft", False),
        ("load_dotenv()\nimport peft", False),
        ("import unsloth\nimport peft", False),
    ],
)
def test_a_library_is_preloaded_if_it_is_imported_and_nothing_must_come_first(tmp_path, source, is_preloaded):
    (tmp_path / "tools").mkdir()
    texts = {"train.py": "from tools import model", "tools/model.py": source, "unused.py": "import trl\nload_dotenv()"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    files = [tmp_path / name for name in texts]
    assert preloading.modules([str(files[0])], files) == (["peft"] if is_preloaded else [])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import peft\nos.environ.update(settings)", "train.py:2 may set a variable"),
        ("load_dotenv()\nimport peft", "train.py:1 may set a variable"),
        ("import unsloth, peft", "imports unsloth"),
    ],
)
def test_a_warning_says_why_nothing_is_preloaded(tmp_path, caplog, source, reason):
    (script := tmp_path / "train.py").write_text(source)
    assert preloading.modules([str(script)], [script]) == []
    (warning,) = caplog.messages
    assert "not preloaded: peft." in warning and reason in warning


@pytest.mark.parametrize("source", ["import peft", "import torch\nload_dotenv()"])
def test_there_is_no_warning_if_no_preload_is_lost(tmp_path, caplog, source):
    (script := tmp_path / "train.py").write_text(source)
    preloading.modules([str(script)], [script])
    assert not caplog.messages


def test_a_library_that_is_run_as_a_module_is_preloaded():
    assert "trl.trainer.sft_trainer" in preloading.modules(["-m", "trl.scripts.sft"], [])


def test_the_classes_that_a_script_takes_from_transformers_are_preloaded(tmp_path):
    (script := tmp_path / "train.py").write_text("from transformers import LlamaForCausalLM, set_seed")
    assert preloading.modules([str(script)], [script])[-2:] == ["transformers.LlamaForCausalLM", "deepspeed"]
