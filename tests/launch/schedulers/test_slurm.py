"""What is decided about SLURM jobs, with no SLURM. tests/slurm holds the rest."""

import errno
import math
import os
import subprocess
import threading
import time
from dataclasses import replace

import pytest

from keepstep.errors import UserError
from keepstep.launch.records import configs, jobs
from keepstep.launch.records.exclusions import Entry
from keepstep.launch.schedulers import liveness
from keepstep.launch.schedulers.slurm import (
    client,
    controller,
    environment,
    placement,
    resubmit,
    sbatch,
    sbatch_options,
    spare_job,
)
from keepstep.launch.schedulers.slurm.array import JobArray
from keepstep.launch.schedulers.slurm.controller import NodeRow
from keepstep.run import files, storage
from tests.harness import Run

BY_HAND, BY_RUN = Entry(0, math.inf, "", "me", True), Entry(1, math.inf, "", "a run")
ROWS = [NodeRow(f"cpu{n}", "main", True, True) for n in range(4)]
ROWS += [NodeRow(f"gpu{n}", "gpu", False, True) for n in range(4)]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("config"))
    run.gate()
    config = configs.read(run.folder)
    return replace(config, launcher=replace(config.launcher, kind="slurm", nodes=2, spares=1))


@pytest.fixture
def no_slurm(monkeypatch):
    """As in a container."""
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.delenv(client.RELAY_VARIABLE, raising=False)


@pytest.fixture
def folder(tmp_path):
    folder = Run(tmp_path).folder
    folder.make()
    return folder


def with_launcher(config, **settings):
    return replace(config, launcher=replace(config.launcher, **settings))


# As squeue of SLURM 22.05 answers a task that has just got its TERM.
@pytest.mark.parametrize(
    ("answer", "cancelled"),
    [
        ("COMPLETING 0 N/A 1800000000 15 None", True),
        ("COMPLETING 0 N/A 1800000000 15 NodeDown", False),
        ("COMPLETING 0 N/A 1800000000 1 None", False),
        ("COMPLETING 0 N/A 1800000000 15 TimeLimit", False),
        ("COMPLETING 1 N/A N/A 0 BeginTime", False),
        ("RUNNING 0 N/A 1800000000 0 None", False),
        ("COMPLETING 0 N/A 1800000000 0:1 None", False),
        ("COMPLETING 0 N/A 1800000000 0:15 None", True),
    ],
    ids=["scancel", "a failed node", "a rebooted batch host", "the time limit", "a requeue", "a signal", "0:1", "0:15"],
)
def test_only_scancel_counts_as_cancelled(answer, cancelled):
    assert controller.parse_status(answer, 0).cancelled == cancelled


def test_with_no_slurm_commands_the_deadline_comes_from_the_environment(no_slurm, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1800000000")
    assert controller.surrounding_job().status().end == 1800000000
    monkeypatch.delenv("SLURM_JOB_END_TIME")
    assert controller.surrounding_job().status() is None


def test_exclusions_hold_in_the_named_partition_and_wherever_the_site_may_send_the_job(config):
    entries = {"gpu1": BY_RUN, "of-another-cluster": BY_HAND}
    for partition in ("gpu", "main,gpu", None):
        assert placement.rank(config.launcher, ROWS, partition, (), entries, ())[0] == placement.Placement(3, ("gpu1",))


def test_the_users_own_exclusions_count_against_the_nodes_that_are_left(config):
    best = placement.rank(config.launcher, ROWS, "gpu", ["gpu0", "gpu2"], {"gpu1": BY_RUN}, ())[0]
    assert best.exclude == () and "gpu1: too few others are left" in best.warning


def test_without_sinfo_each_exclusion_that_is_given_up_is_named(config):
    first, *others = placement.rank(config.launcher, [], "gpu", (), {"a": BY_HAND, "b": BY_RUN}, ["c"])
    assert first == placement.Placement(3, ("c", "a", "b"))
    assert [choice.exclude for choice in others] == [("a",), ("c",), ()]
    assert [choice.warning.split("nodes ")[1].split(":")[0] for choice in others] == ["c, b", "a, b", "c, a, b"]


def test_the_next_job_is_submitted_in_the_environment_of_the_first():
    first = {"PATH": "/bin", "TMPDIR": "/home/me/tmp"}
    site = {"PATH": "/cuda:/bin", "TMPDIR": "/scratch/7", "SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0"}
    assert environment.of_first_job(environment.with_copies(first) | site) == first
    assert environment.of_first_job(site) == {"PATH": "/cuda:/bin"}  # as under --export=NONE


def test_the_config_wins_over_a_variable_and_says_so(config):
    options = sbatch_options.of(with_launcher(config, partition="gpu"), "name")
    kept, warnings = sbatch_options.reconcile(options, {"SBATCH_PARTITION": "main", "SBATCH_ACCOUNT": "lab"})
    assert kept == {"SBATCH_ACCOUNT": "lab"}
    assert warnings == ["SBATCH_PARTITION=main is ignored: the run's config decides --partition."]


def test_a_resume_keeps_the_last_jobs_variables_and_records_no_secret(config, folder, no_slurm):
    jobs.create(folder, 1, kind="slurm", variables={"SBATCH_ACCOUNT": "lab", "SBATCH_QOS": "long"})
    submission = sbatch.prepare(folder, config, 2, (), {"SBATCH_QOS": "", "SBATCH_EXPORT": "ALL,TOKEN=x", "KEY": "y"})
    assert submission.variables == {"SBATCH_ACCOUNT": "lab"}
    assert "keeps SBATCH_ACCOUNT=lab from the last one" in submission.warnings[0]


def test_the_array_that_tokenizes_asks_for_no_gpu(config, folder, no_slurm):
    asks = {"sbatch": {"gpus_per_task": 8, "tres-per-task": "gres/gpu:8"}, "srun": {"gpu-bind": "closest"}}
    config = with_launcher(config, gpus_per_node="h100:8", constraint="h100", account="lab", **asks)
    script = JobArray(folder, config, "name", 3, "true").script()
    options = [word for word in script.split() if word.startswith("--") and not word.startswith("--output")]
    assert "--account=lab" in options and not [option for option in options if "gpu" in option or "h100" in option]
    _, env = sbatch_options.for_array(config, {"SBATCH_GRES": "gpu:8", "SBATCH_QOS": "long"})
    assert env == {"SBATCH_QOS": "long"}


def test_each_task_of_an_array_is_given_its_number(config, folder, no_slurm):
    script = JobArray(folder, config, "name", 3, "echo task").script()
    srun = 'srun() { while [[ $1 == --* ]]; do shift; done; "$@"; }'
    printed = subprocess.check_output(["/bin/bash", "-c", f"{srun}\nSLURM_ARRAY_TASK_ID=2\n{script}"], text=True)
    assert printed == "task 2\n"


def test_a_spares_job_drops_the_options_that_place_several_nodes(config, folder, no_slurm):
    jobs.create(folder, 1, kind="slurm")
    config = with_launcher(config, sbatch={"segment": 2, "switches": 1, "comment": "mine"})
    ((script, _),) = spare_job.prepare(folder, config, 1, math.inf, ()).scripts
    assert "--comment=mine" in script and "--segment" not in script and "--switches" not in script


def test_setup_that_does_not_parse_is_refused(config, folder):
    with pytest.raises(UserError, match="not valid shell code"):
        sbatch.check(folder, with_launcher(config, setup=["if true"]))


def test_a_job_with_no_way_to_slurm_says_why_it_has_no_successor(config, folder, no_slurm):
    jobs.create(folder, 1, kind="slurm", id="7")
    with pytest.raises(UserError, match="not on PATH"):
        resubmit.arrange_next_job(folder, config, 1, controller.OwnJob("7", 0, 2, ""), ())
    assert jobs.numbers(folder) == [1]


@pytest.mark.parametrize("fault", ["a full quota", "a stall"])
def test_in_a_container_an_outage_to_the_end_leaves_the_requeue_to_the_script(
    config, folder, no_slurm, monkeypatch, fault
):
    jobs.create(folder, 1, kind="slurm", id="7")
    over = threading.Event()

    def fail(*args):
        if fault == "a stall":
            over.wait()
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setenv(client.RELAY_VARIABLE, str(folder.jobs))
    monkeypatch.setattr(client, "run", lambda *args, **options: client.Result(None))
    monkeypatch.setattr(resubmit, "_LEAST_WAIT_SECONDS", 0.5)
    monkeypatch.setattr(files, "create", fail)
    monkeypatch.setattr(storage, "try_writing", fail)
    own = controller.OwnJob("7", 0, 2, "", end=time.time())
    try:
        assert resubmit.arrange_next_job(folder, config, 1, own, ()) == resubmit.REQUEUED
    finally:
        over.set()


def test_a_job_mends_the_record_that_a_broken_handover_has_left(folder, monkeypatch):
    for number in (1, 2):  # the second was reserved, and never got the id of the next job
        jobs.create(folder, number, kind="slurm", id="7")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert resubmit.own_record_number(folder, 1) == 2  # requeued
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert resubmit.own_record_number(folder, 2) == 2 and jobs.latest(folder).id == "8"  # submitted


def test_a_folder_of_jobs_that_cannot_be_listed_is_not_empty(folder, monkeypatch):
    def stale(path):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        patch.setattr(os, "listdir", stale)
        liveness.live(folder)
