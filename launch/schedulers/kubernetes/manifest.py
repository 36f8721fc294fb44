"""Builds the Job's manifest. It reads neither the cluster nor the run folder: callers pass in what it needs."""

import math
import os
import re
import uuid
from collections.abc import Collection

from keepstep.launch import processes
from keepstep.launch.config import LaunchConfig, Launcher, secrets
from keepstep.launch.schedulers.deadline import grace_period
from keepstep.launch.schedulers.kubernetes import template
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder
from keepstep.utils import units

JOB_LABEL = "keepstep/job"  # on each pod, also after it has been taken out of its Job
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
SERVICE_ACCOUNT = "keepstep"
# The pod's fields that an agent gets through the downward API, by environment variable.
FIELDS = {
    "KEEPSTEP_POD": "metadata.name",
    "KEEPSTEP_POD_NAMESPACE": "metadata.namespace",
    "KEEPSTEP_POD_NODE": "spec.nodeName",
    "KEEPSTEP_POD_IP": "status.podIP",
    "KEEPSTEP_POD_JOB": f"metadata.labels['{JOB_LABEL}']",
}
GRACE_VARIABLE, CORES_VARIABLE = "KEEPSTEP_POD_GRACE", "KEEPSTEP_POD_CORES"

# A Job whose pods cannot start gives up after this many failures for each pod. A leader keeps raising the limit.
FAILURES_PER_POD = 3
_FAILURES_PER_INDEX = 10_000  # in effect unlimited: setting it gives each index its own backoff before a replacement
_KEPT_SECONDS = 7 * 86400  # how long a finished Job is kept, for `kubectl logs`


def new_name(run: RunFolder, job: int) -> str:
    words = re.findall("[a-z0-9]+", run.path.name.lower()[:24])
    return "-".join(["keepstep", *words, str(job), uuid.uuid4().hex[:6]])


def job(
    run: RunFolder,
    config: LaunchConfig,
    number: int,
    name: str,
    state: JsonDict,
    excluded: Collection[str],
    has_role: bool,
) -> JsonDict:
    """The Job's manifest.

    `state` is the run's state.json, and `has_role` is True if the pods are to use keepstep's service account.
    """
    launcher = config.launcher
    pods = launcher.all_nodes
    command = processes.command(run, "agent", str(run.path), "--job", str(number), python=launcher.python or "python3")
    pod = template.merge(_pod(launcher, command, name, has_role), template.of_user(launcher.pod))
    grace = pod["spec"].setdefault("terminationGracePeriodSeconds", math.ceil(grace_period(config, state)))
    pod["spec"]["containers"][0]["env"].append({"name": GRACE_VARIABLE, "value": str(grace)})
    pod["spec"]["affinity"] = _keeping_off(excluded, pod["spec"]["affinity"])
    labels = {"app.kubernetes.io/managed-by": "keepstep"} | ({QUEUE_LABEL: launcher.queue} if launcher.queue else {})
    namespace = {"namespace": launcher.namespace} if launcher.namespace else {}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, **namespace, "labels": labels, "annotations": {"keepstep/run": str(run.path)}},
        "spec": {
            "completionMode": "Indexed",
            "completions": pods,
            "parallelism": pods,
            "successPolicy": {"rules": [{"succeededCount": 1}]},  # a pod exits with 0 only once the run has ended
            "podReplacementPolicy": "TerminatingOrFailed",  # a dead node's pod is never seen to fail
            "backoffLimit": FAILURES_PER_POD * pods,
            "backoffLimitPerIndex": _FAILURES_PER_INDEX,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": pod,
        },
    }


def _pod(launcher: Launcher, command: list[str], name: str, has_role: bool) -> JsonDict:
    cores = {CORES_VARIABLE: str(launcher.cpus_per_node)} if launcher.cpus_per_node else {}
    # The pods write the run folder, so they run as its owner, whom the image may not know.
    user = {"securityContext": {"runAsUser": os.getuid(), "runAsGroup": os.getgid()}} if os.getuid() else {}
    home = {"HOME": "/tmp", "USER": "keepstep"} if user else {}
    # Secret variables stay out of the manifest. The pod's first process reads them from the run's config.
    public = {key: value for key, value in launcher.env.items() if not secrets.is_secret(key, value)}
    env: list[JsonDict] = [{"name": key, "value": _literal(value)} for key, value in (home | public | cores).items()]
    env += [{"name": key, "valueFrom": {"fieldRef": {"fieldPath": field}}} for key, field in FIELDS.items()]
    container = {
        "name": template.CONTAINER,
        "image": launcher.image,
        "command": list(map(_literal, command)),
        "env": env,
        "resources": _resources(launcher),
        "volumeMounts": [{"name": "keepstep-shm", "mountPath": "/dev/shm"}],  # NCCL and data loaders need over 64 MB
    }
    alone = {"labelSelector": {"matchLabels": {JOB_LABEL: name}}, "topologyKey": "kubernetes.io/hostname"}
    return {
        "metadata": {"labels": {JOB_LABEL: name}},
        "spec": {
            "restartPolicy": "Never",
            "shareProcessNamespace": True,  # so that the pause container reaps what killed workers leave behind
            **({"serviceAccountName": SERVICE_ACCOUNT} if has_role else {}),
            **user,
            "containers": [container],
            "volumes": [{"name": "keepstep-shm", "emptyDir": {"medium": "Memory"}}],
            "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [alone]}},
        },
    }


def _resources(launcher: Launcher) -> JsonDict:
    limits = {"nvidia.com/gpu": launcher.gpus, "memory": units.size(launcher.mem or "0")}
    requests = {"cpu": launcher.cpus_per_node}
    return {
        "limits": {name: str(amount) for name, amount in limits.items() if amount},
        "requests": {name: str(amount) for name, amount in requests.items() if amount},
    }


def _keeping_off(nodes: Collection[str], affinity: JsonDict) -> JsonDict:
    """Adds rules to `affinity` that keep the pods off these nodes.

    The selector's terms are ORed, so every term gets the rules. Each node needs its own rule, since `matchFields` takes
    only one value.
    """
    if not nodes:
        return affinity
    key = "requiredDuringSchedulingIgnoredDuringExecution"
    of_nodes = affinity.get("nodeAffinity", {})
    rules = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in sorted(nodes)]
    terms = [
        template.merge(term, {"matchFields": rules}) for term in of_nodes.get(key, {}).get("nodeSelectorTerms") or [{}]
    ]
    return affinity | {"nodeAffinity": of_nodes | {key: {"nodeSelectorTerms": terms}}}


def _literal(text: str) -> str:
    """Escapes $, since Kubernetes expands $(NAME) in a command or a variable, and reads $$ as $."""
    return text.replace("$", "$$")
