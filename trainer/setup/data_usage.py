"""How many tokens and epochs of each source a run will have trained on by its end."""

from collections import Counter
from typing import NamedTuple

from keepstep.trainer.config import Config
from keepstep.trainer.data import held_out, samples
from keepstep.trainer.data.order import Order, Position
from keepstep.utils.tables import table

# Up to four epochs are nearly as good as new data: Muennighoff et al., Scaling Data-Constrained Language Models, 2023.
_MANY_EPOCHS = 4


class Usage(NamedTuple):
    name: str
    path: str | None
    size: int  # the source's size, in training tokens
    tokens_so_far: int  # tokens taken from it so far, including by the run's parents
    tokens: int  # tokens taken from it by the run's end

    @property
    def epochs(self) -> float:
        return self.tokens / self.size


def of(config: Config, start: Position) -> list[Usage]:
    order = Order.of(config)
    before, after = (_taken(position) for position in (start, order.at_end(start)))
    sizes = {source.data: source.sequences * config.data.seq_len for mix in order.mixes for source in mix.sources}
    named = zip(held_out.source_names(config), samples.sources_of(config), strict=True)
    return list(
        {data: Usage(name, path, sizes[data], before[data], after[data]) for name, (path, data) in named}.values()
    )


def notes(config: Config, start: Position) -> list[str]:
    """Lines to print: a table of usage if there are several sources, and a note on each one that repeats often."""
    usages = of(config, start)
    lines = []
    if any(len(set(names)) < len(names) for names in config.stage_data):
        lines.append("Warning: a mix has the same data twice. Both go through its sequences in the same order.")
    if len(usages) > 1:
        return [_table(usages), *lines, *(f"Warning: {text}" for text in repeats(usages))]
    if not config.resolved.budget:  # with a budget, the user gave the epochs, or `with_length` noted the repeats
        lines += (f"Note: {text}" for text in repeats(usages))
    return lines


def _table(usages: list[Usage]) -> str:
    rows = [("source", "size", "tokens so far", "tokens by the end", "epochs")]
    for usage in usages:
        rows.append(
            (usage.name, f"{usage.size:,}", f"{usage.tokens_so_far:,}", f"{usage.tokens:,}", f"{usage.epochs:,.2f}")
        )
    return table(rows)


def repeats(usages: list[Usage]) -> list[str]:
    return [
        f"the run repeats {usage.path or 'the default data'} for {usage.epochs:,.1f} epochs. "
        f"Beyond about {_MANY_EPOCHS}, repeats are worth much less than new data."
        for usage in usages
        if usage.epochs > _MANY_EPOCHS and usage.tokens > usage.tokens_so_far
    ]


def _taken(position: Position) -> Counter[str]:
    """The tokens taken from each source, by fingerprint, summed over all seeds and sequence lengths."""
    taken = Counter[str]()
    for key, source in position.sources().items():
        taken[key.data] += source.start * key.seq_len
    return taken
