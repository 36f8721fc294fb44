"""Which norms of transformers run as ours."""

import copy
import pkgutil

import pytest
import torch

from keepstep.trainer.external import norms


def norm_of(name, *args):
    family, _, kind = name.partition(".")
    layer = pkgutil.resolve_name(f"transformers.models.{family}.modeling_{family}:{kind}")(*args)
    torch.nn.init.normal_(layer.weight, generator=torch.Generator().manual_seed(1))
    return layer


@pytest.mark.parametrize("name", ["llama.LlamaRMSNorm", "gpt_oss.GptOssRMSNorm", "t5.T5LayerNorm"])
def test_a_plain_norm_is_replaced_and_keeps_its_values_and_gradients(name):
    theirs = norm_of(name, 8, 0.1)
    ours = copy.deepcopy(theirs)
    norms.install(ours)
    x, gradient = torch.randn(2, 3, 5, 8, generator=torch.Generator().manual_seed(0))
    x.requires_grad_()
    results = [(layer(x), *torch.autograd.grad(layer(x), [x, layer.weight], gradient)) for layer in (ours, theirs)]
    torch.testing.assert_close(*results)
    assert "forward" in vars(ours)


@pytest.mark.parametrize(
    "name",
    ["gemma.GemmaRMSNorm", "cohere.CohereLayerNorm", "qwen3_next.Qwen3NextRMSNormGated", "deberta.DebertaLayerNorm"],
)
def test_another_kind_of_norm_is_left_alone(name):
    assert not norms.is_plain_rms_norm(norm_of(name, 8))
