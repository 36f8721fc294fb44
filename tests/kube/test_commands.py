import json
import os
import shutil

import psutil
import pytest
import torch

import keepstep as library
from tests.harness import REPO, SMALL, keepstep
from tests.kube.user import EXAMPLE

pytestmark = pytest.mark.kubernetes


def test_the_api_server_takes_the_examples_and_refuses_a_misspelt_field(new_job, cluster, monkeypatch):
    site = "--config-dir", EXAMPLE / "conf", "launcher=cloud", "launcher.dry_run=true", "train.global_batch=8"
    printed = keepstep("run", *SMALL, *site, "launcher.queue=team")
    cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=printed[printed.index("apiVersion") :])

    # From here on, with no more rights than the login pod has.
    cluster.kubectl("apply", "-f", EXAMPLE / "login.yaml")
    cluster.kubectl("delete", "pod", "keepstep-login", "--wait=false")
    run = new_job("launcher.nodes=1", "launcher.gpus_per_node=3", "launcher.queue=team")
    config = json.loads((cluster.path / "kubeconfig").read_text())
    config["users"][0]["user"]["token"] = cluster.kubectl("create", "token", "keepstep-login").strip()
    (run.home / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(run.home / "kubeconfig"))

    assert (
        'unknown field "spec.template.spec.nodeSelecter"' in run.submit("launcher.pod.nodeSelecter.a=b", code=2).printed
    )
    assert not run.folder.exists()
    assert "Kueue has not taken the Job" in run.submit().printed
    assert run.job()["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert run.wait(lambda: "Insufficient nvidia.com/gpu" in (run.status()["cause"] or ""))
    assert "is already running" in run.submit(code=2).printed

    config["users"][0]["user"]["token"] = "expired"
    (run.home / "expired").write_text(json.dumps(config))
    printed = keepstep("status", run.path, env=os.environ | {"KUBECONFIG": str(run.home / "expired")})
    assert "Kubernetes cannot be asked" in printed and "queued" in printed
    assert "Stopped before it could train" in keepstep("stop", run.path)
    assert not cluster.kubectl("get", "jobs", "-oname")


def test_a_script_survives_an_eviction_and_goes_on_from_the_bucket_without_its_project(new_job, tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    shutil.copy(REPO / "tests/scripts/regression.py", project)
    monkeypatch.chdir(project)
    url, text = f"file://{tmp_path}/bucket", "$(HOME) $$ 'a'"
    script = "train.device=cpu", "recovery.hang_timeout=1h", "--", "regression.py", "12"
    run = new_job("launcher.nodes=2", "launcher.spares=1", f"checkpoint.remote.url={url}", base=())
    run.args += [f'launcher.env.NOTE="{text}"', *script]
    run.submit(until=4)
    assert psutil.Process(run.worker(0)["pid"]).parent().parent().environ()["NOTE"] == text
    run.kubectl("delete", "pod", run.pod_on(run.nodes()[1]), "--wait=false")
    assert run.await_event("resume")["steps_lost"] == 0
    run.advance(8)
    keepstep("stop", run.path)
    run.finish("stopped")

    keepstep("run", f"run.dir={tmp_path}/plain", "launcher.procs_per_node=2", *script)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project)
    shutil.rmtree(run.path)
    printed = keepstep("resume", url, f"run.dir={tmp_path}/moved", "launcher=local", "launcher.nodes=2")
    assert "is not here, so the script runs in" in printed and "Resumed from step 9" in printed
    ours, theirs = (library.load_checkpoint(tmp_path / name)["model"] for name in ("moved", "plain"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_check_tests_each_pods_node_and_its_way_to_the_bucket(new_job, tmp_path):
    printed = keepstep("check", *new_job("launcher.nodes=2", f"checkpoint.remote.url=file://{tmp_path}/bucket").args)
    assert "All passed" in printed and printed.count("all-reduce") == printed.count("remote tier") == 2


@pytest.mark.slow
def test_the_drill_passes(new_job):
    run = new_job("launcher.nodes=2", "launcher.spares=1", "recovery.hang_timeout=auto")
    assert "The weights match, bit for bit" in keepstep("drill", *run.args)


@pytest.mark.slow
def test_a_job_whose_pods_cannot_start_fails(new_job):
    run = new_job("launcher.nodes=1", "launcher.python=/absent/python").submit().finish("failed", "Failed")
    assert f"kubectl logs -n default -l keepstep/job={run.name}" in run.status()["cause"]
