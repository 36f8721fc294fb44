"""Models and losses as users might write them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Experts(nn.Module):
    """Only the chosen experts run, and one is never chosen."""

    def __init__(self, width):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(40))

    def forward(self, x, tokens):
        out, choices = x.clone(), tokens % 39
        for number in choices.unique():
            out[choices == number] += self.experts[number](x[choices == number])
        return out, choices


class Mixture(nn.Module):
    def __init__(self, vocab_size, width=8):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.blocks = nn.ModuleList(Experts(width) for _ in range(2))
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.randn(width))

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens) + self.offset)
        for block in self.blocks:
            x, _ = block(x, tokens=tokens)
        return self.head(x) / 8


class Encoder(nn.Module):
    def __init__(self, vocab_size, seq_len, causal=True):
        super().__init__()
        self.embed, self.positions = nn.Embedding(vocab_size, 16), nn.Embedding(seq_len, 16)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), 2)
        self.head, self.causal = nn.Linear(16, vocab_size), causal

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length) if self.causal else None
        return self.head(self.body(self.embed(tokens) + self.positions.weight[:length], mask))


def bigram(vocab_size):
    return nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, 8), nn.Linear(8, vocab_size))


def too_narrow():
    return nn.Embedding(300, 100)


def with_running_means(vocab_size):
    return nn.Sequential(nn.Embedding(vocab_size, vocab_size), nn.BatchNorm1d(16))


def with_a_scalar(vocab_size):
    model = bigram(vocab_size)
    model.temperature = nn.Parameter(torch.ones(()))
    return model


def broken(vocab_size):
    return 1 / 0


def confident(logits, targets, weight):
    return F.cross_entropy(logits, targets, reduction="none") + weight * logits.softmax(-1).square().sum(-1)


def relative(logits, targets):
    losses = F.cross_entropy(logits, targets, reduction="none")
    return losses / losses.mean()


class Mistaken(nn.Module):
    def __init__(self, vocab_size, mistake=""):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size, bias=False)
        self.embed.weight = self.head.weight = nn.Parameter(torch.randn(vocab_size, 8))
        self.gru, self.mistake = nn.GRU(8, 8, batch_first=mistake != "batch"), mistake
        draw = np.random.default_rng().random if mistake == "unseeded" else np.random.rand
        self.register_buffer("offset", torch.tensor(draw(8)).float())

    def forward(self, tokens):
        x = self.gru(self.embed(tokens) + self.offset)[0]
        if self.mistake == "patches":
            x = x + x.unflatten(1, (-1, 4)).mean(2).repeat_interleave(4, 1)
        return self.head(x)


class PartlyExact(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, 8)
        self.rounded, self.exact, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, vocab_size)

    def forward(self, tokens):
        x = self.rounded(self.embed(tokens))
        with torch.autocast(x.device.type, enabled=False):
            x = self.exact(x.float())
        return self.head(x)


class Stretching(nn.Module):
    """It interpolates, for whose gradient a GPU has no deterministic kernel."""

    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 8), nn.Linear(16, vocab_size)

    def forward(self, tokens):
        return self.head(F.interpolate(self.embed(tokens), scale_factor=2, mode="linear"))


class Clamped(nn.Module):
    """It writes to a weight in its forward pass."""

    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)

    def forward(self, tokens):
        self.head.weight.data.clamp_(-0.01, 0.01)
        return self.head(self.embed(tokens))


class LowRank(nn.Module):
    """Its parameters have the names of an adapter's."""

    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.head.lora_A, self.head.lora_B = nn.Parameter(torch.ones(2, 8)), nn.Parameter(torch.ones(8, 2))

    def forward(self, tokens):
        return self.head(self.embed(tokens) @ self.head.lora_B @ self.head.lora_A)


def loss_above_the_median(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none") + 0 * logits.median(1).values
