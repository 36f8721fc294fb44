"""The test cluster, and runs on it, as a user with a kubeconfig has them."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

from tests.harness import REPO, Run, keepstep, wait_for
from tests.servers import BIN

EXAMPLE = REPO / "examples/kubernetes"
NODES = 5


class Cluster:
    def __init__(self, path):
        self.path, self._off = path, set()
        self.env = {"KUBECONFIG": str(path / "kubeconfig"), "KUBECACHEDIR": str(path / "cache")}

    def __call__(self, *args):
        """Runs a command of `tests.kube.cluster`. Kubernetes notices a dead node only after a test has ended."""
        env = {"KUBE_CLUSTER_DIR": str(self.path), "KUBE_CLUSTER_BIN": str(BIN), "KUBE_CLUSTER_TIMEOUT": "600"}
        command = [sys.executable, "-m", "tests.kube.cluster", *map(str, args)]
        return subprocess.run(command, env=os.environ | env, cwd=REPO, check=True, stdout=subprocess.PIPE).stdout

    def kubectl(self, *args, stdin=None):
        command = [BIN / "kubectl", *map(str, args)]
        done = subprocess.run(command, env=self.env, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def power_off(self, node):
        self._off.add(node)
        self("kill-node", node)

    def black_out(self, node):
        """A power loss as the other nodes see a real one: no connection is closed. On loopback a kill would do that."""
        self._off.add(node)
        self("freeze-node", node)

    def reset(self):
        self.kubectl("delete", "jobs,pods", "--all", "--all-namespaces", "--grace-period=1", "--wait=false")
        while self._off:
            self("kill-node", node := self._off.pop())
            self("start-node", node)
        self.kubectl("uncordon", *(f"node{number + 1}" for number in range(NODES)))
        wait_for(lambda: not self.kubectl("get", "pods", "--all-namespaces", "-oname"), pause=0.5)

    def logs(self):
        return "".join(f"--- {path.name}\n{path.read_text()}" for path in sorted(self.path.glob("log/*_*.log")))


@contextmanager
def started(path):
    """The namespace `default` has the Role, and `bare` has none."""
    cluster = Cluster(path)
    try:
        cluster("up", NODES)
        cluster.kubectl("apply", "-f", EXAMPLE / "role.yaml")
        cluster.kubectl("create", "namespace", "bare")
        yield cluster
    finally:
        cluster("down")


class KubeRun(Run):
    def __init__(self, cluster, home, *overrides, namespace="default", **options):
        pods = "launcher.image=image", f"launcher.python={sys.executable}", "launcher.cpus_per_node=1"
        job = "launcher=kubernetes", f"launcher.namespace={namespace}", f"launcher.exclusions={home}/exclusions.json"
        super().__init__(home, *job, *pods, *overrides, **options)
        self.cluster, self.namespace = cluster, namespace

    def submit(self, *more, until=None, **options):
        if until is not None:
            self.gate(until)
        self.printed = keepstep("run", *self.args, *more, **options)
        if until:
            self.advance(until)
        return self

    def finish(self, state="finished", condition="Complete"):
        if self._gated:
            self.gate()
        self.await_job(condition)
        assert self.status()["state"] == state, self.output
        return self

    def await_job(self, condition):
        def conditions():
            return {each["type"] for each in self.job()["status"].get("conditions", []) if each["status"] == "True"}

        assert wait_for(lambda: conditions() & {"Complete", "Failed"}, 240, lambda: self.output, 0.5) == {condition}

    def kubectl(self, *args):
        return self.cluster.kubectl(*args, "--namespace", self.namespace)

    @property
    def name(self):
        return json.loads(max(self.folder.jobs.glob("*.json")).read_text())["id"]

    @property
    def output(self):
        events = self.folder.events.read_text() if self.folder.events.exists() else ""
        return super().output + self.cluster.logs() + events

    def job(self):
        return json.loads(self.kubectl("get", "job", self.name, "-ojson"))

    def pod_on(self, node):
        selectors = "-l", f"keepstep/job={self.name}", f"--field-selector=spec.nodeName={node},status.phase=Running"
        return self.kubectl("get", "pods", *selectors, "-oname").strip().removeprefix("pod/")

    def suspend(self, value):
        self.kubectl("patch", "job", self.name, "-p", json.dumps({"spec": {"suspend": value}}))

    def nodes(self):
        """By rank. state.json may lag the metrics, so this waits until it has workers."""
        return [worker["node"] for worker in self.wait(lambda: self.state().get("workers"))]

    def await_event(self, kind, count=1):
        return self.wait(lambda: self.events(kind)[count - 1 :])[0]
