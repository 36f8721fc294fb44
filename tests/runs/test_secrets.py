"""A secret reaches the process that needs it, and nothing else. A folder stands for the bucket, through fsspec."""

import gzip
import json
import os
import shutil
import stat
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from keepstep.launch import cli
from keepstep.launch.records import configs
from keepstep.run.folder import RunFolder
from tests.harness import SMALL, TEXT, keepstep

MARKER = "planted4secret2marker"
IN_THE_LAUNCHER = f"launcher.env.HF_TOKEN={MARKER}", f"recovery.on_event=[/bin/false,{MARKER}]"
SCRIPT = """
import json, os, sys
from pathlib import Path

key = json.loads(Path(__file__).with_name("service-account.json").read_text())["private_key"]
assert sys.argv[1:] == ["--lr", "3", "--token", key] and os.environ["HF_TOKEN"] == key
import torch, keepstep
torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(2, 2)
session = keepstep.attach(model=model)
while session.step < 3:
    session.end_step(loss=1.0)
session.finish()
"""


class Signed(SimpleHTTPRequestHandler):
    def send_head(self):
        if f"X-Amz-Signature={MARKER}" not in self.path:
            return self.send_error(403)
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def signed_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Signed, directory=TEXT.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{MARKER}@127.0.0.1:{server.server_port}/{TEXT.name}?X-Amz-Signature={MARKER}"
        server.shutdown()


def leaks(folder):
    """The files that have the marker in their name or their contents."""
    found = set()
    for path in filter(Path.is_file, folder.rglob("*")):
        contents = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if MARKER in str(path) or MARKER.encode() in contents:
            found.add(str(path.relative_to(folder)))
    return found


def assert_private(folder, names):
    assert leaks(folder) == names
    assert {stat.S_IMODE((folder / name).stat().st_mode) for name in names} == {0o600}


def test_a_signed_url_and_the_launchers_secrets_are_only_in_the_owners_config(tmp_path, signed_url):
    run, url = tmp_path / "run", f"file://{tmp_path}/bucket"
    places = f"run.dir={run}", f"data.cache_dir={tmp_path}/cache", f"checkpoint.remote.url={url}", "wandb.mode=offline"
    command = "run", *SMALL[1:], "train.steps=2", *places, *IN_THE_LAUNCHER
    said = keepstep(*command, f"data.path='{signed_url}'")
    said += keepstep("report", run, "-o", tmp_path / "report.html")
    said += keepstep("status", run, "--json") + keepstep("logs", run)
    assert "is finished" in (renewed := keepstep(*command, f"data.path='{signed_url}2&X-Amz-Date=2'"))
    assert "Downloading" not in renewed
    said += keepstep(*command, f"data.path='{signed_url.replace('Signature', 'Other')}'", code=2)
    assert "The server refuses" in said and MARKER not in said + renewed
    assert_private(tmp_path, {"run/config.yaml"})

    shutil.rmtree(tmp_path / "cache")
    again = "resume", url, f"run.dir={tmp_path}/moved", "train.steps=3"
    assert "text.txt are not stored here" in keepstep(*again, code=2)
    said = keepstep(*again, f"data.path='{signed_url}'", code=2)
    assert "launcher.env.HF_TOKEN: give it" in said and "recovery.on_event: give it" in said
    assert "Finished at step 3" in keepstep(*again, f"data.path='{signed_url}'", *IN_THE_LAUNCHER)


@pytest.mark.slow
def test_a_scripts_flag_and_key_stay_out_of_the_bucket_and_are_asked_for_again(tmp_path):
    project, run, url = tmp_path / "project", tmp_path / "out/run", f"file://{tmp_path}/out/bucket"
    project.mkdir()
    (project / "train.py").write_text(SCRIPT)
    (project / "service-account.json").write_text(key := json.dumps({"private_key": MARKER}))
    arguments = "--lr", "3", "--token", MARKER
    keys = f"run.dir={run}", f"checkpoint.remote.url={url}", "checkpoint.shared.keep_every=2", IN_THE_LAUNCHER[0]
    said = keepstep("run", *keys, "--", "train.py", *arguments, cwd=project)
    said += keepstep("report", run, "-o", tmp_path / "out/report.html")
    said += keepstep("run", *keys, "--", "train.py", "--lr", "4", "--token", MARKER, cwd=project, code=2)
    assert MARKER not in said
    assert_private(tmp_path / "out", {"run/config.yaml", "run/script/service-account.json"})

    shutil.rmtree(project)
    again = "resume", url, f"run.dir={tmp_path}/moved", "--step", 2, IN_THE_LAUNCHER[0]
    said = keepstep(*again, code=2)
    assert "-- --lr 3 --token <hidden>" in said and "moved/script/service-account.json: put that file" in said
    (tmp_path / "moved/script/service-account.json").write_text(key)
    assert "cannot change" in keepstep(*again, "--", "--lr", "4", "--token", MARKER, code=2)
    assert "Finished at step 3" in keepstep(*again, "--", *arguments)


@pytest.mark.parametrize("launcher", [["launcher=slurm"], ["launcher=kubernetes", "launcher.image=image"]])
def test_a_dry_run_prints_no_secret(tmp_path, monkeypatch, capsys, launcher):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "absent"))
    keys = *IN_THE_LAUNCHER, f"launcher.setup=['export WANDB_API_KEY={MARKER}']", "launcher.env.NCCL_DEBUG=INFO"
    assert cli.dispatch(["run", *SMALL, *launcher, *keys, f"run.dir={tmp_path}/run", "launcher.dry_run=true"]) == 0
    printed = "".join(capsys.readouterr())
    assert MARKER not in printed and "NCCL_DEBUG" in printed and "INFO" in printed


def test_a_colleague_reads_the_config_without_what_may_hold_a_secret(tmp_path, monkeypatch):
    run = RunFolder(tmp_path / "run")
    assert cli.dispatch(["run", *SMALL, "launcher=manual", f"run.dir={run.path}", f"launcher.env.ANY={MARKER}"]) == 0
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & stat.S_IROTH))
    assert configs.read(run).launcher.env == {"ANY": "<hidden>"} and configs.read(run).model.dim == 32
    assert cli.dispatch(["status", str(run.path)]) == 0
