"""The loss of each source, and generated replies: each layout against the plain model on one rank."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from keepstep.trainer import generation
from keepstep.trainer.config import Parallel
from keepstep.trainer.data import held_out, samples
from keepstep.trainer.data.batches import Batches
from keepstep.trainer.data.order import Position
from keepstep.trainer.mix_metrics import MixMetrics
from keepstep.trainer.model.loss import IGNORE
from keepstep.world import World
from tests.harness import TEXT
from tests.ranks import configure, fresh, on_ranks, trace_only

PROMPTS = "eval.prompts=[a,def,xy] eval.max_new_tokens=4 eval.plain_prompts=true"


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    """Documents and packed samples, so that some tokens are masked, in batches that need padding."""
    pairs = tmp_path_factory.mktemp("mix") / "pairs.jsonl"
    pairs.write_text("".join(f'{{"prompt": "{n}+1=", "completion": "{n + 1}"}}\n' for n in range(300)))
    ramp = "train.batch_ramp=[{batch:5,until:1}]"
    return f"data.path=[{TEXT},{pairs}] data.weights=[2,1] model.n_layers=2 {ramp} {PROMPTS}"


def _measure(world, config, compiled):
    if compiled:
        trace_only()
    events = []
    client = SimpleNamespace(mark=lambda _: None, event=lambda *_, **details: events.append(details["reply"]))
    client.waiter = SimpleNamespace(retry=lambda _, read, __: read())
    worker = SimpleNamespace(
        world=world, client=client, run=SimpleNamespace(tokenizer=samples.tokenizer_folder(config))
    )
    engine, rows = fresh(world, config), []
    metrics = MixMetrics(held_out.names_by_fingerprint(config), False, config.parallel.tp, engine, worker)
    for batch in itertools.islice(Batches(config, world).after(Position()), 2):
        with metrics.measuring(batch):
            engine.backward(batch)
        engine.discard()
        rows.append(metrics.report(batch, world.sum_over_ranks(metrics.own_losses)))
        generation.report(config, engine, worker, 1)
    return rows, events


def _expected(config):
    world, config = World(0, 1, torch.device("cpu")), replace(config, parallel=Parallel())
    model, rows = fresh(world, replace(config, train=replace(config.train, compile=False))).model, []
    names = dict(zip(config.resolved.data.split(","), held_out.source_names(config), strict=True))
    for batch in itertools.islice(Batches(config, world).after(Position()), 2):
        inputs, targets, positions = (t.flatten(0, 1)[: len(batch.samples)] for t in batch.tensors[:3])
        logits, row = model(inputs, positions=positions), {}
        for data, name in names.items():
            own = torch.tensor([source == data for source in batch.row_sources])
            row[f"loss/{name}"] = F.cross_entropy(
                logits[own].flatten(0, 1), targets[own].flatten(), ignore_index=IGNORE
            ).item()
        rows.append(row | {"tokens": batch.draw.after.tokens, "global_batch": len(batch.samples)})
    replies = []
    for prompt in config.resolved.prompts:
        ids = [*prompt]
        while len(ids) < len(prompt) + 4 and (following := int(model(torch.tensor([ids]))[0, -1].argmax())) != 256:
            ids.append(following)
        replies.append(bytes(ids[len(prompt) :]).decode(errors="replace"))
    return rows, replies


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        pytest.param(2, "parallel=ddp train.compile=true", marks=pytest.mark.slow),
        (2, "parallel=zero3"),
        (4, "parallel=fsdp parallel.tp=2"),
        (2, "parallel.pp=2 train.micro_batch=2"),
    ],
)
def test_a_layout_gives_each_sources_loss_and_the_greedy_replies(mix, ranks, layout):
    config = configure(f"{mix} {layout}", ranks)
    (rows, replies), *_ = on_ranks(ranks, _measure, config, "compile" in layout)
    expected_rows, expected_replies = _expected(config)
    assert [row["global_batch"] for row in rows] == [5, 12]
    assert rows == [pytest.approx(row, rel=1e-5) for row in expected_rows]
    assert replies == 2 * expected_replies and all(replies)
