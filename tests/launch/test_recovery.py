from launch.recovery import Failure, GiveUp, History, Restart, decide


def actions(*failures, max_restarts=2):
    history, taken = History(), []
    for failure in failures:
        history, action = decide(history, failure, max_restarts)
        taken.append(type(action))
    return taken


def test_progress_renews_the_budget():
    assert set(actions(*(Failure("died", step // 2, "killed") for step in range(20)))) == {Restart}
    assert actions(*[Failure("died", 5, "killed")] * 3) == [Restart, Restart, GiveUp]


def test_an_error_that_recurs_at_one_step_is_a_bug():
    assert actions(Failure("error", 5, "a"), Failure("error", 5, "b"), max_restarts=9) == [Restart, GiveUp]
    assert actions(Failure("error", 5, "a"), Failure("error", 6, "a"), max_restarts=9) == [Restart, Restart]
