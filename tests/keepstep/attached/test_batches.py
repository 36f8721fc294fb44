import gc
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.distributed import HashStore, ProcessGroupGloo
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler

import keepstep
from keepstep.attached import generators
from keepstep.attached.data.batches import Batches
from keepstep.checkpoint import tree
from keepstep.world import World
from tests.harness import REPO
from tests.keepstep.attached import loaders
from tests.keepstep.attached.loaders import INDEXED, LOADERS, STREAMS, draw, seed

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
ALONE = World(0, 1, torch.device("cpu"))


def new_batches(state=None, world=ALONE, warn=print, diverge=pytest.fail):
    batches = Batches(warn, diverge)
    batches.world, batches.ranks = world, world.size
    if state:
        batches.load_state_dict(state["batches"])
        generators.set_state(state["generators"])
    return batches


def values(batch):
    return torch.as_tensor(batch["x"] if isinstance(batch, dict) else batch).tolist()


def trained(batches):
    """The batches, each with the numbers that the loop has then drawn."""
    return ((values(batch), draw()) for batch in batches)


def snapshot(batches):
    batches.share_seen()
    tensors, state = {}, {"batches": batches.state_dict(), "generators": generators.get_state()}
    text = json.dumps(tree.encode(state, ("state",), tensors))
    return tree.decode(json.loads(text), lambda node: tensors[node["name"]].clone())


def plain_passes(loader):
    for epoch in range(2):
        for part in (loader, getattr(loader, "sampler", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        yield from loader


@pytest.mark.parametrize("name", [name for name in LOADERS if name != "stream, persistent"])
def test_the_batches_are_those_of_the_loader_itself(name):
    # Only a stream that draws in the main process cannot share the generators with the loop.
    read = (lambda batches: map(values, batches)) if name in ("stream", "stateful") else trained
    seed(0)
    expected = list(read(plain_passes(LOADERS[name]())))
    seed(0)
    assert list(read(new_batches().passes(LOADERS[name](), 2))) == expected


@pytest.mark.parametrize("name", LOADERS)
def test_a_pass_goes_on_after_any_batch_with_the_same_draws(name):
    seed(0)
    batches, seen, states = new_batches(), [], []
    for step in trained(batches.passes(LOADERS[name](), 3)):
        seen.append(step)
        states.append(snapshot(batches))
    assert len(seen) == 18
    for taken in (1, 6, 9, 11):
        seed(0)
        warnings, loader = [], LOADERS[name]()
        batches = new_batches(states[taken - 1], warn=warnings.append)
        rest = trained(batches.passes(loader, 3))
        assert next(rest) == seen[taken]
        again = snapshot(batches)
        assert list(rest) == seen[taken + 1 :]
        assert bool(warnings) == (name in STREAMS)
        if name in ("shuffled", "accelerate") and taken == 9:
            assert loader.dataset.loaded == 2 + 5 + 11  # the first batch makes the collator's generator
    seed(0)
    loader = LOADERS[name]()
    assert list(trained(new_batches(again).passes(loader, 3))) == seen[12:]


@pytest.mark.parametrize("name", LOADERS)
def test_a_snapshot_between_two_passes_keeps_the_loaders_own_state(name):
    seed(0)
    batches, loader = new_batches(), LOADERS[name]()
    list(trained(batches.passes(loader, 1)))
    state = snapshot(batches)
    expected = list(trained(batches.passes(loader, 2)))
    seed(0)
    loader = LOADERS[name]()
    assert list(trained(new_batches(state).passes(loader, 2))) == expected


def test_persistent_workers_that_have_yet_to_start_keep_their_restored_state():
    def make():
        return loaders.shuffled(num_workers=2, persistent_workers=True, worker_init_fn=lambda _: time.sleep(0.2))

    seed(0)
    batches = new_batches()
    steps = [(step, snapshot(batches)) for step in trained(batches.passes(make(), 2))]
    batches = new_batches(steps[5][1])  # the resumed pass loads nothing, so the next begins before its workers do
    next(trained(batches.passes(make(), 2)))
    assert list(trained(new_batches(snapshot(batches)).passes(make(), 2))) == [step for step, _ in steps[7:]]


def test_a_pass_that_a_framework_ends_after_its_last_batch_is_over():
    batches, loader = new_batches(), INDEXED["accelerate"]()
    list(itertools.islice(trained(batches.passes(loader, 1)), 6))
    batches.end_epoch()
    state = snapshot(batches)
    expected = list(trained(batches.passes(loader, 2)))
    assert list(trained(new_batches(state).passes(INDEXED["accelerate"](), 2))) == expected


def test_a_loop_that_is_left_goes_on_and_the_script_can_still_read_its_loader():
    seed(0)
    expected = list(map(values, plain_passes(INDEXED["persistent"]())))
    seed(0)
    batches, loader = new_batches(), INDEXED["persistent"]()
    assert [values(next(batches.passes(loader, 2))) for _ in range(12)] == expected
    assert sorted(int(value) for batch in loader for value in batch) == list(range(11))


@pytest.mark.parametrize("name", ["shuffled", "workers", "accelerate"])
@pytest.mark.parametrize("steps", [3, 6])
def test_a_batch_that_ended_the_loop_is_given_again(name, steps):
    seed(0)
    expected = list(trained(new_batches().passes(INDEXED[name](), 2)))
    seed(0)
    rest = (batches := new_batches()).passes(INDEXED[name](), 2)
    list(itertools.islice(trained(rest), steps))
    batches.drawn.clear()
    next(rest)
    batches.give_back_last()
    state, loader = snapshot(batches), INDEXED[name]()
    list(rest)
    assert list(trained(new_batches(state).passes(loader, 2))) == expected[steps:]


def test_a_list_that_is_shuffled_in_place_gets_its_order_back():
    def train(batches, rows):
        for epoch in range(batches.epoch, 3):
            random.Random(epoch).shuffle(rows)
            yield from batches.passes(rows, epoch + 1)

    batches = new_batches()
    steps = [(row, snapshot(batches)) for row in train(batches, [{"id": i} for i in range(8)])]
    assert list(train(new_batches(steps[10][1]), [{"id": i} for i in range(8)])) == [row for row, _ in steps[11:]]


@pytest.mark.parametrize("make", [lambda count: DataLoader(range(count), 2), lambda count: list(range(count))])
def test_data_of_another_length_is_a_divergence(make):
    batches, reasons = new_batches(), []
    next(batches.passes(make(100), 1))
    next(new_batches(snapshot(batches), diverge=reasons.append).passes(make(104), 1))
    assert "had 100 items, and now has 104" in reasons[0]


def test_a_list_that_new_arguments_cut_finer_goes_on_at_the_same_share():
    batches = new_batches()
    next(batches.passes(torch.arange(8).split(4), 1))
    (resumed := new_batches(snapshot(batches))).setup = 1
    assert list(map(values, resumed.passes(torch.arange(8).split(2), 1))) == [[4, 5], [6, 7]]


def on_ranks(count, states, make_loader, steps=None):
    """Reads on, on so many ranks. Returns the samples, the ranks' states, and the warnings."""
    store, warnings = HashStore(), []

    def read(rank):
        world = World(rank, count, torch.device("cpu"), ProcessGroupGloo(store, rank, count))
        batches = new_batches(states[rank % len(states)] if states else None, world, warnings.append)
        rest = batches.passes(make_loader(rank, count), 1)
        return [index for batch in itertools.islice(rest, steps) for index in batch.tolist()], snapshot(batches)

    with ThreadPoolExecutor(count) as pool:
        samples, states = zip(*pool.map(read, range(count)), strict=True)
    gc.collect()  # a later fork must not inherit the groups as garbage
    assert len(set(map(len, samples))) == 1
    return list(itertools.chain(*samples)), states, warnings


@pytest.mark.parametrize(("before", "after", "size"), [(1, 2, 4), (2, 1, 4), (2, 2, 2), (4, 2, 3)])
def test_on_other_ranks_or_in_other_batches_an_epoch_goes_on_with_the_samples_it_has_not_seen(
    before, after, size, monkeypatch
):
    def loader(rank, ranks, size=4):
        data = range(64)
        alone = RandomSampler(data, generator=loaders.own())
        return DataLoader(data, size, sampler=DistributedSampler(data, ranks, rank) if ranks > 1 else alone)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    first, states, _ = on_ranks(before, None, loader, steps=3)
    second, states, _ = on_ranks(after, states, lambda *place: loader(*place, size), steps=1)
    third, _, warnings = on_ranks(after, states, lambda *place: loader(*place, size))
    assert sorted(first + second + third) == list(range(64)) and not warnings


def test_only_samples_that_the_sampler_draws_are_dealt_and_an_unknown_rest_is_warned_of(monkeypatch):
    def subset(rank, ranks):
        return DataLoader(range(64), 4, sampler=SubsetRandomSampler(range(32)[rank::ranks], loaders.own()))

    def own_shard(rank, ranks):
        return DataLoader(range(64)[rank::ranks], 4)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for loader, samples, is_known in ((subset, 32, True), (own_shard, 64, False)):
        first, states, _ = on_ranks(1, None, loader, steps=2)
        rest, _, warnings = on_ranks(2, states, loader)
        assert sorted(first + rest) == list(range(samples)) and bool(warnings) != is_known


@pytest.mark.parametrize("name", ["shuffled", "workers", "own generator", "accelerate", "stream", "stateful"])
def test_a_place_of_version_1_goes_on_in_its_order(name):
    """The fixture has the state after 8 batches of release 0.1.0, and the samples that it then gave in that epoch."""
    saved = json.loads((REPO / "tests/fixtures/place-1.json").read_text())[name]
    tensors = {key: torch.tensor(list(bytes.fromhex(data)), dtype=torch.uint8) for key, data in saved["bytes"].items()}
    old = tree.decode(saved["state"], lambda node: tensors[node["name"]].view(getattr(torch, node["dtype"])))
    (batches := new_batches()).load_state_dict(old)
    rest = [values(batch) for batch in batches.passes(LOADERS[name](), 2)]
    assert [[int(value) for value in batch] for batch in rest] == saved["rest"]


def test_a_second_loader_is_refused():
    session = keepstep.attach()
    with pytest.raises(keepstep.UserError, match="tracks one loader"):
        list(zip(session.batches([1, 2]), session.batches([3, 4]), strict=True))


def test_outside_a_run_the_calls_only_count():
    session = keepstep.attach(model=torch.nn.Linear(1, 1))
    for _ in itertools.chain.from_iterable(session.batches([1, 2], epochs) for epochs in (2, None)):
        with session.section("evaluation"):
            session.end_step(loss=torch.ones(1), lr=np.float32(1))
    session.finish()
    assert (session.step, session.epoch) == (6, 3)


@pytest.mark.parametrize("metrics", [{"step": 1}, {"loss": torch.ones(2)}, {"note": "text"}])
def test_a_metric_that_cannot_be_recorded_is_refused(metrics):
    with pytest.raises(keepstep.UserError, match=next(iter(metrics))):
        keepstep.attach().end_step(**metrics)
