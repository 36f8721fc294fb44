"""Validates the launcher's keys before anything is queued. Each check raises UserError with a remedy."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from keepstep.errors import UserError
from keepstep.launch.config import LaunchConfig, Launcher, secrets
from keepstep.utils.units import seconds

_CREDENTIALS = (
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "FSSPEC_S3_SECRET",
    "FSSPEC_S3_TOKEN",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
)


def job(launcher: Launcher) -> None:
    if (launcher.min_nodes or 0) > launcher.nodes:
        raise UserError(f"launcher.min_nodes={launcher.min_nodes} is more than launcher.nodes={launcher.nodes}.")
    if launcher.lead_time != "auto" and 2 * seconds(launcher.lead_time) > seconds(launcher.time):
        problem = f"launcher.lead_time={launcher.lead_time} would take over half of launcher.time={launcher.time}"
        raise UserError(f"{problem}. Ask for a longer job, or a shorter lead time.")
    asked = [f"{name}={value}" for name, value in launcher.sbatch.items() if name.startswith(("gres", "gpus"))]
    if any("gpu" in text for text in asked) and not (launcher.gpus or launcher.procs_per_node):
        raise UserError(
            f"launcher.sbatch.{asked[0]} would leave GPUs idle: a node gets one worker by default. "
            "Ask with launcher.gpus_per_node instead, or set launcher.procs_per_node too."
        )


def no_credentials(config: LaunchConfig) -> None:
    """Refuses credentials in the config, since it is stored in the run folder and copied into the Job's manifest."""
    launcher = config.launcher
    names = list(_secret_variables(launcher.pod))
    if config.checkpoint.remote.url or launcher.kind == "kubernetes":
        names += [name for name in _CREDENTIALS if name in launcher.env]
    if names:
        raise UserError(
            f"{names[0]} would be stored with the run's config. Leave it to the environment or the provider's own "
            "files, or on Kubernetes to a secretKeyRef in launcher.pod."
        )


def _secret_variables(part: object) -> Iterator[str]:
    """The names of the variables that have a secret as their literal value, in this part of a pod template."""
    if isinstance(part, dict):
        name, value = str(part.get("name")), str(part.get("value", ""))
        if secrets.is_secret(name, value) and "$(" not in value:
            yield name
        part = list(part.values())
    if isinstance(part, list):
        for item in part:
            yield from _secret_variables(item)


def secrets_are_given(config: LaunchConfig, lacking_files: Sequence[Path]) -> None:
    """Raises UserError if a run that was restored from a bucket lacks secrets, which are never uploaded.

    The signed URLs of the data are asked for only when the data has to be downloaded.
    """
    keys = [key for key in secrets.lacking(asdict(config)) if not key.startswith("resolved.")]
    remedies = [f"  {key}: give it as an override" for key in keys]
    if any(secrets.HIDDEN in word for word in config.resolved.script):
        arguments = " ".join(config.resolved.script_arguments)
        remedies.append(f"  the script's arguments: end the command with -- {arguments}")
    remedies += [f"  {path}: put that file there" for path in lacking_files]
    if remedies:
        raise UserError("\n".join(["The run needs secrets that were not stored with it:", *remedies]))
