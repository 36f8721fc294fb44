import errno
import shutil
import socket
import subprocess
import sys
import tempfile

from keepstep.checkpoint import local
from keepstep.checkpoint.manifest import File, Manifest, file_name
from keepstep.launch.agent.scratch import Scratch
from keepstep.launch.records import configs, jobs
from keepstep.launch.schedulers import liveness
from keepstep.run import files
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config

CLAIM = """
import sys
from keepstep.launch.agent.scratch import Scratch
from keepstep.run.folder import RunFolder
Scratch(sys.argv[1], "n", RunFolder(sys.argv[2])).claim()
"""


def test_an_unset_variable_is_no_folder(tmp_path):
    (run := RunFolder(tmp_path)).make()
    (scratch := Scratch("$NOT_SET/scratch", "n", run)).claim()
    assert "$NOT_SET is not set" in scratch.disk().problem and not scratch.path.exists()


def test_the_sweep_takes_what_dead_runs_left_and_nothing_else(tmp_path):
    base, runs = str(tmp_path / "scratch"), {}
    for name in ("dead", "deleted", "queued", "locked", "new"):
        runs[name] = run = RunFolder(tmp_path / name)
        run.make()
        configs.write(run, Config())
    paths = {name: Scratch(base, "n", run).path for name, run in runs.items()}
    for name in ("dead", "deleted", "queued"):
        job = liveness.claim(runs[name])  # live while this process is, so no later claim sweeps it
        subprocess.run([sys.executable, "-c", CLAIM, base, runs[name].path], check=True)
    Scratch(base, "n", runs["locked"]).claim()
    (stranger := paths["dead"].with_name("stranger")).mkdir()
    assert paths["dead"].exists() and paths["deleted"].exists()

    jobs.file(runs["dead"], job.number).unlink()
    shutil.rmtree(runs["deleted"].path)
    Scratch(base, "n", runs["new"]).claim()
    assert {name for name, path in paths.items() if path.exists()} == {"queued", "locked", "new"}
    assert stranger.exists()


def test_a_tmpdir_that_nodes_share_is_noticed_and_each_sweeps_only_its_own(tmp_path, monkeypatch):
    runs = [RunFolder(tmp_path / name) for name in ("dead", "new")]
    for run in runs:
        run.make()
        configs.write(run, Config())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    subprocess.run([sys.executable, "-c", CLAIM, tmp_path, runs[0].path], check=True)
    scratches = []
    for node, base in (("a", None), ("b", str(tmp_path))):
        monkeypatch.setattr(socket, "gethostname", lambda node=node: node)
        scratches.append(Scratch(base, node, runs[1], "launch"))
        scratches[-1].claim()
    by_default, chosen = scratches
    assert not chosen.disk().problem and "is shared between nodes" in chosen.warning
    monkeypatch.setattr(socket, "gethostname", lambda: "a")
    assert "is shared between nodes" in by_default.disk().problem
    assert Scratch(None, "n", runs[0]).path.exists()


def test_a_disk_that_is_too_full_to_write_to_still_gives_its_checkpoints(tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (run := RunFolder(tmp_path / "run")).make()
    scratch = Scratch(str(tmp_path / "scratch"), "n", run)
    file = File(file_name(0), 0, 8, 8, "", {})
    part = Manifest(run.id, 1, 5, 0, 0, False, 1, 1, {}, (file,))
    (path := local.path_of(scratch.path, part.key, 0)).parent.mkdir(parents=True)
    path.write_bytes(bytes(8))
    path.with_suffix(".json").write_text(part.text())
    monkeypatch.setattr(files, "replace", no_room)
    scratch.claim()
    assert "No space" in scratch.disk().problem
    assert [held["part"]["step"] for held in scratch.held_files()] == [5]
