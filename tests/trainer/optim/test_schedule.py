import pytest

from keepstep.trainer.config import Config, Data, Optim, Resolved, Train
from keepstep.trainer.config.length import Point
from keepstep.trainer.optim.schedule import learning_rate, rate_at


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", {1: 0.1, 10: 1, 55: 0.55, 100: 0.1}),
        ("wsd", {5: 0.5, 11: 1, 80: 1, 90: 0.55, 100: 0.1}),
        ("linear", {5: 0.5, 10: 1, 40: 0.7, 100: 0.1}),
        ("constant", {5: 0.5, 11: 1, 100: 1}),
    ],
)
def test_the_rate_warms_up_and_decays(schedule, rates):
    optim = Optim(lr=1, schedule=schedule, warmup_steps=10)
    assert {step: learning_rate(optim, step, 100) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize("schedule", ["cosine", "wsd", "linear"])
def test_a_budget_with_one_batch_has_the_bits_of_its_steps(schedule):
    optim, each = Optim(lr=3e-4, schedule=schedule, warmup_steps=7), 12 * 17
    config = Config(
        data=Data(seq_len=17),
        train=Train(global_batch=12),
        optim=optim,
        resolved=Resolved(budget=93 * each - 5, warmup_tokens=7 * each),
    )
    for step in range(1, 94):
        point, end = Point(step, step * each), Point(93, 93 * each)
        assert rate_at(optim, config.resolved, config.batch_tokens, point, end) == learning_rate(optim, step, 93)
