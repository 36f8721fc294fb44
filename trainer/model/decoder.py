"""A decoder of the Llama or the GPT kind. Its parameters have the names and layout of Hugging Face's Llama."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keepstep.trainer.config.shape import Model, is_hidden_matrix
from keepstep.trainer.model import attention, keys, lora
from keepstep.trainer.model.attention_kernel import Kernel
from keepstep.trainer.model.block_scaled import BlockScaledLinear
from keepstep.trainer.model.loss import HeadLoss, logits_at
from keepstep.trainer.model.norm import RMSNorm


class Context(NamedTuple):
    """The inputs of a block other than the hidden states."""

    rotary: Tensor | None
    isolation: Any  # the document mask, from `attention.isolate` or `attention.causal`
    noise: Tensor | None  # a random key for each token, for the adapters' dropout and for stochastic rounding


@lru_cache(maxsize=4)
def rotary_table(shape: Model, length: int, device: torch.device) -> Tensor:
    """Cosines and sines, of shape (2, length, 1, head_dim / 2)."""
    frequency = 1 / shape.rope_theta ** (torch.arange(0, shape.head_dim, 2).float() / shape.head_dim)
    if shape.rope_scaling:
        turns = shape.rope_context * frequency / (2 * math.pi)
        kept = (turns - shape.rope_low) / (shape.rope_high - shape.rope_low)
        kept = kept.clamp(0, 1 if shape.rope_type == "llama3" else 0)  # linear scaling slows every frequency
        frequency = frequency * (kept + (1 - kept) / shape.rope_scaling)
    angles = torch.outer(torch.arange(length).float(), frequency)[:, None]
    return torch.stack([angles.cos(), angles.sin()]).to(device)


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    (cos, sin), (a, b) = rotary.unbind(), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).type_as(x)


def _linear(shape: Model, name: str) -> nn.Linear:
    return nn.Linear(*shape.linears[name][:3])


def _project(layer: nn.Module, x: Tensor, context: Context) -> Tensor:
    takes_noise = isinstance(layer, (lora.Adapted, BlockScaledLinear))
    return cast(Tensor, layer(x, context.noise) if takes_noise else layer(x))


def _norm(shape: Model) -> nn.Module:
    return (nn.LayerNorm if shape.gpt else RMSNorm)(shape.dim, shape.norm_eps)


def _embedding(rows: int, dim: int) -> nn.Embedding:
    return nn.Embedding(rows, dim, _weight=torch.empty(rows, dim))


class Attention(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (_linear(shape, f"{x}_proj") for x in "qkvo")
        self.q_norm, self.k_norm = (RMSNorm(self.head_dim, shape.norm_eps) if shape.qk_norm else None for _ in "qk")
        # The fused QKV projection. It is set only while `parallel.working` has swapped in its working copies.
        self.qkv_weight: nn.Parameter | None
        self.qkv_bias: nn.Parameter | None
        self.register_parameter("qkv_weight", None)
        self.register_parameter("qkv_bias", None)
        self.attend = attention.attend

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in self._qkv(x, context))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if context.rotary is not None:
            q, k = _rotate(q, context.rotary), _rotate(k, context.rotary)
        return _project(self.o_proj, self.attend(q, k, v, context.isolation).flatten(2), context)

    def _qkv(self, x: Tensor, context: Context) -> list[Tensor]:
        layers = self.q_proj, self.k_proj, self.v_proj
        if self.qkv_weight is None:
            return [_project(layer, x, context) for layer in layers]
        q, k, v = F.linear(x, self.qkv_weight, self.qkv_bias).split([layer.out_features for layer in layers], -1)
        # A view would keep the unrotated q and k in memory.
        return [q, k, v if context.rotary is None else v.contiguous()]


class FeedForward(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.gate_proj = None if shape.gpt else _linear(shape, "gate_proj")
        self.up_proj, self.down_proj = _linear(shape, "up_proj"), _linear(shape, "down_proj")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.gate_proj is None:
            x = F.gelu(_project(self.up_proj, x, context), approximate="tanh")
        else:
            x = F.silu(_project(self.gate_proj, x, context)) * _project(self.up_proj, x, context)
        return _project(self.down_proj, x, context)


class Block(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.input_layernorm = _norm(shape)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = _norm(shape)
        self.mlp = FeedForward(shape)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context)
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x), context)
        return out


class Decoder(nn.Module):
    """The whole model, or the pipeline stage with these `layers`. The first has the embedding, the last the head."""

    def __init__(self, shape: Model, layers: range | None = None) -> None:
        super().__init__()
        layers = layers or range(shape.n_layers)
        self.shape, self.first, self.last = shape, layers[0] == 0, layers.stop == shape.n_layers
        # A tied model has no head of its own, so no step of building or loading can untie it.
        tied = self.last and shape.tie_embeddings
        self.embed_tokens = _embedding(shape.vocab, shape.dim) if self.first or tied else None
        self.embed_positions = _embedding(shape.max_positions or 0, shape.dim) if self.first and shape.gpt else None
        self.layers = nn.ModuleDict({str(number): Block(shape) for number in layers})
        self.norm = _norm(shape) if self.last else None
        self.lm_head = nn.Linear(shape.dim, shape.vocab, bias=False) if self.last and not tied else None
        self.embed_tokens_rows: lora.TokenRows | None = None  # an adapter's changes to some tokens' rows
        self.lm_head_rows: lora.TokenRows | None = None
        self.loss: Callable[..., Tensor] = HeadLoss()
        self.logits_at: Callable[[Tensor, Tensor | None, Tensor], Tensor] = logits_at
        # Maps a sequence length to the slice of tokens that this rank computes under context parallelism.
        self.own_part: Callable[[int], slice] = slice
        # Engines return only the summed loss. Set these two to get more from each forward pass of the last stage.
        self.sequence_losses: list[Tensor] | None = None  # each pass appends its loss for each sequence
        # Called with the final hidden states and the head's weight.
        self.on_hidden: Callable[[Tensor, Tensor | None], None] | None = None
        self.compiled = False
        self.attention_kernel: Kernel = "sdpa"

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.layers.values()))

    @property
    def head(self) -> Tensor:
        return cast(nn.Linear, self.lm_head or self.embed_tokens).weight

    @property
    def embedding(self) -> nn.Module:
        return cast(nn.Module, self.embed_tokens)

    def used_outside_their_modules(self) -> list[Tensor]:
        return [self.head]

    def weights(self) -> dict[str, nn.Parameter]:
        """The parameters, by their names in a checkpoint."""
        return dict(self.named_parameters())

    def hidden_matrices(self) -> set[str]:
        return {name for name, weight in self.weights().items() if is_hidden_matrix(name, weight.shape)}

    def matmul_weights(self) -> list[nn.Parameter]:
        """The blocks' weights that autocast would cast wherever they are used."""
        names = self.hidden_matrices()
        return [weight for name, weight in self.weights().items() if name in names]

    def forward(
        self, x: Tensor, targets: Tensor | None = None, positions: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """Returns the summed loss, or the logits if there are no targets. An earlier stage returns hidden states.

        `positions` start from 0 again at each sample of a packed sequence. `noise` has a key for each token.
        """
        length = (x if targets is None else targets).shape[1]
        if positions is None:
            isolation = attention.causal(self.attention_kernel, length, x.device)
        else:
            isolation = attention.isolate(positions, self.shape.head_dim, self.compiled)
        part = self.own_part(length)
        targets, positions, noise = (None if t is None else t[:, part] for t in (targets, positions, noise))
        rotary = None if self.shape.gpt else rotary_table(self.shape, length, x.device)
        if rotary is not None:
            rotary = rotary[:, part if positions is None else positions]
        if self.first and self.embed_tokens:
            x = x[:, part]
            x = self.embed_tokens_rows(self.embed_tokens(x), x) if self.embed_tokens_rows else self.embed_tokens(x)
        if self.embed_positions:
            index = torch.arange(length, device=x.device)[None, part] if positions is None else positions
            x = x + self.embed_positions(index)
        for number, block in self.layers.items():
            x = block(x, Context(rotary, isolation, None if noise is None else keys.mix(noise, int(number))))
        if not self.norm:
            return x
        x = self.norm(x)
        rows = self.lm_head_rows if self.lm_head else self.embed_tokens_rows
        head = rows(self.head) if rows else self.head
        if self.on_hidden:
            self.on_hidden(x, head)
        if targets is None:
            return F.linear(x, head)
        if rows:
            return self.loss(x, head.detach(), targets, by_sequence=self.sequence_losses, trained=rows.in_head())
        return self.loss(x, head, targets, by_sequence=self.sequence_losses)
