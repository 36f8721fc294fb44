import os
from pathlib import Path

import pytest

from keepstep.launch import cli
from keepstep.launch.records import configs, named_files, project
from keepstep.run.folder import RunFolder
from tests.harness import REPO, SMALL, whole_rows
from tests.scripts.project import make_project


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path / "project"))


def set_up(name, *args):
    assert cli.dispatch(["run", "launcher=manual", f"run.dir={name}", *args]) == 0
    return RunFolder(name)


def frozen_texts(run):
    return {path.read_text() for path in named_files.copies(run)}


def test_a_run_keeps_its_seed_and_another_run_has_its_own():
    first, again, other = (configs.read(set_up(name, "--", "train.py")).resolved.script_seed for name in "aab")
    assert first == again != other


def test_arguments_change_on_record_and_the_script_does_not(capsys):
    run = set_up("run", "--", "train.py", "--start-token", "5")
    for words in ("--start-token 6", "trainer.py", "-m train", ""):
        assert cli.dispatch(["resume", "run", "--", *words.split()]) == 2
        assert "-- train.py NEW_ARGS" in capsys.readouterr().err
    assert cli.dispatch(["resume", "run", "run.init_from=other"]) == 2
    assert cli.dispatch(["run", "run.dir=run", "--", "train.py", "--start-token", "6", "--lr", "1"]) == 2
    assert "keepstep resume run -- train.py NEW_ARGS" in capsys.readouterr().err

    os.chdir("..")  # the script is also found from the run's working folder
    for token in "66":
        assert cli.dispatch(["resume", str(run.path), "--", "train.py", "--start-token", token]) == 0
    assert configs.read(run).resolved.script_arguments == ["--start-token", "6"]
    assert [event["kind"] for event in whole_rows(run.events)] == ["config_changed"]


def test_the_built_in_trainer_and_a_script_do_not_take_each_others_runs(capsys):
    set_up("run", *SMALL)
    assert cli.dispatch(["resume", "run", "--", "train.py"]) == 2
    assert "takes no script" in capsys.readouterr().err
    assert cli.dispatch(["run", f"run.init_from={REPO}/tests/fixtures/format-1/run", "--", "train.py"]) == 2
    assert "is the built-in trainer's" in capsys.readouterr().err


def test_a_folder_that_a_refused_branch_has_left_gives_a_new_run_no_checkpoint():
    run = set_up("run", f"run.init_from={REPO}/tests/fixtures/format-2/step-00000001", "--", "train.py")
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-00000001"]
    run.config_file.unlink()  # as when the scheduler refuses the job
    assert not list(set_up("run", "--", "train.py").checkpoints.glob("step-*"))


def test_named_config_files_are_frozen_when_they_are_first_named_and_again_by_an_update(capsys):
    inputs = ["a.yaml", "../b.json", "c.toml", "d.py", "arguments.txt", "key.yaml"]
    for name in (*inputs, "later.yaml", "results.json", "login.json", "rows.csv"):
        Path(name).write_text(name)
    Path("key.yaml").write_text("api_key: a1b2c3d4e5f6")
    Path("large.json").write_bytes(bytes(2**20 + 1))
    words = "--config a.yaml --b=../b.json model=c.toml d.py @arguments.txt key.yaml absent.yaml"
    words += " --output_file results.json --credentials login.json --data large.json rows.csv"
    run = set_up("run", "--", "train.py", *words.split())
    assert frozen_texts(run) == {Path(name).read_text() for name in inputs}
    assert not [path for path in project.frozen_files(run) if "a1b2c3" in path.read_text()]

    for name in ("a.yaml", "later.yaml", "new.json"):
        Path(name).write_text(f"edited {name}")
    assert cli.dispatch(["resume", "run", "--", "train.py", "./a.yaml", "later.yaml"]) == 0
    assert {text for text in frozen_texts(run) if "edited" in text} == {"edited later.yaml"}
    assert "froze it: a.yaml. " in capsys.readouterr().err
    assert cli.dispatch(["resume", "run", "--update-code"]) == 0
    assert "edited a.yaml" in frozen_texts(run) and "has changed" not in capsys.readouterr().err
