"""A language model with recurrent layers in place of attention."""

from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, x):
        return x + self.gru(self.norm(x))[0]


class Model(nn.Module):
    def __init__(self, vocab_size, width, depth):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, vocab_size)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def build(vocab_size, width=128, depth=2):
    return Model(vocab_size, width, depth)
