"""`run.init_from` is judged at launch, and an error of storage is taken for neither damage nor absence."""

import errno
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

from keepstep.checkpoint import manifest
from keepstep.checkpoint.reader import Reader
from keepstep.errors import UserError
from keepstep.launch import cli
from keepstep.launch.setup import origin
from tests.harness import SMALL, flip_byte

BRANCH = ("run", *SMALL, "launcher=manual", "run.dir=r", "run.init_from=parent")


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0):
        returned, printed = cli.dispatch(list(args)), "".join(capsys.readouterr())
        assert returned == code, printed
        return printed

    return run


@pytest.fixture
def parent(undisturbed, tmp_path):
    """A checkpoint of three files."""
    return shutil.copytree(undisturbed().checkpoints()[10], tmp_path / "parent")


def stale(*_):
    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))


@pytest.mark.parametrize("name", [manifest.file_name(0), manifest.file_name(2), manifest.NAME])
def test_a_flipped_byte_is_found_at_launch_and_leaves_no_run(call, parent, name):
    flip_byte(parent / name)
    printed = call(*BRANCH, code=2)
    assert "not a good checkpoint" in printed and name in printed
    assert not Path("r").exists()


def test_a_branch_that_has_not_trained_is_verified_again(call, parent):
    call(*BRANCH)
    flip_byte(Path("r/init", manifest.file_name(1)))
    printed = call("resume", "r", code=2)
    assert "not a good checkpoint" in printed and "start a new run" in printed  # a run's origin cannot be changed
    assert "not a good checkpoint" in call(*BRANCH, code=2)
    Path("r/metrics.jsonl").write_text('{"step": 1}\n')
    assert "Verifying" not in call("resume", "r")


def test_a_sweep_reads_it_once_and_a_dry_run_not_at_all(call, parent):
    assert "Verifying" not in call(*BRANCH, "launcher=slurm", "launcher.dry_run=true")
    assert call(*BRANCH, "--multirun", "optim.lr=0.1,0.2").count("Verifying") == 1


def test_the_files_are_read_at_once_with_word_of_progress(parent, monkeypatch, capsys):
    together, blocks = threading.Barrier(3, timeout=30), Reader.blocks

    def slowly(reader):
        together.wait()
        yield from blocks(reader)
        time.sleep(0.3)

    monkeypatch.setattr(Reader, "blocks", slowly)
    monkeypatch.setattr(origin, "_PROGRESS_SECONDS", 0.05)
    origin.verify(parent)
    assert "Verified" in capsys.readouterr().err


def test_a_checkpoint_that_is_pruned_meanwhile_is_not_called_damaged(parent, monkeypatch):
    of_folder = Reader.of_folder

    def pruned(*args):
        shutil.rmtree(parent)
        return of_folder(*args)

    monkeypatch.setattr(Reader, "of_folder", pruned)
    with pytest.raises(UserError, match="was pruned"):
        origin.verify(parent)


@pytest.mark.parametrize(("owner", "name"), [(manifest, "read"), (Reader, "read")])
def test_unavailable_storage_is_not_called_damage(call, parent, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, stale)
    printed = call(*BRANCH, code=2)
    assert "cannot be read (Stale file handle)" in printed and "not a good" not in printed
    assert not Path("r").exists()


def test_only_a_link_that_cannot_be_made_becomes_a_symbolic_one(parent, tmp_path, monkeypatch):
    def elsewhere(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", stale)
    with pytest.raises(OSError, match="Stale"):
        origin.pin(parent, tmp_path / "init")
    monkeypatch.setattr(os, "link", elsewhere)
    origin.pin(parent, tmp_path / "init")
    assert (tmp_path / "init" / manifest.NAME).is_symlink()


@pytest.mark.parametrize("name", ["run.json", "config.yaml", "code"])
def test_a_run_that_cannot_be_seen_is_not_overwritten(call, monkeypatch, name):
    launch = "run", *SMALL, "launcher=manual", "run.dir=r"
    call(*launch)
    Path("r/code/keepstep/conf/mine.yaml").touch()
    stat = Path.stat
    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", lambda path, **how: stale() if path.name == name else stat(path, **how))
        assert "Stale file handle" in call(*launch, code=2)
    assert Path("r/code/keepstep/conf/mine.yaml").exists()
