"""A folder and a bucket that disagree. A folder stands for the bucket, through fsspec."""

import shutil

import pytest

from launch import cli
from tests.harness import SMALL, Run, keepstep
from tests.kube.user import EXAMPLE

pytestmark = pytest.mark.s3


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
