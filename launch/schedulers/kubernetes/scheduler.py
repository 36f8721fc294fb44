"""`launcher=kubernetes`, from outside the Job: submits, queries and deletes it."""

import os
import re
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import yaml

from keepstep.errors import UserError, warn
from keepstep.launch.config import LaunchConfig, Launcher
from keepstep.launch.records import exclusions, jobs
from keepstep.launch.records.jobs import Job
from keepstep.launch.schedulers.base import Console, JobState, Scheduler
from keepstep.launch.schedulers.kubernetes import client, manifest, template, volumes
from keepstep.launch.schedulers.kubernetes import pod as pod_process
from keepstep.launch.schedulers.kubernetes.client import ApiError, Client
from keepstep.run import files
from keepstep.run.files import JsonDict
from keepstep.run.folder import RunFolder

# Job conditions. With the last two, pods are still terminating.
_ENDS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")
_SILENT_SECONDS = 10  # a leader that is still saving rewrites state.json more often
# A valid Kubernetes name. The exclusion list may also hold the names of SLURM nodes.
_NODE_NAME = re.compile("[a-z0-9]([a-z0-9.-]*[a-z0-9])?")


class KubernetesScheduler(Scheduler):
    has_queue = True
    has_dry_run = True

    def require(self, launcher: Launcher) -> None:
        containers = template.of_user(launcher.pod)["spec"]["containers"]
        if not launcher.image and not any("image" in each for each in containers):
            raise UserError("launcher=kubernetes needs launcher.image: one with Python and keepstep's dependencies.")
        if ":" in (launcher.gpus_per_node or ""):
            raise UserError(
                f"On Kubernetes, launcher.gpus_per_node is a count: write {launcher.gpus}. "
                "A nodeSelector in launcher.pod picks the model of GPU."
            )
        if not launcher.dry_run:
            client.require()
            _client_of_user(launcher)

    def shared_default(self, config: LaunchConfig, default: Path, name: str) -> str | None:
        return volumes.shared_default(config, default, name)

    def check(self, run: RunFolder, config: LaunchConfig) -> None:
        _manifest(run, config, 1, has_role=True)  # refuses a launcher.pod that cannot be merged
        volumes.warn_of_unshared(run, config)

    def dry_run(self, run: RunFolder, config: LaunchConfig, job: int) -> str:
        return yaml.safe_dump(_manifest(run, config, job, has_role=True), sort_keys=False).rstrip()

    def submit(self, run: RunFolder, config: LaunchConfig, job: Job, console: Console) -> str:
        api = _client_of_user(config.launcher)
        body = _manifest(run, config, job.number, _has_role(api, config.launcher))
        name = body["metadata"]["name"]
        variables = {"context": api.context} if api.context else {}
        jobs.submitted(run, replace(job, cluster=api.namespace, variables=variables), name, None, "kubernetes")
        try:
            created = api.create("jobs", body)
        except ApiError as error:
            raise UserError(f"Kubernetes has not taken the Job: {error}") from None
        if "successPolicy" not in created["spec"]:
            api.delete("jobs", name)
            raise UserError("This cluster's Jobs have no successPolicy. keepstep needs Kubernetes 1.31 or later.")
        if config.launcher.queue and not created["spec"].get("suspend"):
            warn(f"Kueue has not taken the Job, so it starts outside launcher.queue={config.launcher.queue}.")
        return str(name)

    def state(self, job: Job) -> JobState | None:
        if not job.id:
            return None
        try:
            found = _client_of(job).get("jobs", job.id)
        except ApiError as error:
            _warn_once(f"Kubernetes cannot be asked about the Job {job.id}: {error}")
            return "queued" if _may_be_waiting(job) else None
        if not found or "deletionTimestamp" in found["metadata"]:
            return "ending" if _is_saving(job) else "cancelled"
        if _conditions(found).keys() & _ENDS:
            return "ending" if _is_saving(job) else "ended"
        if found["spec"].get("suspend"):
            return "suspended"
        return "running" if found["status"].get("ready") or _is_saving(job) else "queued"

    def why_waiting(self, job: Job) -> str | None:
        with suppress(ApiError):  # it is only a hint
            api = _client_of(job)
            pods = api.find("pods", labelSelector=f"{manifest.JOB_LABEL}={job.id}")
            for pod in pods:
                if pod["status"]["phase"] == "Pending" and (reason := _why_pending(pod)):
                    return f"The pod {pod['metadata']['name']} waits: {reason}"
            for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])[-1:]:
                if reason := _why_failed(pod):
                    return f"The newest pod has ended with {reason}. See {self.where_output_is(job)}."
            refusals = api.find("events", fieldSelector=f"involvedObject.name={job.id},reason=FailedCreate")
            if refusals and not pods:
                return str(refusals[-1]["message"])
        return None

    def where_output_is(self, job: Job) -> str:
        return f"`kubectl logs -n {job.cluster} -l {manifest.JOB_LABEL}={job.id}`"

    def cancel(self, job: Job, only_queued: bool = False) -> bool:
        if only_queued and self.state(job) not in ("queued", "suspended"):
            return True
        try:
            _client_of(job).delete("jobs", str(job.id))
        except ApiError as error:
            return error.status == 404
        return True

    def enter(self, job: Job, round_: str) -> None:
        raise UserError("On Kubernetes the Job's own pods join as spares. For more, resume with launcher.spares=N.")


def _manifest(run: RunFolder, config: LaunchConfig, job: int, has_role: bool) -> JsonDict:
    listed = exclusions.of_run(run, config) | exclusions.read(exclusions.default_file())
    excluded = list(filter(_NODE_NAME.fullmatch, listed))
    return manifest.job(run, config, job, manifest.new_name(run, job), files.read_json(run.state), excluded, has_role)


def _has_role(api: Client, launcher: Launcher) -> bool:
    """Whether the pods can use keepstep's service account.

    If the manifest named a missing account, no pod would ever be created.
    """
    if "serviceAccountName" in template.of_user(launcher.pod)["spec"]:
        return False
    try:
        if api.get("serviceaccounts", manifest.SERVICE_ACCOUNT):
            return True
        problem = f"the namespace {api.namespace} has no service account `{manifest.SERVICE_ACCOUNT}`"
    except ApiError as error:
        if error.status != 403:
            raise UserError(f"Kubernetes has not taken the Job: {error}") from None
        problem = f"you may not look up the service account `{manifest.SERVICE_ACCOUNT}`, so name it in launcher.pod"
    warn(f"{problem}. The run recovers without it, but more slowly. examples/kubernetes/role.yaml has its Role.")
    return False


def _is_saving(job: Job) -> bool:
    """Whether a leader is still updating state.json, as it does while a deleted Job's pods use their grace period."""
    state = files.read_json(RunFolder(job.folder).state)
    is_active = state.get("job") == job.number and state["state"] not in (*jobs.ENDED, "queued")
    return is_active and time.time() - state["time"] < _SILENT_SECONDS


def _may_be_waiting(job: Job) -> bool:
    """Whether to assume that the Job is queued, when the API server cannot be asked.

    A queued or suspended Job writes no heartbeat. So a silent Job counts as live, unless it has recorded its end or the
    run was told to stop.
    """
    run = RunFolder(job.folder)
    has_ended = jobs.recorded_state(run, job.number) in jobs.ENDED
    return not (has_ended or _is_saving(job) or jobs.is_stop_requested(run, job.number))


def _why_failed(pod: JsonDict) -> str | None:
    ends = [each["state"].get("terminated") for each in pod["status"].get("containerStatuses", [])]
    end = next(filter(None, ends), {"exitCode": pod_process.LEFT})
    return None if end["exitCode"] in (0, pod_process.LEFT) else f"exit code {end['exitCode']} ({end.get('reason')})"


def _conditions(item: JsonDict, status: str = "True") -> dict[str, JsonDict]:
    return {each["type"]: each for each in item["status"].get("conditions", []) if each["status"] == status}


def _why_pending(pod: JsonDict) -> str | None:
    waits = [each["state"].get("waiting") for each in pod["status"].get("containerStatuses", [])]
    reason = _conditions(pod, "False").get("PodScheduled") or next(filter(None, waits), {})
    return reason.get("message") or reason.get("reason")


def _client_of_user(launcher: Launcher) -> Client:
    try:
        return Client(launcher.namespace)
    except ApiError as error:
        raise UserError(f"{error}. launcher.dry_run=true prints the manifest, and needs no cluster.") from None


def _client_of(job: Job) -> Client:
    return _client(job.cluster, job.variables.get("context"), os.environ.get("KUBECONFIG"))


@cache
def _client(namespace: str | None, context: str | None, kubeconfig: str | None) -> Client:
    """Loading a kubeconfig may run a credential plugin, so each is loaded once."""
    return Client(namespace, context)


_warn_once = cache(warn)
