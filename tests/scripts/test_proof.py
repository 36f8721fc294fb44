"""A script's restart ends right, or the run stops and says why."""

from pathlib import Path

import pytest
import torch

import keepstep as library
from tests import saboteurs
from tests.harness import keepstep
from tests.scripts.project import KILL, SEALED, assert_same_result

pytestmark = pytest.mark.scripts


@pytest.fixture
def ordinary(script_run):
    def make(*habits, keys=(), kill=None):
        Path("samples").write_text("64")
        if kill is not None:
            Path("kill").write_text(kill)
        run = script_run("checkpoint.memory.every=1", *keys, "--", "ordinary.py", *habits)
        run.plant(saboteurs.at_a_step("True", SEALED, "step_begin"))
        return run

    return make


def verdicts(run):
    return [event["last_resume"] for event in run.events("resume_checked")]


def test_forgotten_objects_a_shuffled_list_variables_and_reordered_parameters_keep_the_result(ordinary):
    undisturbed = ordinary().complete()
    run = ordinary("forgetful", "reordered", kill="").complete()
    assert run.curve() == undisturbed.curve() and not run.events("warning")
    ours, theirs = (library.load_checkpoint(each.path) for each in (run, undisturbed))
    for name in ("model", "average", "scaler", "loop"):
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=0)
    assert [event["names"] for event in run.events("adopted")] == [["scheduler", "scaler"], ["average"]]

    assert run.resumes() == [(9, "memory")] and run.status()["last_resume"] == "exact"
    said = "Steps 10 to 11 have the same bits as before the restart."
    assert f"last resume exact: {said}" in keepstep("status", run.path)
    assert 'verdict="exact"} 1.0' in keepstep("status", run.path, "--prometheus")
    keepstep("report", run.path, "-o", "report.html")
    assert f"Resume exact: {said}" in Path("report.html").read_text()


def test_a_diverged_run_keeps_all_it_had_stops_again_and_goes_on_once_the_cause_is_mended(ordinary):
    keys = "checkpoint.shared.every=4", "checkpoint.shared.keep=1"
    undisturbed, run = ordinary().complete(), ordinary(keys=keys, kill="56")
    run.plant(saboteurs.AWAIT_COPIES)  # else a slow save of step 4 makes the tier skip step 8
    run.complete(code=1)
    about = run.status()
    assert (about["state"], about["last_resume"]) == ("failed", "diverged")
    assert "The data had 8 items, and now has 7" in about["cause"] and "on_divergence=continue" in about["cause"]
    assert list(run.checkpoints())[-3:] == [8, 9, 11] and len(run.rows()) == 11
    keepstep("resume", run.path, code=1)
    Path("samples").write_text("64")
    keepstep("resume", run.path)
    assert verdicts(run) == ["diverged", "diverged", "exact"]
    assert_same_result(run, undisturbed)


@pytest.mark.parametrize(
    ("habit", "said"),
    [
        pytest.param("own iterator", "The script's DataLoader starts again at its first batch", marks=pytest.mark.slow),
        ("own schedule", "another learning rate than before the restart. The script's updates began anew"),
        pytest.param("own limit", "would train too long. The script's updates began anew", marks=pytest.mark.slow),
        ("from the start", "would train too long. The script's updates began anew"),
    ],
)
def test_a_restart_that_would_change_the_result_stops_the_run_and_names_the_cause(ordinary, habit, said):
    run = ordinary(habit, "no variables", kill="").complete(code=1)
    assert said in run.status()["cause"] and verdicts(run) == ["diverged"]
    if habit == "own schedule":
        keepstep("resume", run.path, "recovery.on_divergence=continue")
        assert (run.status()["step"], run.status()["last_resume"]) == (24, "diverged")


@pytest.mark.slow
def test_a_step_that_is_only_in_memory_outlives_a_diverged_resume_whose_state_is_larger(ordinary):
    keys = "checkpoint.local.every=never", "checkpoint.shared.every=100"
    run = ordinary("own schedule", "no variables", "larger", keys=keys, kill="").complete(code=1)
    assert verdicts(run) == ["diverged"] and max(run.checkpoints()) == 11


@pytest.mark.parametrize(
    ("habit", "said"),
    [
        ("accumulates", "call session.end_step() only after optimizer.step()"),
        ("late scheduler", "Make it before `attach`, and add it: keepstep.attach(..., scheduler=late)"),
    ],
)
def test_state_that_cannot_be_adopted_is_refused_at_the_first_step(ordinary, habit, said):
    run = ordinary(habit).complete(code=1)
    assert said in run.status()["cause"] and not run.rows() and not run.restarts()


def test_a_stop_takes_the_steps_that_prove_its_resume_and_later_resumes_do_not_go_back(ordinary):
    run = ordinary()
    run.plant(saboteurs.at_a_step("step == 5 and once()", "os.kill(os.getpid(), 15)"))
    run.plant(saboteurs.at_a_step("step == 20 and once()", KILL, "step_computed"))
    assert (run.complete().status()["state"], len(run.rows())) == ("stopped", 5)
    keepstep("resume", run.path)
    assert run.resumes() == [(5, "shared"), (19, "memory")] and verdicts(run) == ["exact", "unchecked"]
    assert [row["step"] for row in run.rows()] == list(range(1, 25))


def test_a_batch_that_is_not_finite_is_skipped_if_that_is_allowed(ordinary):
    run = ordinary("bad", keys=["recovery.max_skipped_batches=1"]).complete()
    assert [event["step"] for event in run.events("batch_skipped")] == [5]
    assert [step for step, row in run.curve().items() if row["loss"] is None] == [5]
    assert all(tensor.isfinite().all() for tensor in library.load_checkpoint(run.path)["model"].values())


# Its data has an augmentation that nothing saves, and its gradients have rounding noise.
NOISY = """
import random, sys, torch, keepstep
class Data(torch.utils.data.Dataset):
    def __len__(self): return 96
    def __getitem__(self, index):
        noise = random.SystemRandom().gauss(0, float(sys.argv[1]))
        return torch.tensor([index / 48 - 1 + noise, 1]), torch.tensor([index % 7 / 7 + index / 96])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
session = keepstep.attach(model=model, optimizer=optimizer)
for x, y in session.batches(torch.utils.data.DataLoader(Data(), int(sys.argv[2]), shuffle=True), epochs=999):
    if session.step >= int(sys.argv[3]):
        break
    loss = torch.nn.functional.mse_loss(model(x), y)
    loss.backward()
    for weight in model.parameters():
        weight.grad *= 1 + random.SystemRandom().gauss(0, 2**-8)
    optimizer.step()
    optimizer.zero_grad()
    session.end_step(loss=loss)
session.finish()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("augmentation", "batch", "restarts"),
    [(0.3, 4, 5), *(pytest.param(*case, 50, marks=pytest.mark.slow) for case in ((0.3, 1), (0.3, 96), (0, 8)))],
)
def test_a_harmless_difference_never_stops_a_run(script_run, augmentation, batch, restarts):
    Path("noisy.py").write_text(NOISY)
    run = script_run("checkpoint.memory.every=4", "--", "noisy.py", *map(str, (augmentation, batch, 4 * restarts + 4)))
    run.plant(saboteurs.at_a_step("True", SEALED, "step_begin"))
    run.plant(saboteurs.at_a_step("step > 4 and step % 4 == 3 and once()", KILL))
    found = verdicts(run.complete())  # noise in the gradients alone may leave the next loss as it was
    assert len(found) == restarts and set(found) - {"exact"} == {"inexact"}
