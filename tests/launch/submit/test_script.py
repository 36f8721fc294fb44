import subprocess

import pytest

from keepstep.launch import cli
from keepstep.launch.records import configs
from keepstep.launch.records.project import frozen_files
from keepstep.run.folder import RunFolder
from tests.scripts.project import make_project


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path / "project"))
    return tmp_path / "project"


def set_up(*args):
    assert cli.dispatch(["run", "launcher=manual", *args]) == 0


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ("run optim.lr=1e-4 -- train.py", "optim.lr sets up the built-in trainer"),
        ("run run.seed=0 -- train.py", "run.seed sets up"),
        ("run parallel=ddp -- train.py", "parallel sets up"),
        ("run +recipe=llama3-8b-fp8 -- train.py", "recipe sets up"),
        ("run recovery.skip_spikes=true -- train.py", "recovery.skip_spikes sets up"),
        ("run -- trian.py", "There is no script trian.py"),
        ("run -- --nproc-per-node 2 train.py", "launcher.procs_per_node"),
        ("run --", "give a script"),
        ("run script.max_code_size=1K -- train.py", "exceed script.max_code_size=1K"),
        ("plan -- train.py", "Only `keepstep run`, `resume` and `drill` take a script"),
        ("drill optim.lr=1e-4 -- train.py", "optim.lr sets up the built-in trainer"),
        ("drill --shrink -- train.py", "--shrink is for the built-in trainer"),
    ],
)
def test_what_a_script_would_ignore_or_cannot_do_is_refused(project, capsys, args, said):
    assert cli.dispatch(args.split()) == 2
    assert said in capsys.readouterr().err and not (project / "runs").exists()


def test_a_run_is_named_by_its_script_and_arguments_and_keeps_them(project, capsys):
    for args in ("--lr 1", "--lr 2", "--lr 1"):
        set_up("launcher.env.A=b", "--", "train.py", *args.split())
    first, _ = (project / "runs").iterdir()
    assert first.name.startswith("train-") and "Note" not in capsys.readouterr().err
    assert cli.dispatch(["run", f"run.dir={first}", "--", "train.py", "--lr", "3"]) == 2
    assert cli.dispatch(["resume", str(first), "train.steps=5"]) == 2
    assert cli.dispatch(["resume", str(first), "launcher.nodes=2"]) == 0


def test_a_script_skips_no_batch_and_stops_on_a_divergence_unless_it_is_told_otherwise(project):
    def rules(name):
        recovery = configs.read(RunFolder(name)).recovery
        return recovery.max_skipped_batches, recovery.on_divergence

    set_up("run.dir=a", "--", "train.py")
    set_up("run.dir=b", "recovery.max_skipped_batches=10", "recovery.on_divergence=continue", "--", "train.py")
    assert (rules("a"), rules("b")) == ((0, "stop"), (10, "continue"))
    assert cli.dispatch(["resume", "a", "recovery.max_skipped_batches=2", "recovery.on_divergence=continue"]) == 0
    assert rules("a") == (2, "continue")


def test_code_is_copied_the_rest_is_linked_and_an_update_keeps_what_the_script_wrote(project, capsys):
    subprocess.run(["git", "init", "-q"], check=True)
    (project / ".gitignore").write_text("ignored/")
    (project / "ignored").mkdir()
    for name in ("ignored/big.py", "conf/model.yaml", "state.json", "old.py"):
        (project / name).write_text("first")
    (project / "corpus.json").write_bytes(bytes(2**20 + 1))
    for name in ("saved/state.json", "saved/model.pt", "runs/notes.txt"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    set_up("run.dir=runs/a", "--", "train.py")
    copy = RunFolder("runs/a").script
    assert {path.name for path in copy.iterdir() if path.is_symlink()} >= {
        "ignored",
        "data.bin",
        "corpus.json",
        "saved",
    }
    assert [path.name for path in (copy / "runs").iterdir()] == ["notes.txt"]

    for name in ("state.json", "checkpoint.pt"):
        (copy / name).write_text("by the script")
    (project / "conf/model.yaml").write_text("second")
    (project / "old.py").unlink()
    assert cli.dispatch(["resume", "runs/a"]) == 0
    assert "--update-code" in capsys.readouterr().err and (copy / "conf/model.yaml").read_text() == "first"
    assert cli.dispatch(["resume", "runs/a", "--update-code"]) == 0
    assert (copy / "conf/model.yaml").read_text() == "second" and not (copy / "old.py").exists()
    assert [(copy / name).read_text() for name in ("state.json", "checkpoint.pt")] == ["by the script"] * 2


def test_a_config_file_that_was_made_private_stays_out_of_a_bucket(project):
    for name, mode in (("private.json", 0o600), ("public.json", 0o644)):
        (project / name).write_text('{"key": "value"}')
        (project / name).chmod(mode)
    set_up("run.dir=run", "--", "train.py")
    assert {"private.json", "public.json"} & {path.name for path in frozen_files(RunFolder("run"))} == {"public.json"}
