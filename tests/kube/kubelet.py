"""The stand-in for a kubelet, which runs a pod's first container as plain processes."""

import atexit
import base64
import ctypes
import os
import re
import subprocess
import time

from tests.kube.state import DIR, SELF, Json, api, daemon, is_ready, kill_trees, now, pid_of, setting, write_kubeconfig


def expand(text: str, env: Json) -> str:
    """$(NAME) becomes its value if it has one, and $$ becomes $."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)


def start_container(pod: Json) -> subprocess.Popen[bytes]:
    """Raises LookupError if something that the pod needs is missing, and OSError if its command cannot run."""
    meta, spec, container, env = pod["metadata"], pod["spec"], pod["spec"]["containers"][0], dict[str, str]()
    for entry in container.get("env", []):
        name, source = entry["name"], entry.get("valueFrom")
        if not source:
            env[name] = expand(entry.get("value", ""), env)
        elif ref := source.get("fieldRef"):  # such as spec.nodeName or metadata.labels['key']
            part, field, *key = re.split(r"\.|\['", ref["fieldPath"].removesuffix("']"), maxsplit=2)
            env[name] = pod[part].get(field, {}).get(key[0], "") if key else pod[part][field]
        elif (ref := source.get("secretKeyRef")) and ref["key"] in (
            data := api("GET", f"namespaces/{meta['namespace']}/secrets/{ref['name']}").get("data", {})
        ):
            env[name] = os.fsdecode(base64.b64decode(data[ref["key"]]))
        elif not (ref and ref.get("optional")):
            raise LookupError(f"missing or not supported: {source}")
    owner = {"apiVersion": "v1", "kind": "Pod", "name": meta["name"], "uid": meta["uid"]}
    grant = api(
        "POST",
        f"namespaces/{meta['namespace']}/serviceaccounts/{spec['serviceAccountName']}/token",
        {"spec": {"boundObjectRef": owner, "expirationSeconds": 86400}},
    )
    (home := DIR / "pods" / meta["uid"]).mkdir(exist_ok=True)
    write_kubeconfig(home / "kubeconfig", grant["status"]["token"], meta["namespace"])
    argv = [expand(word, env) for word in container.get("command", []) + container.get("args", [])] or [""]
    base = {"PATH": setting("path"), "HOME": str(home), "KUBECONFIG": f"{home}/kubeconfig", "HOSTNAME": meta["name"]}
    with (DIR / f"log/{meta['namespace']}_{meta['name']}.log").open("ab") as log:
        return subprocess.Popen(
            argv,
            env=base | env,
            cwd=home / container.get("workingDir", ""),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def report(path: str, pod: Json, kind: str, **state: object) -> None:
    """Sets a pod's status, and its address in the given copy. The kind is "waiting", "running" or "terminated"."""
    container, running, ip = pod["spec"]["containers"][0], kind == "running", f"127.0.1.{pod['spec']['nodeName'][4:]}"
    phase = {"waiting": "Pending", "running": "Running"}.get(kind, "Failed" if state.get("exitCode") else "Succeeded")
    pod["status"] |= {"hostIP": ip, "podIP": ip, "startTime": pod["status"].get("startTime", now())}
    api(
        "PATCH",
        f"{path}/status",
        {
            "metadata": {"uid": pod["metadata"]["uid"]},
            "status": {
                "phase": phase,
                **{key: pod["status"][key] for key in ("hostIP", "podIP", "startTime")},
                "conditions": [{"type": name, "status": str(running)} for name in ("ContainersReady", "Ready")],
                "containerStatuses": [
                    {"name": container["name"], "image": container["image"], "ready": running, "state": {kind: state}}
                ],
            },
        },
    )


def run_pod(path: str, uid: str) -> None:
    """Runs one pod to its end, in a process of its own."""
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: the pod's orphans stay below this process
    atexit.register(kill_trees, [os.getpid()])  # and do not outlive it, even if the API server goes away
    process, started, deadline = None, now(), float("inf")
    while not process or process.poll() is None:
        pod = api("GET", path)
        meta = pod.get("metadata", {})
        if meta.get("uid") != uid or "deletionTimestamp" in meta or pod["status"]["phase"] == "Failed":
            if not process:
                return
            if deadline == float("inf"):
                process.terminate()  # as in a container, only the first process is told
            deadline = min(deadline, time.monotonic() + max(meta.get("deletionGracePeriodSeconds", 0), 2))
            if time.monotonic() > deadline:
                process.kill()
        elif not process:
            report(path, pod, "waiting", reason="ContainerCreating")
            try:
                process, started, own = start_container(pod), now(), pod
            except LookupError as error:
                report(path, pod, "waiting", reason="CreateContainerConfigError", message=repr(error))
                time.sleep(3)
            except (OSError, ValueError) as error:
                return report(path, pod, "terminated", exitCode=128, reason="StartError", message=str(error))
        if process and meta.get("uid") == uid and not is_ready(pod) and pod["status"]["phase"] != "Failed":
            report(path, pod, "running", startedAt=started)
        time.sleep(0.5)
    kill_trees([os.getpid()])
    code = process.returncode if process.returncode >= 0 else 128 - process.returncode
    reason = "Error" if code else "Completed"
    report(path, own, "terminated", exitCode=code, reason=reason, startedAt=started, finishedAt=now())


def run_node(name: str) -> None:
    """The stand-in kubelet: registers the node, renews its lease, and starts and finalises its pods."""
    size = {"cpu": "8", "memory": "16Gi", "pods": "110", "nvidia.com/gpu": "2"}
    status = {"capacity": size, "addresses": [{"type": "InternalIP", "address": f"127.0.1.{name[4:]}"}]}
    api("POST", "nodes", {"metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}}, "status": status})
    leases, renewed = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", 0.0
    api("POST", leases, {"metadata": {"name": name}, "spec": {"holderIdentity": name}})
    while True:
        if time.monotonic() > renewed + setting("timeout") / 5:
            renewed = time.monotonic()
            api("PATCH", f"{leases}/{name}", {"spec": {"renewTime": now()}})
            if not is_ready(api("GET", f"nodes/{name}")):
                ready = {"type": "Ready", "status": "True", "reason": None, "message": None, "lastHeartbeatTime": now()}
                api("PATCH", f"nodes/{name}/status", {"status": {"conditions": [ready]}})
        # Looked at before the list is read: a runner that has ended by now has made its last report.
        runners = {record.suffix[1:]: pid_of(record.name) for record in DIR.glob(f"run/{name}.*")}
        for pod in api("GET", f"pods?fieldSelector=spec.nodeName={name}")["items"]:
            meta, uid = pod["metadata"], pod["metadata"]["uid"]
            path = f"namespaces/{meta['namespace']}/pods/{meta['name']}"
            if runners.get(uid):
                continue
            if pod["status"]["phase"] in ("Succeeded", "Failed"):
                if meta.get("deletionGracePeriodSeconds"):
                    api("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})
            elif uid in runners:  # lost with the node's power, or deleted before it started
                report(path, pod, "terminated", exitCode=137, reason="ContainerStatusUnknown", finishedAt=now())
            else:
                daemon(f"{name}.{uid}", [*SELF, "_pod", path, uid])
        time.sleep(1)
