import itertools
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from keepstep.checkpoint import manifest, reader, shared
from tests.harness import read_state
from tests.keepstep.checkpoint.states import by_rows, save, state_at


def put(root, step, attempt=1, **options):
    return save(root, by_rows(state_at(step), 2), step, attempt, **options)


def steps(root):
    return [listing.step for _, listing in shared.current(shared.scan(root, "run"))]


def prune(root, keep):
    shared.prune(root, "run", keep, set())


def killed_at(phase, work):
    """Does the work in a child, which gets SIGKILL before its call number `phase` to the file system."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return bool(code)
    calls = itertools.count()

    def watch(frame, event, function):
        names = ("open", "write", "flush", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir")
        if event == "c_call" and function.__name__ in names and next(calls) == phase:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.setprofile(watch)
        work()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("step", [10, 20], ids=["the same step again", "the next step"])
def test_a_writer_killed_at_any_phase_leaves_the_last_commit_or_a_newer(tmp_path, step):
    for phase in itertools.count():
        (root := tmp_path / str(phase)).mkdir()
        put(root, 10)

        def save_and_prune(root=root):
            put(root, step, attempt=2)
            (root / "committed").touch()
            prune(root, keep=1)

        killed = killed_at(phase, save_and_prune)
        stored = shared.scan(root, "run")
        assert not any(reader.verify(entry.path) for entry in stored)
        path, newest = shared.current(stored)[-1]
        assert newest.key >= ((2, step) if (root / "committed").exists() else (1, 10))
        torch.testing.assert_close(read_state(path), state_at(newest.step))

        put(root, step, attempt=3)  # the next attempt replaces whatever was left
        prune(root, keep=1)
        assert {path.name for path in root.iterdir()} - {"committed"} == {".attempt-3", f"step-{step:08d}"}
        if not killed:
            break
    assert phase > 25


def test_order_depends_on_neither_names_nor_file_times(tmp_path):
    for step in (99_999_998, 99_999_999, 100_000_000, 100_000_001):
        os.utime(put(tmp_path, step), (0, 2 * 10**8 - step))
    prune(tmp_path, keep=2)
    assert steps(tmp_path) == [100_000_000, 100_000_001]


def test_after_a_rollback_the_stale_higher_step_does_not_count(tmp_path):
    put(tmp_path, 10), put(tmp_path, 50), put(tmp_path, 20, attempt=2)
    assert steps(tmp_path) == [10, 20]
    prune(tmp_path, keep=1)
    assert [entry.step for entry in shared.scan(tmp_path, "run")] == [20]


def test_milestones_final_steps_and_other_runs_checkpoints_stay(tmp_path):
    foreign = put(tmp_path, 1, run="another")
    for step in (5, 10, 15, 21, 25, 27, 28, 29):
        line = [listing for _, listing in shared.current(shared.scan(tmp_path, "run"))]
        put(tmp_path, step, final=step == 25, milestone=shared.is_milestone(step, line, 10 if step < 25 else None))
        prune(tmp_path, keep=2)
    assert steps(tmp_path) == [10, 21, 25, 28, 29]
    assert not reader.verify(foreign)


def test_a_milestone_that_is_given_up_is_set_aside_and_not_deleted(tmp_path):
    put(tmp_path, 50, milestone=True), put(tmp_path, 20, attempt=2)
    prune(tmp_path, keep=1)
    assert steps(tmp_path) == [20]
    assert reader.verify(next(tmp_path.glob("aside-step-00000050-*"))) == []


def test_a_superseded_attempt_cannot_commit(tmp_path, monkeypatch):
    commit = shared.commit
    monkeypatch.setattr(shared, "commit", lambda *args: (shared.fence(tmp_path, 2), commit(*args)))
    with pytest.raises(FileNotFoundError):
        put(tmp_path, 10)
    assert steps(tmp_path) == []


def test_a_spurious_already_exists_is_no_error(tmp_path, monkeypatch):
    mkdir = Path.mkdir
    monkeypatch.setattr(Path, "mkdir", lambda path: (mkdir(path), mkdir(path)))
    put(tmp_path, 10)
    assert steps(tmp_path) == [10]


def test_a_known_milestone_is_kept_and_not_read_again(tmp_path, monkeypatch):
    for step in (1, 2, 3):
        put(tmp_path, step)
    first, known, read = tmp_path / "step-00000001", {}, []
    (first / manifest.NAME).write_text(replace(manifest.read(first), milestone=True).text())
    shared.scan(tmp_path, "run", known)
    monkeypatch.setattr(manifest, "read", lambda path, whole=manifest.read: read.append(path) or whole(path))
    shared.prune(tmp_path, "run", 1, set(), milestones=known)
    assert first not in read and steps(tmp_path) == [1, 3]
