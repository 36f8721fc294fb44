"""Generates replies to `eval.prompts`, greedily, in any parallel layout.

There is no cache of keys and values: each new token takes one evaluation pass. That suits a few short replies.
"""

import json
from functools import partial

import torch
from torch import Tensor

from keepstep.run import storage
from keepstep.session import WorkerContext
from keepstep.trainer.config import Config, dims
from keepstep.trainer.data import tokenizer
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.model.loss import IGNORE
from keepstep.trainer.parallel.engine import Engine


def report(config: Config, engine: Engine, worker: WorkerContext, step: int) -> None:
    """Logs a `generation` event with the reply to each prompt. All ranks must call it."""
    prompts, shape = config.resolved.prompts, _shape(config, worker.world.size)
    rows, replies = shape[0] * shape[1], []
    for first in range(0, len(prompts), rows):
        replies += _generate(config, engine, worker, prompts[first : first + rows], shape)
    if worker.world.rank == 0:
        load = partial(tokenizer.decoder, config.data.tokenizer, worker.run.tokenizer)
        decode = worker.client.waiter.retry("reading the tokenizer", load, storage.MISTAKES)
        for prompt, reply in zip(config.eval.prompts, map(decode, replies), strict=True):
            shown = " -> ".join(json.dumps(text, ensure_ascii=False) for text in (prompt, reply))
            worker.client.event("generation", f"Step {step}: {shown}", step=step, prompt=prompt, reply=reply)


def _shape(config: Config, ranks: int) -> tuple[int, int, int]:
    """The shape of a generation batch: (micro-batches, sequences, tokens).

    It is the same for every new token, so generation costs a compiled model only one extra compilation.
    """
    micro, seq_len, prompts = dims.micro_batch(config), config.data.seq_len, config.resolved.prompts
    if config.parallel.pp > 1:  # a pipeline takes only the shape that it trains on
        return dims.passes(config, dims.ParallelDims.of(config, ranks).data), micro, seq_len
    unit = 16 * config.parallel.tp * config.parallel.cp  # FP8 needs multiples of 16, after the sequence is split
    length = min(seq_len, -(-(max(map(len, prompts)) + config.eval.max_new_tokens) // unit) * unit)
    return 1, min(len(prompts), micro * seq_len // length), length


def _generate(
    config: Config, engine: Engine, worker: WorkerContext, prompts: list[list[int]], shape: tuple[int, int, int]
) -> list[list[int]]:
    texts, going = [[*prompt] for prompt in prompts], set(range(len(prompts)))
    for _ in range(config.eval.max_new_tokens):
        worker.client.mark("evaluation")
        following = _next_tokens(config.parallel.pp, engine, worker, texts, shape)
        for number in sorted(going):
            if following[number] in config.resolved.stop_tokens:
                going.remove(number)
                continue
            texts[number].append(following[number])
            if len(texts[number]) >= shape[2]:
                going.remove(number)
        if not going:
            break
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]


def _next_tokens(
    pp: int, engine: Engine, worker: WorkerContext, texts: list[list[int]], shape: tuple[int, int, int]
) -> list[int]:
    """The likeliest token after each text, on all ranks."""
    world, model = worker.world, engine.model
    inputs, places = torch.zeros(shape, dtype=torch.long), torch.zeros(shape[:2], dtype=torch.long)
    for row, text in enumerate(texts):
        inputs.flatten(0, 1)[row, : len(text)] = torch.tensor(text)
        places.view(-1)[row] = len(text) - 1
    inputs, places = inputs.to(world.device), places.to(world.device)
    chosen: list[Tensor] = []  # each micro-batch's next tokens

    def choose(hidden: Tensor, head: Tensor | None) -> None:
        chosen.append(model.logits_at(hidden, head, places[len(chosen)]).argmax(-1))

    model.on_hidden = choose
    engine.evaluate(Batch(inputs, torch.full_like(inputs, IGNORE), 1, range(0)))
    model.on_hidden = None
    speaks = world.rank == world.size - world.size // pp  # the first rank of the last stage
    return [int(token) for token in world.sum_over_ranks(torch.cat(chosen) if speaks else [0.0] * places.numel())]
