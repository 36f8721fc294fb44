"""`keepstep drill -- train.py`."""

import pytest

from tests.harness import keepstep

pytestmark = [pytest.mark.scripts, pytest.mark.usefixtures("script_run")]


def drill(*args, code):
    return keepstep(
        "drill",
        "train.device=cpu",
        "launcher.procs_per_node=2",
        "recovery.hang_timeout=5s",
        "--",
        "regression.py",
        *args,
        code=code,
    )


@pytest.mark.slow
def test_a_long_script_is_rehearsed_for_a_few_dozen_steps(tmp_path):
    output = drill("1000000", code=0)
    assert output.startswith("Warning: regression.py is run several times, and writes its own outputs again.")
    assert output.count(" ok\n") == 5 and "match, bit for bit, at each of the drill's 32 steps" in output
    assert not (tmp_path / "project/runs").exists()


@pytest.mark.slow
def test_state_that_is_not_attached_is_found():
    output = drill("10", "forgetful", code=1)
    assert output.count(" ok\n") == 5 and "They differ first in model, optimizer at step 2, on rank 0." in output
    assert "Two undisturbed runs are the same" in output and " inexact " in output and "keepstep.variables" in output


@pytest.mark.slow
def test_a_script_that_does_not_repeat_itself_is_told_apart():
    assert "Two undisturbed runs differ too, first in model, optimizer at step 1" in drill("10", "unseeded", code=1)


@pytest.mark.slow
@pytest.mark.parametrize(("args", "said"), [("3", "ends after 3 steps"), ("99 unattached", "reports no steps")])
def test_a_script_that_cannot_be_rehearsed_is_told_why(args, said):
    assert said in drill(*args.split(), code=1)
