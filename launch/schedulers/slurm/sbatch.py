"""Writes the sbatch script, with submitit, and submits it.

A submission has three parts, so that a job can wait for storage in each: `prepare` reads the run folder, `send` calls
sbatch, and `record` writes the run folder.
"""

import math
import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from keepstep.errors import UserError
from keepstep.launch import processes
from keepstep.launch.config import LaunchConfig, Launcher
from keepstep.launch.records import exclusions, jobs
from keepstep.launch.schedulers import deadline
from keepstep.launch.schedulers.slurm import batch_script, client, environment, placement, sbatch_options
from keepstep.launch.schedulers.slurm.sbatch_options import given, named
from keepstep.run import files
from keepstep.run.folder import RunFolder
from keepstep.utils import units

_RESERVED = {
    "nodes": "launcher.nodes and launcher.spares",
    "ntasks": "launcher.procs_per_node",
    "ntasks-per-node": "launcher.procs_per_node",
}
# Phrases in sbatch's errors after which the controller may still have accepted the job.
_UNANSWERED = ("timed out", "unable to contact")


@dataclass(frozen=True)
class Submission:
    scripts: list[tuple[str, str | None]]  # in the order to try them, each with a warning about its nodes
    name: str
    variables: dict[str, str]  # SBATCH_* variables, which are stored in the job's record
    env: dict[str, str]  # all other variables, which may hold secrets
    warnings: list[str]


@dataclass(frozen=True)
class Receipt:
    id: str
    cluster: str | None
    script: str
    warnings: list[str]


def check(run: RunFolder, config: LaunchConfig) -> None:
    if re.search(r"[%\\]", str(run.path)):
        raise UserError(f"SLURM would rewrite the % or \\ in {run.path}. Give a run.dir without them.")
    for option in named(config.launcher.sbatch | config.launcher.srun).keys() & _RESERVED.keys():
        raise UserError(f"keepstep sets --{option} itself, to run one agent on each node. Use {_RESERVED[option]}.")
    if config.launcher.setup:  # a script that does not parse would end before it has opened its log
        code = "\n".join(config.launcher.setup)
        parsed = subprocess.run(["bash", "-n"], input=code, capture_output=True, text=True)
        if parsed.returncode:
            raise UserError(f"launcher.setup is not valid shell code:\n{parsed.stderr.strip()}")


def prepare(
    run: RunFolder, config: LaunchConfig, job: int, avoid: Sequence[str], env: Mapping[str, str], joins: bool = False
) -> Submission:
    """Builds a job's scripts. An SBATCH_* variable that `env` lacks is taken from the run's last job.

    With `joins`, the scripts are for an extra job, whose agent joins the running job number `job` as a spare.
    """
    launcher = config.launcher
    options = sbatch_options.of(config, run.path.name)
    variables, env = environment.split(env)
    inherited = {name: value for name, value in _last_variables(run, job).items() if name not in variables}
    variables, warnings = sbatch_options.reconcile(options, inherited | variables)
    if kept := [f"{name}={value}" for name, value in inherited.items() if name in variables]:
        warnings.append(f"The job keeps {', '.join(kept)} from the last one. To drop a variable, set it empty.")
    in_effect = sbatch_options.in_effect(options, variables)
    flags = ["--job", str(job), "--join"] if joins else ["--job", str(job)]
    plan = batch_script.Plan(
        agent=processes.command(run, "agent", str(run.path), *flags, python=launcher.python),
        srun=_srun_flags(run, launcher, options),
        setup=_setup(launcher),
        most_requeues=0 if config.resolved.check_only or joins else config.recovery.max_restarts + 1,
        logs_output="output" not in in_effect,
        logs_errors="error" not in in_effect,
        in_container=_may_be_in_container(launcher),
    )
    # SLURM fails a job whose output it cannot open. So the script opens its own log, once the storage works.
    options = {"output": os.devnull} | options
    return _submission(run, config, options, batch_script.body(run, plan), avoid, variables, env, warnings)


def send(submission: Submission) -> Receipt:
    """Calls sbatch with each script in turn, until SLURM accepts one. Raises UserError otherwise."""
    env = environment.with_copies(submission.env)
    # The script's --exclude already has both the user's nodes and keepstep's. SBATCH_EXCLUDE would override it.
    variables = {name: value for name, value in submission.variables.items() if name != "SBATCH_EXCLUDE"}
    errors = []
    for text, warning in submission.scripts:
        result = client.sbatch(text, variables, env)
        if result.code == 0 and (found := re.search(r"^(\d+)(?:;(\S+))?$", result.output, re.MULTILINE)):
            return Receipt(found[1], found[2], text, [*submission.warnings, *filter(None, [warning])])
        errors.append(result.error or result.output)
        if not result.code or any(words in result.error.lower() for words in _UNANSWERED):
            raise UserError(f"SLURM did not confirm the job:\n{errors[-1]}\nLook at squeue before you launch again.")
        # The fallback scripts only exclude fewer nodes, which cannot fix this error.
        if "node" not in result.error.lower():
            break
    told = "\n".join([errors[0], *submission.warnings])
    raise UserError(f"SLURM refused the job:\n{told}\nCorrect the launcher's settings and launch again.")


def record(run: RunFolder, job: jobs.Job, submission: Submission, receipt: Receipt) -> None:
    job = replace(job, cluster=receipt.cluster, variables=submission.variables)
    jobs.submitted(run, job, receipt.id, submission.name)
    keep_script(run, receipt)


def _may_be_in_container(launcher: Launcher) -> bool:
    """Whether srun has a container option (Pyxis), or `launcher.python` may be a wrapper (Apptainer)."""
    return launcher.python is not None or any(option.startswith("container") for option in given(launcher.srun))


def keep_script(run: RunFolder, receipt: Receipt) -> None:
    # Private, since launcher.env may hold secrets.
    files.replace(run.logs / f"{receipt.id}_submission.sh", receipt.script, mode=0o600)


def _last_variables(run: RunFolder, job: int) -> dict[str, str]:
    for number in reversed(jobs.numbers(run)):
        if number < job and (earlier := jobs.read(run, number)).kind == "slurm":
            return earlier.variables
    return {}


def prepare_array(home: RunFolder, config: LaunchConfig, name: str, tasks: int, command: str) -> Submission:
    config, env = sbatch_options.for_array(config, environment.of_user(os.environ))
    options = {"output": str(home.logs / "job-%j.log")} | sbatch_options.of(config, name)
    options |= {"job-name": name, "array": f"0-{tasks - 1}"}
    variables, env = environment.split(env)
    variables, warnings = sbatch_options.reconcile(options, variables)
    srun = shlex.join(["srun", *_srun_flags(home, config.launcher, options)])
    body = "\n".join([*_setup(config.launcher), f'{srun} {command} "$SLURM_ARRAY_TASK_ID"'])
    return _submission(home, config, options, body, (), variables, env, warnings)


def _submission(
    run: RunFolder,
    config: LaunchConfig,
    options: Mapping[str, Any],
    body: str,
    avoid: Sequence[str],
    variables: dict[str, str],
    env: dict[str, str],
    warnings: list[str],
) -> Submission:
    in_effect = sbatch_options.in_effect(options, variables)
    scripts = []
    for choice in placement.choices(config.launcher, in_effect, exclusions.of_run(run, config), avoid):
        exclude = ",".join(filter(None, (in_effect.get("exclude"), *choice.exclude))) or None
        text = _text(run, config.launcher, choice.nodes, {**options, "exclude": exclude}, body)
        scripts.append((text, choice.warning))
    return Submission(scripts, str(options["job-name"]), variables, env, warnings)


def _text(run: RunFolder, launcher: Launcher, nodes: int, options: Mapping[str, Any], body: str) -> str:
    from keepstep.launch.schedulers.slurm.executor import Executor

    seconds = units.seconds(launcher.time)
    # The leader watches the time limit itself. SLURM's signal may come a minute early, which a short job cannot afford.
    lead = deadline.lead_time(launcher, state) if (state := files.read_json(run.state)).get("copy_seconds") else 30
    executor = Executor(run.logs)
    executor.update_parameters(
        nodes=nodes,
        ntasks_per_node=1,
        time=math.ceil(seconds / 60),
        signal_delay_s=int(min(lead, seconds / 2)) if seconds > 600 else 0,
        wckey=None,
        stderr_to_stdout=True,
        use_srun=False,
        additional_parameters={name.replace("-", "_"): value for name, value in given(options).items()},
    )
    return executor._make_submission_file_text(body, "")


def _setup(launcher: Launcher) -> list[str]:
    return [*launcher.setup, *(f"export {name}={shlex.quote(value)}" for name, value in launcher.env.items())]


def _srun_flags(run: RunFolder, launcher: Launcher, options: Mapping[str, Any]) -> list[str]:
    # srun does not inherit --cpus-per-task in SLURM 22.05.
    srun = {"unbuffered": True, "cpus-per-task": options["cpus-per-task"], "output": str(run.logs / "job-%j-%N.log")}
    srun |= {"open-mode": "append", "no-kill": True, "kill-on-bad-exit": 0, "wait": 0}
    srun = given(srun | named(launcher.srun))
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in srun.items()]
