"""A user's own model and loss."""

import pytest
import torch
import torch.nn.functional as F

from keepstep.errors import UserError
from keepstep.trainer.model import loss
from keepstep.trainer.model.decoder import Decoder
from keepstep.trainer.setup import own_code
from keepstep.world import World
from tests.harness import TEXT
from tests.models import save_talks, save_tokenizer
from tests.ranks import configure, first_gradients, fresh, train_each
from tests.trainer.external import mine

pytestmark = pytest.mark.models

MINE = "tests.trainer.external.mine"
BASE = f"data.path={TEXT}", "data.seq_len=16", "train.global_batch=6", "train.device=cpu", "optim.eps=1e-6"


def own(name, overrides="", ranks=1):
    return configure(f"model.custom._target_={MINE}.{name} {overrides}", ranks, BASE)


def test_experts_that_get_no_token_on_a_rank_hang_no_layout():
    layouts = ["parallel=ddp train.micro_batch=1", "parallel=fsdp train.recompute=full", "parallel=zero3"]
    configs = [own("Mixture", layout, 3) for layout in layouts]
    *mixtures, bigram = train_each([*configs, own("bigram", "parallel=fsdp optim=muon", 3)])
    alone = train_each([own("Mixture"), own("bigram", "optim=muon")])
    torch.testing.assert_close(mixtures, [alone[0]] * 3, rtol=0, atol=1e-5)
    torch.testing.assert_close(bigram, alone[1], rtol=0, atol=1e-4)
    assert [name for name in bigram[2] if name.startswith("momentum")] == ["momentum/1.weight"]


def test_a_parameter_named_like_an_adapters_keeps_the_values_that_its_code_gives_it():
    weights = fresh(World(0, 1, torch.device("cpu")), own("LowRank")).model.weights()
    assert (weights["head.lora_A"] == 1).all() and (weights["head.lora_B"] == 1).all()


def test_a_module_that_knows_nothing_of_packing_gets_each_sample_alone(tmp_path):
    data = f"data.path={save_talks(tmp_path / 'talks.jsonl')} data.tokenizer={save_tokenizer(tmp_path / 'tokenizer')}"
    config = own("Encoder", f"{data} data.seq_len=96 train.global_batch=2 run.seed=3")
    _, batch, ours, our_gradients = first_gradients(config)
    torch.manual_seed(3)
    model, total = mine.Encoder(config.model.vocab, 96), 0
    for tokens, targets, positions in zip(*(t[0] for t in batch.tensors[:3]), strict=True):
        starts = (positions == 0).nonzero().flatten()[1:]
        for sample, wanted in zip(tokens.tensor_split(starts), targets.tensor_split(starts), strict=True):
            total += F.cross_entropy(model(sample[None])[0], wanted, reduction="sum") / batch.tokens
    total.backward()
    theirs = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close((ours, our_gradients), (total.detach(), theirs), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "overrides", "said"),
    [
        ("Encoder", "model.custom.causal=false", "depend on later tokens"),
        ("Mistaken", "model.custom.mistake=patches", "depend on later tokens"),
        ("Mistaken", "model.custom.mistake=batch", "change each other's logits"),
        ("Mistaken", "model.custom.mistake=unseeded", "offset differs each time"),
        ("too_narrow", "", r"not \(2, 16, 257\)"),
        ("with_running_means", "", "buffer 1.running_mean changes in training"),
        ("with_a_scalar", "", "temperature is a scalar"),
        ("broken", "", "division by zero"),
        ("bigram", "model.custom.widht=3", "widht"),
        ("bigram", "model.dim=64", "Pass it as model.custom.dim"),
        ("bigram", "adapter=lora", "neither model.source nor an adapter"),
        ("bigram", "parallel.tp=2", "takes no parallel.tp"),
    ],
)
def test_a_model_that_would_not_train_as_it_should_is_refused(name, overrides, said):
    with pytest.raises(UserError, match=said):
        own(name, overrides, 2)


def test_a_parameter_that_is_given_to_two_layers_stays_one():
    engine, *_ = first_gradients(config := own("Mistaken"))
    assert engine.model.module.head.weight is engine.model.module.embed.weight
    assert config.parameters == sum(weight.numel() for weight in mine.Mistaken(257).parameters())


def test_a_users_loss_and_the_z_loss_reach_the_weights_and_not_the_held_out_loss():
    config = configure(f"loss.z_weight=0.1 loss.custom._target_={MINE}.confident loss.custom.weight=50")
    engine, batch, ours, our_gradients = first_gradients(config)
    model, targets = Decoder(config.model), batch.targets.flatten()
    model.load_state_dict(engine.model.state_dict())
    logits = model(batch.inputs[0]).flatten(0, 1)
    total = (mine.confident(logits, targets, 50) + 0.1 * logits.logsumexp(-1).square()).mean()
    total.backward()
    theirs = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close((ours, our_gradients), (total.detach(), theirs), rtol=0, atol=1e-5)
    torch.testing.assert_close(engine.evaluate(batch), F.cross_entropy(logits, targets, reduction="sum"))


def test_a_term_that_is_added_to_our_loss_is_trained_on():
    def statistics(logits, targets):
        cross_entropy, target_logit = loss.softmax_statistics(logits, targets)
        return cross_entropy + logits.square().sum(-1), target_logit

    hidden, head, targets = torch.randn(2, 5, 4), torch.randn(7, 4, requires_grad=True), torch.randint(7, (2, 5))
    ours = loss.HeadLoss(lambda *args: loss.token_losses(*args, statistics=statistics))(hidden, head, targets)
    theirs = statistics((hidden @ head.T).flatten(0, 1), targets.flatten())[0].sum()
    torch.testing.assert_close(*(torch.autograd.grad(total, head) for total in (ours, theirs)))


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("loss.custom._target_=torch.nn.functional.cross_entropy", "one loss for each token"),
        (f"loss.custom._target_={MINE}.relative", "depends on other tokens"),
        ("loss.custom._target_=nowhere.loss", "No module named 'nowhere'"),
        ("loss.custom.gamma=2", "needs loss.custom._target_"),
        (f"loss.custom._target_={MINE}.relative parallel.tp=2", "whole logits"),
    ],
)
def test_a_loss_that_cannot_work_is_refused(overrides, said):
    with pytest.raises(UserError, match=said):
        own_code.try_loss(configure(overrides, 2))
