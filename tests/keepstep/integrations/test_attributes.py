import random
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from keepstep.integrations.attributes import ChangedAttributes


def callback(weight, interval):
    return SimpleNamespace(interval=interval, weights=[weight], average=[torch.zeros(2)], seen=[], rng=random.Random(0))


def watched(obj, warn=pytest.fail):
    attributes = ChangedAttributes(obj, warn)
    attributes.watch(has_loaded_checkpoint=False)
    return attributes


def test_only_what_changes_is_saved_and_tensors_are_restored_in_place():
    weight = nn.Parameter(torch.ones(2))
    old, new = callback(weight, interval=1), callback(weight, interval=2)
    saved, (average,) = watched(old), new.average
    weight.detach().add_(1)
    old.average[0].data.add_(3)
    old.seen.append(old.rng.random())
    old.best = 0.5
    assert list(saved.state_dict()) == ["average", "best", "rng", "seen"]

    restored = watched(new)
    restored.load_state_dict(saved.state_dict())
    assert (new.interval, new.best, new.seen, new.rng.random()) == (2, 0.5, old.seen, old.rng.random())
    assert new.average[0] is average and average.tolist() == [3, 3]
    assert restored.state_dict().keys() == saved.state_dict().keys()


def test_a_flag_is_not_saved_without_what_it_stands_for():
    warnings, obj = [], SimpleNamespace(is_open=False)
    attributes = watched(obj, warnings.append)
    obj.is_open, obj.lock = True, threading.Lock()
    assert attributes.state_dict() == attributes.state_dict() == {}
    assert len(warnings) == 1 and "SimpleNamespace.lock changes in training" in warnings[0]
