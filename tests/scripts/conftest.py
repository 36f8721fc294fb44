import shutil
from pathlib import Path

import pytest

from tests.scripts.project import make_project

SCRIPTS = (
    "accelerated.py",
    "convnet.py",
    "engine.py",
    "lit.py",
    "mistakes.py",
    "one_pass.py",
    "ordinary.py",
    "regression.py",
    "sharded.py",
    "tiny_llm.py",
)


@pytest.fixture
def script_run(new_run, tmp_path, monkeypatch):
    """Makes a run in `tmp_path/project`, which is the working folder and has this folder's scripts."""
    monkeypatch.chdir(make_project(tmp_path / "project"))
    for name in SCRIPTS:
        shutil.copy(Path(__file__).with_name(name), name)

    def make(*args):
        run = new_run()
        run.args = [f"run.dir={run.path}", "train.device=cpu", *args]
        return run

    return make
