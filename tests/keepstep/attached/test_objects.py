"""Variables, optimizers' settings, and the look for objects that are not attached."""

import gc
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, OneCycleLR, SequentialLR, StepLR
from torch.utils.data import DataLoader

import keepstep
from keepstep.attached import optimizers
from keepstep.attached.forgotten import Forgotten
from keepstep.attached.new_settings import BuiltSettings


def test_variables_are_assigned_and_a_parameter_and_a_generator_keep_their_identity():
    saved = SimpleNamespace(count=3, scale=nn.Parameter(torch.ones(2)), rng=random.Random(1))
    fresh = {"count": 0, "scale": (scale := nn.Parameter(torch.zeros(2))), "rng": (rng := random.Random(2))}
    keepstep.variables(fresh, *fresh).load_state_dict(keepstep.variables(saved, *fresh).state_dict())
    assert (fresh["count"], scale.tolist(), rng.random()) == (3, [1, 1], saved.rng.random())


def test_variables_that_cannot_be_restored_are_refused():
    with pytest.raises(keepstep.UserError, match="function's locals"):
        keepstep.variables(locals(), "anything")
    with pytest.raises(keepstep.UserError, match="there is no 'count' yet"):
        keepstep.variables({"other": 1}, "count")


def test_optimizer_state_follows_names_into_other_groups():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    first, second, third = model.parameters()
    old = torch.optim.Adam([{"params": [first], "lr": 1}, {"params": [second], "lr": 2}])
    new = torch.optim.Adam([{"params": [third, second]}, {"params": [first]}])
    model(torch.randn(1, 2)).sum().backward()
    old.step()
    names = [optimizers.parameter_names({"model": model, "optimizer": each}) for each in (old, new)]
    optimizers.load(new, old.state_dict(), optimizers.positions(*names)["optimizer"])
    torch.testing.assert_close([new.state[first], new.state[second]], [old.state[first], old.state[second]])
    assert third not in new.state and [group["lr"] for group in new.param_groups] == [2, 1]


SCHEDULES = {
    "cosine": CosineAnnealingLR,
    "linear": lambda optimizer, steps: LinearLR(optimizer, 1, 0, steps),
    "lambda": lambda optimizer, steps: LambdaLR(optimizer, lambda step: 1 - step / steps),
    "one cycle": lambda optimizer, steps: OneCycleLR(optimizer, optimizer.defaults["lr"], steps),
    "warm-up": lambda optimizer, steps: SequentialLR(
        optimizer, [LinearLR(optimizer, 0.1, 1, 2), CosineAnnealingLR(optimizer, steps - 2)], [2]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("settings", [(1.0, 6), (0.1, 6), (1.0, 12)])
def test_a_schedule_that_is_built_anew_goes_on_as_if_it_had_been_there_from_the_start(kind, settings):
    def build(lr, steps):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr, momentum=0.9)
        return {"optimizer": optimizer, "scheduler": SCHEDULES[kind](optimizer, steps)}

    def rates(objects, steps):
        for _ in range(steps):
            yield objects["optimizer"].param_groups[0]["lr"]
            objects["optimizer"].step()
            objects["scheduler"].step()

    old, new = build(1.0, 6), build(*settings)
    then, now = BuiltSettings(old), BuiltSettings(new)
    list(rates(old, 4))
    for name, obj in new.items():
        obj.load_state_dict(old[name].state_dict())
    assert bool(now.apply(then.text, {})) == (settings != (1.0, 6))
    assert list(rates(new, 2)) == list(rates(build(*settings), 6))[4:]


def test_a_new_rate_scales_one_that_the_script_has_moved():
    old, new = (torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr) for lr in (1.0, 0.5))
    then, now = BuiltSettings({"optimizer": old}), BuiltSettings({"optimizer": new})
    new.param_groups[0]["lr"] = 0.25
    assert now.apply(then.text, {}) == {"optimizer": ["lr"]} and new.param_groups[0]["lr"] == 0.125


def test_new_settings_apply_to_groups_that_have_moved():
    model = nn.Linear(2, 2)
    old = torch.optim.SGD([{"params": [model.weight], "lr": 1}, {"params": [model.bias], "lr": 2}])
    new = torch.optim.SGD([{"params": [model.bias], "lr": 2}, {"params": [model.weight], "lr": 3}])
    then, now = BuiltSettings({"optimizer": old}), BuiltSettings({"optimizer": new})
    names = [optimizers.parameter_names({"model": model, "optimizer": each}) for each in (old, new)]
    moved = optimizers.positions(*names)["optimizer"]
    optimizers.load(new, old.state_dict(), moved)
    saved_groups = {"optimizer": optimizers.saved_groups(new, old.state_dict(), moved)}
    assert now.apply(then.text, saved_groups) == {"optimizer": ["lr"]}
    assert [group["lr"] for group in new.param_groups] == [2, 3]


def test_only_what_trains_and_is_not_saved_is_adopted_or_refused():
    gc.collect()  # other tests' objects
    model, teacher, backbone = nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)
    parts = SimpleNamespace(optimizers=[torch.optim.Adam(model.parameters())])
    schedule = StepLR(parts.optimizers[0], 1)
    forgotten = Forgotten({"model": model, "schedule": schedule}, {})
    forgotten.watch({}, is_first_start=True)
    assert list(forgotten.adopted) == ["schedule.optimizer"]

    probe = torch.optim.Adam(nn.Linear(2, 2).parameters())  # as in an evaluation
    second = torch.optim.Adam(model.parameters())
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    model(teacher(backbone(torch.randn(4, 2)))).sum().backward()
    probe.step()
    second.step()
    (changed,) = forgotten.changed_modules().values()
    assert list(changed.state_dict()) == ["running_mean", "running_var", "num_batches_tracked"]
    (certain,), (possible,) = forgotten.look_after_first_step(None)
    assert "optimizer=second" in certain and "persistent_workers" in possible and loader
    teacher.weight.data.mul_(0.5)
    assert list(forgotten.changed_modules()) == ["teacher"]
