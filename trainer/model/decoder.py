"""A Llama-family decoder. Its parameters have Hugging Face's names and layout."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config import Model
from trainer.model.loss import chunked_loss

# Llama 3.1's rotary scaling leaves short wavelengths alone and stretches long ones by `rope_scaling`.
LLAMA3_ROPE = {"original_max_position_embeddings": 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@lru_cache(maxsize=4)
def rotary_table(shape: Model, length: int, device: torch.device) -> Tensor:
    """Cosines and sines, of shape (2, length, 1, head_dim / 2)."""
    frequency = 1 / shape.rope_theta ** (torch.arange(0, shape.head_dim, 2).float() / shape.head_dim)
    if shape.rope_scaling:
        context, low, high = LLAMA3_ROPE.values()
        kept = ((context * frequency / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequency = frequency * (kept + (1 - kept) / shape.rope_scaling)
    angles = torch.outer(torch.arange(length).float(), frequency)[:, None]
    return torch.stack([angles.cos(), angles.sin()]).to(device)


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    (cos, sin), (a, b) = rotary.unbind(), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).type_as(x)


class Attention(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.grouped = shape.kv_heads != shape.n_heads
        self.q_proj = nn.Linear(shape.dim, shape.dim, bias=False)
        self.k_proj = nn.Linear(shape.dim, shape.kv_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(shape.dim, shape.kv_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.dim, shape.dim, bias=False)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        q, k, v = (p(x).unflatten(-1, (-1, self.head_dim)) for p in (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = (t.transpose(1, 2) for t in (_rotate(q, rotary), _rotate(k, rotary), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.grouped)
        out: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return out


class FeedForward(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.dim, shape.ffn, bias=False)
        self.up_proj = nn.Linear(shape.dim, shape.ffn, bias=False)
        self.down_proj = nn.Linear(shape.ffn, shape.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Block(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.dim, shape.norm_eps)
        self.mlp = FeedForward(shape)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotary)
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out


class Decoder(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.vocab, shape.dim, _weight=torch.empty(shape.vocab, shape.dim))
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.n_layers))
        self.norm = nn.RMSNorm(shape.dim, shape.norm_eps)
        # A tied model has no head of its own, so no step of building or loading can untie it.
        self.lm_head = None if shape.tie_embeddings else nn.Linear(shape.dim, shape.vocab, bias=False)

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Tensor:
        """The loss, summed over the targets. Without targets, the logits."""
        rotary = rotary_table(self.shape, inputs.shape[1], inputs.device)
        x = self.embed_tokens(inputs)
        for block in self.layers:
            x = block(x, rotary)
        x, head = self.norm(x), (self.lm_head or self.embed_tokens).weight
        if targets is None:
            return F.linear(x, head)
        return chunked_loss(x.flatten(0, 1), head, targets.flatten())
