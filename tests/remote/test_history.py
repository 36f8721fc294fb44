"""A folder and a bucket that disagree. A folder stands for the bucket, through fsspec."""

import shutil
from dataclasses import replace

import pytest
import torch

from keepstep.checkpoint import manifest
from keepstep.errors import CorruptCheckpointError
from keepstep.launch import cli
from keepstep.launch.records import configs
from keepstep.launch.remote.upload import Uploader
from tests import saboteurs
from tests.harness import SMALL, Run, keepstep
from tests.kube.user import EXAMPLE

pytestmark = pytest.mark.s3

ONLY_THE_LAST_UPLOAD_ENDS = """
@faults.at("process_start")
def hold_uploads(role):
    if role == "agent":
        from keepstep.launch.leader.checkpoints.uploads import Uploads
        upload = Uploads._upload

        def only_the_last(self, uploader, path, listing):
            if listing.step == 8:
                upload(self, uploader, path, listing)

        Uploads._upload = only_the_last
"""


def test_neither_an_old_folder_nor_a_damaged_bucket_changes_a_run_in_silence(tmp_path, capsys):
    def call(*args, code=0):
        assert cli.dispatch(list(map(str, args))) == code
        return "".join(capsys.readouterr())

    run, bucket = Run(tmp_path / "first", "train.steps=2"), tmp_path / "bucket"
    url = f"file://{bucket}"
    run.complete(f"checkpoint.remote.url={url}")
    shutil.copytree(run.path, tmp_path / "backup")
    keepstep("resume", run.path, "train.steps=4", "optim.lr=1e-5")
    shutil.rmtree(run.path)
    shutil.copytree(tmp_path / "backup", run.path)
    assert "has step 4, of which" in call("resume", run.path, "train.steps=6", code=2)

    (bucket / "keepstep.json").write_text("{")
    assert "belongs to another run" in call(
        "run", *SMALL, f"run.dir={tmp_path}/other", f"checkpoint.remote.url={url}", code=2
    )
    assert "is finished, at step 4" in call("resume", url, f"run.dir={tmp_path}/second")
    site = "--config-dir", EXAMPLE / "conf", "launcher=cloud", "launcher.dry_run=true"
    assert "claimName: shared" in call("resume", tmp_path / "second", "train.steps=6", *site)
    assert "is ready" in call("resume", tmp_path / "second", "train.steps=6", "launcher=manual")

    (records,) = bucket.glob("checkpoints/step-00000004-*/records.tar.gz")
    records.write_bytes(records.read_bytes()[:-9])
    assert "it is damaged" in call("export", url, tmp_path / "model", code=1)
    printed = call("resume", url, f"run.dir={tmp_path}/third")
    assert "step 4 is damaged" in printed and "settings were changed between steps 2 and 4" in printed
    assert "is finished, at step 2" in printed
    assert records.with_name("manifest.json").exists()


def test_going_back_sets_the_newest_checkpoint_aside_in_the_bucket_and_in_the_folder(tmp_path):
    run, bucket = Run(tmp_path, "train.steps=100", "checkpoint.shared.every=2"), tmp_path / "bucket"
    run.plant(saboteurs.AWAIT_COPIES)
    run.start(f"checkpoint.remote.url=file://{bucket}", until=7)
    keepstep("stop", run.path)
    run.process.wait()
    newest = max(run.checkpoints())
    run.gate()
    keepstep("resume", run.path, "--step", 4, "train.steps=5")
    assert [manifest.read(path).step for path in run.folder.checkpoints.glob("aside-*")] == [newest]
    (aside,) = bucket.glob("checkpoints/*/aside.json")
    assert f"step-{newest:08d}" in aside.parent.name and list(aside.parent.glob("rank-*"))

    moved = Run(tmp_path / "moved")
    shutil.copytree(bucket, tmp_path / "copy")
    keepstep("resume", f"file://{tmp_path}/copy", f"run.dir={moved.path}", "--step", newest, "train.steps=12")
    listed = sorted(run.folder.checkpoints.iterdir())
    keepstep("resume", run.path, "--step", newest, f"train.steps={newest}", code=2)
    assert sorted(run.folder.checkpoints.iterdir()) == listed
    assert "had been set aside" in keepstep("resume", run.path, "--step", newest, "train.steps=12")
    assert run.resumes()[-1] == moved.resumes()[-1] == (newest, "shared")
    torch.testing.assert_close(moved.tensors(), run.tensors(), rtol=0, atol=0)


def test_only_the_two_newest_checkpoints_have_records_and_one_that_the_run_goes_back_to_gets_them(tmp_path):
    def steps_with_records():
        return [int(path.parent.name.split("-")[1]) for path in sorted(bucket.glob("*/*/records.tar.gz"))]

    run, bucket = Run(tmp_path, "train.steps=8", "checkpoint.shared.keep_every=2"), tmp_path / "bucket"
    run.plant(saboteurs.AWAIT_COPIES)
    run.complete(f"checkpoint.remote.url=file://{bucket}")
    assert set(steps_with_records()) <= {6, 8} and cli.dispatch(["checkpoints", f"file://{bucket}", "--verify"]) == 0
    keepstep("resume", run.path, "--step", 2, "train.steps=3", "launcher=manual")
    Uploader(run.folder, configs.read(run.folder)).prune()
    assert 2 in steps_with_records()
    assert "Downloading step 2" in keepstep("resume", f"file://{bucket}", f"run.dir={tmp_path}/moved")


def test_sigterm_leaves_a_backlog_of_uploads_to_the_next_job(tmp_path):
    run, bucket = Run(tmp_path, "checkpoint.shared.keep_every=2"), tmp_path / "bucket"
    run.plant(saboteurs.AWAIT_COPIES)  # else a slow save of one step makes the tier skip the next
    run.plant(ONLY_THE_LAST_UPLOAD_ENDS)
    run.start(f"checkpoint.remote.url=file://{bucket}", until=7)
    run.process.terminate()
    run.process.wait()
    assert [manifest.read(path.parent).step for path in bucket.glob("*/*/manifest.json")] == [8]
    assert "lacks the earlier steps 6, 4, 2" in run.events("warning")[-1]["text"]


def test_a_step_that_is_saved_again_during_its_upload_is_not_damaged(tmp_path):
    run = Run(tmp_path, "train.steps=2").complete()
    path = run.checkpoints()[2]
    earlier = replace(manifest.read(path), final=False)

    def send(_):
        raise CorruptCheckpointError("the hash of a file does not match")

    uploader = Uploader(run.folder, configs.read(run.folder).with_remote(f"file://{tmp_path}/bucket"))
    assert uploader.upload(path, earlier, send) is False
    with pytest.raises(CorruptCheckpointError):
        uploader.upload(path, manifest.read(path), send)
