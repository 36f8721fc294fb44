import itertools
import random

import pytest
import torch

from launch import compose
from launch.resolve import resolve
from tests.harness import SMALL
from trainer.data import samples
from trainer.data.batches import Batches
from trainer.model.loss import IGNORE
from trainer.parallel.world import World


@pytest.fixture(scope="module")
def config():
    return resolve(compose.compose([*SMALL, "data.val_fraction=0.1"])[0][0])


def sequences(config, ranks, read):
    """For each batch, the targets of all ranks."""
    shares = [read(Batches(config, World(rank, ranks, torch.device("cpu")))) for rank in range(ranks)]
    return [
        sorted(row for batch in step for row in batch.targets.flatten(0, 1).tolist() if row[0] != IGNORE)
        for step in zip(*shares, strict=True)
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 64, 65, 1000])
def test_each_epoch_is_a_new_permutation(count):
    epochs = [[samples.shuffled(epoch * count + i, count, 0) for i in range(count)] for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(count))
    assert count < 64 or epochs[0] != epochs[1] != [samples.shuffled(count + i, count, 1) for i in range(count)]


def test_the_order_is_the_same_in_every_release():
    assert [samples.shuffled(10**15 + i, 10**9, 7) for i in range(3)] == [752970332, 333983365, 211934759]


@pytest.mark.parametrize("ranks", [2, 5, 13])
def test_a_step_has_the_same_samples_on_any_ranks_and_after_a_seek(config, ranks):
    straight = sequences(config, 1, lambda data: itertools.islice(data.training(0), 50))
    torch.manual_seed(ranks), random.seed(ranks)
    assert sequences(config, ranks, lambda data: itertools.islice(data.training(12 * 37), 13)) == straight[37:]


@pytest.mark.parametrize("ranks", [1, 5])
def test_each_held_out_sequence_counts_once_and_is_never_trained(config, ranks):
    train, val = samples.split(config)
    seen = sorted(row for batch in sequences(config, ranks, Batches.held_out) for row in batch)
    assert seen == sorted(val[i][1:].tolist() for i in range(len(val)))
    assert len(train) * 16 + 1 <= val.start
