"""Refuses a feature whose library is missing, or is installed in a version that does not have it."""

from importlib import metadata

from packaging.requirements import Requirement

from keepstep.errors import UserError
from keepstep.trainer.config import Config


def check(config: Config) -> None:
    """Checks the libraries' versions. Skipped if the workers use another Python environment than this process."""
    if config.launcher.python or config.launcher.kind == "kubernetes":
        return
    parallel = config.parallel
    if parallel.kind == "zero3":  # parallel/zero3.py depends on DeepSpeed's internal flat buffers
        _require("deepspeed>=0.20.3,<0.21", "parallel=zero3")
    if config.precision.is_narrow:
        _require("torchao>=0.18", f"precision={config.precision.kind}")
    if config.adapter.kind == "qlora" and not parallel.is_plain_ddp:
        _require("torch>=2.13", "Sharding QLoRA's 4-bit weights")
    if config.adapter.kind == "lora" and config.precision.kind == "fp8" and not parallel.is_plain_ddp:
        _require("torch>=2.13", "Sharding frozen FP8 weights")


def _require(text: str, feature: str) -> None:
    requirement = Requirement(text)
    try:
        installed = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        raise UserError(f"{feature} needs {requirement.name}. Run: pip install '{text}'") from None
    if not requirement.specifier.contains(installed, prereleases=True):
        raise UserError(f"{feature} needs {text}, and {installed} is installed. Run: pip install '{text}'")
