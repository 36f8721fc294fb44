"""What the parts of the test cluster share: its folder, its processes and its API server."""

import json
import os
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any

Json = dict[str, Any]
DIR = Path(os.environ.get("KUBE_CLUSTER_DIR") or f"{tempfile.gettempdir()}/kube-cluster").resolve()
SETTINGS = DIR / "kube-cluster.json"  # "down" deletes only a directory that holds this file
SELF = [sys.executable, "-m", "tests.kube.cluster"]
CONTROL_PLANE = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"]


def setting(name: str) -> Any:
    return json.loads(SETTINGS.read_text())[name] if SETTINGS.exists() else sys.exit(f"no cluster is running in {DIR}")


def wait_for(what: str, ready: Callable[[], object], needs: list[str]) -> None:
    deadline = time.monotonic() + 300
    while not ready():
        if time.monotonic() > deadline or not all(map(pid_of, needs)):
            sys.exit(f'gave up waiting for {what}; see {DIR}/log, then run "down"')
        time.sleep(0.3)


def stat(pid: int | str) -> list[str]:
    """A live process's parent is at [1] and its start time at [19]. Empty for a dead one."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
        return fields if fields[0] != "Z" else []
    return []


def daemon(name: str, argv: list[str]) -> None:
    """Starts and records a process. Its environment is bare, so that no proxy or ETCD_* variable redirects it."""
    env = {"PATH": setting("path"), "KUBE_CLUSTER_DIR": str(DIR), "PYTHONPATH": str(Path(__file__).parents[2])}
    with (DIR / f"log/{name.partition('.')[0]}.log").open("ab") as log:
        process = subprocess.Popen(
            argv, env=env, cwd=DIR, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    (DIR / "run" / name).write_text(json.dumps([process.pid, stat(process.pid)[19:20]]))


def pid_of(name: str) -> int | None:
    """The start time is checked, so that a stale record never names an unrelated process."""
    with suppress(OSError, ValueError):
        pid, started = json.loads((DIR / "run" / name).read_text())
        return pid if started and stat(pid)[19:20] == started else None
    return None


def freeze_trees(roots: list[int]) -> list[int]:
    """Stops the roots and all below them, so that none can fork or react. Returns them. Spares the caller."""
    tree, found = list[int](), roots
    while found:
        tree += found
        for pid in set(found) - {os.getpid()}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        others = {int(pid) for pid in os.listdir("/proc") if pid.isdigit()} - set(tree)
        found = [pid for pid in others if (fields := stat(pid)) and int(fields[1]) in tree]
    return [pid for pid in reversed(tree) if pid != os.getpid()]


def kill_trees(roots: list[int]) -> None:
    victims = freeze_trees(roots)
    for pid in victims:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_for("processes to end", lambda: not any(map(stat, victims)), [])


def processes_of(name: str) -> list[int]:
    """A node's pods are recorded as NODE.UID, so they are found even if its stand-in has crashed."""
    records = [name, *(path.name for path in DIR.glob(f"run/{name}.*"))]
    return list(filter(None, map(pid_of, records)))


def power_off(name: str) -> None:
    kill_trees(processes_of(name))


def api(method: str, path: str, body: Json | None = None) -> Json:
    """Asks as the administrator, and waits out a busy server. Returns {} if the request is refused."""
    kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
    headers = {"Authorization": f"Bearer {setting('token')}", "Content-Type": f"application/{kind}"}
    trust = ssl.create_default_context(cafile=DIR / "cert.pem")
    for _ in range(300):
        link = HTTPSConnection("127.0.0.1", setting("port"), timeout=30, context=trust)
        with suppress(OSError, HTTPException), closing(link):
            link.request(method, os.path.join("/api/v1", path), json.dumps(body) if body else None, headers)
            if (reply := link.getresponse()).status < 300:
                return dict(json.load(reply))
            if reply.status < 429:
                if reply.status not in (404, 409):  # missing objects and lost races are routine
                    print(method, path, reply.read().decode(), file=sys.stderr)
                return {}
        if not all(map(pid_of, CONTROL_PLANE[:2])):
            break
        time.sleep(1)
    sys.exit(f'the API server does not answer; see {DIR}/log, then run "down"')


def write_kubeconfig(path: Path, token: str, namespace: str) -> None:
    cluster = {"server": f"https://127.0.0.1:{setting('port')}", "certificate-authority": f"{DIR}/cert.pem"}
    context = {"cluster": "local", "user": "local", "namespace": namespace}
    parts = {"cluster": cluster, "user": {"token": token}, "context": context}
    lists = {f"{key}s": [{"name": "local", key: value}] for key, value in parts.items()}
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "local", **lists}))


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S.000000Z", time.gmtime())


def is_ready(item: Json) -> bool:
    return any((c["type"], c["status"]) == ("Ready", "True") for c in item.get("status", {}).get("conditions", []))
