import json

import pytest
import torch

from keepstep.checkpoint.boxes import Box
from keepstep.checkpoint.shards import TensorShard
from keepstep.errors import UserError
from keepstep.launch.submit import compose
from keepstep.trainer.initial_weights import fill
from keepstep.trainer.model import attention
from keepstep.trainer.model.decoder import Decoder
from keepstep.trainer.setup import pretrained
from tests.models import save_model

LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 2.0,
    "high_freq_factor": 8.0,
    "original_max_position_embeddings": 64,
}


def load(source, *overrides):
    config = compose.compose(["model=pretrained", f"model.source={source}", "data.seq_len=64", *overrides])[0][0]
    config = pretrained.fetch(pretrained.describe(config))
    model = Decoder(config.model)
    fill([TensorShard(n, p.shape, Box.whole(p.shape), p.data) for n, p in model.named_parameters()], config)
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": {"rope_theta": 500.0, "factor": 8.0, **LLAMA3}}),
        ("llama", {"rope_parameters": {"rope_theta": 1e4, "rope_type": "linear", "factor": 4.0}}),
        ("mistral", {"head_dim": 32}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 8}),
        ("gpt2", {}),
    ],
)
def test_a_family_gives_the_logits_of_transformers(tmp_path, family, settings):
    theirs, ids = save_model(tmp_path, family, **settings), torch.randint(323, (2, 64))
    ours = load(tmp_path)
    torch.testing.assert_close(ours(ids), theirs(ids).logits, rtol=0, atol=1e-5)
    assert ours.shape.parameters == theirs.num_parameters()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model_type": "gemma"}, "is a gemma model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "rope_type=yarn"),
        ({"hidden_act": "relu"}, "hidden_act=relu"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 32}, "sliding_window=32"),
        ({"num_hidden_layers": 1}, "layers.1.input_layernorm.weight, which our llama has no place for"),
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2"),
        ({"intermediate_size": 64}, r"not floats of \(64, 64\)"),
        ({"tie_word_embeddings": True}, "its lm_head differs"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(tmp_path, settings, said):
    save_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | settings))
    with pytest.raises(UserError, match=said):
        load(tmp_path)


def test_a_shape_that_is_not_the_sources_and_weights_that_have_changed_are_refused(tmp_path):
    save_model(tmp_path)
    with pytest.raises(UserError, match=r"model\.dim=32, but"):
        load(tmp_path, "model.dim=32")
    revision = load(tmp_path).shape.revision
    save_model(tmp_path, initializer_range=0.1)
    with pytest.raises(UserError, match="does not hold the weights"):
        load(tmp_path, f"model.revision='{revision}'")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("backend", ["lengths", "mask", "flex"])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_a_packed_sample_sees_nothing_of_its_neighbours(tmp_path, monkeypatch, family, backend):
    save_model(tmp_path, family)
    model, ids = load(tmp_path), torch.randint(323, (2, 20))
    model.compiled = backend == "mask"
    if backend == "flex":
        monkeypatch.setattr(attention, "isolate", lambda positions, *_: attention.block_mask(positions))
    packed = model(ids, None, torch.tensor([[*range(20)], [*range(7), *range(13)]]))
    torch.testing.assert_close(packed[1, 7:], model(ids[1:, 7:])[0], rtol=0, atol=1e-5)
    torch.testing.assert_close(packed[0], model(ids[:1])[0], rtol=0, atol=1e-5)
