import shutil
import subprocess
import sys

from launch import jobs
from launch.node.scratch import Scratch
from trainer.config import Config
from trainer.folder import RunFolder

CLAIM = """
import sys
from launch.node.scratch import RunFolder, Scratch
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
        run.freeze(Config())
    paths = {name: Scratch(base, "n", run).path for name, run in runs.items()}
    for name in ("dead", "deleted", "queued"):
        job = jobs.claim(runs[name])  # live while this process is, so no later claim sweeps it
        subprocess.run([sys.executable, "-c", CLAIM, base, runs[name].path], check=True)
    Scratch(base, "n", runs["locked"]).claim()
    (stranger := paths["dead"].with_name("stranger")).mkdir()
    assert paths["dead"].exists() and paths["deleted"].exists()

    jobs.file(runs["dead"], job.number).unlink()
    shutil.rmtree(runs["deleted"].path)
    Scratch(base, "n", runs["new"]).claim()
    assert {name for name, path in paths.items() if path.exists()} == {"queued", "locked", "new"}
    assert stranger.exists()
