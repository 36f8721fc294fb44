"""Each loop is run from its start, and then again as after a restart from step 5, in its second epoch."""

from types import SimpleNamespace

import pytest

from keepstep.attached.loop_watch import Knowledge, LoopWatch

OPTIONS = SimpleNamespace(steps=8, no_limit=0, dry_run=False)


def counter_with_a_limit(place, end_step):
    done = 0
    while done < OPTIONS.steps:
        done += 1
        end_step()


def enumerated_with_a_limit(place, end_step):
    for index, _ in enumerate(range(place.step, 99)):
        if index + 1 > 8:
            return
        end_step()


def epochs_from_the_start(place, end_step):
    for _epoch in range(1, 4):
        for _ in range(place.step % 4, 4):
            end_step()
            if OPTIONS.dry_run:
                break


def restored_counter(place, end_step):
    done = place.step
    while done < OPTIONS.steps:
        done += 1
        end_step()


def remaining_steps(place, end_step):
    remaining, done = 8 - place.step, 0
    while done < remaining:
        done += 1
        end_step()


def counters_that_end_nothing(place, end_step):
    logged = 0
    for _epoch in range(place.step // 4, 3):
        for index, _ in enumerate(range(place.step % 4, 4)):
            logged += 1
            end_step()
            if index > 9 or (OPTIONS.no_limit and logged >= OPTIONS.no_limit):
                break


def endless_epochs(place, end_step):
    for _epoch in range(999):
        for _ in range(4):
            if place.step >= OPTIONS.steps:
                return
            end_step()


@pytest.mark.parametrize(
    ("loop", "said"),
    [
        (counter_with_a_limit, "done began anew"),
        (enumerated_with_a_limit, "index began anew"),
        (epochs_from_the_start, "for _epoch in range(session.epoch, N)"),
        *((loop, "") for loop in (restored_counter, remaining_steps, counters_that_end_nothing, endless_epochs)),
    ],
)
def test_only_a_loop_that_would_train_too_long_is_found(loop, said):
    watch, place, reasons = LoopWatch(), SimpleNamespace(step=0, resumed=0), []

    def end_step():
        place.step += 1
        if place.step <= 2:
            watch.note_early_step(place.step, has_own_data=False)
        elif place.step == place.resumed + 1:
            reasons.append(watch.why_it_would_train_too_long(place.step, 1, Knowledge(step=True, epoch=False)))

    loop(place, end_step)
    place.step = place.resumed = 5
    loop(place, end_step)
    assert said in reasons[0] and bool(said) == bool(reasons[0])
