"""Reads version 1 of the saved place in the data, so that its epoch goes on in the order in which it began.

In version 1, all loading drew from generators that were seeded from saved `seeds` and the epoch.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash

from keepstep.attached import generators
from keepstep.attached.data.indexed import BEFORE_ITER, IndexedReader
from keepstep.attached.data.reader import Reader
from keepstep.attached.data.stream import StreamReader
from keepstep.attached.generators import States


def upgrade(old: dict[str, Any], reader: Reader, warn: Callable[[str], None]) -> tuple[dict[str, Any], Reader]:
    """Returns the state in today's form, and the reader that takes it."""
    state: dict[str, Any] = {"type": type(reader.loader).__name__}
    own = _own_generators(old, reader)
    if old["loader"] and old["loader"]["type"] == state["type"]:  # the loader's own `state_dict`
        with generators.preserved():
            generators.set_state(old["loader"]["generators"] or generators.get_state())
            private = generators.global_states()
        start = _seeded(old["seeds"], old["epoch"]) | own
        states = generators.to_text({"start": start, "forked": start, "private": private})
        state["reader"] = {"states": states, "position": old["loader"]["state"]}
        return state, StreamReader(reader.loader, warn)
    if not old["taken"]:
        return state | {"own": generators.to_text(own)}, reader
    start = _seeded(old["seeds"], old["epoch"]) | own
    if isinstance(reader, IndexedReader):  # only the sampler drew from these
        before = {BEFORE_ITER: _seeded(old["seeds"], old["epoch"], "order") | own}
        return state | {"reader": {"states": generators.to_text({"before": before})}}, reader
    return state | {"reader": {"states": generators.to_text({"start": start})}}, reader


def _own_generators(old: dict[str, Any], reader: Reader) -> States:
    """Version 1 has the state of each torch generator that the loader's parts hold as `generator`, with its seed."""
    own = {}
    has_one_state = old["taken"] and len({seed for seed, _ in old["first_states"]}) == 1
    for _, state in old["first_states"]:
        saved = "torch", state.numpy().tobytes().hex()
        for name, present in reader.generators.get_own().items():
            if name.endswith(".generator") and (has_one_state or generators.has_same_seed(saved, present)):
                own[name] = saved
    return own


def _seeded(seeds: list[int], *place: object) -> States:
    python_seed, numpy_seed, torch_seed = (xxhash.xxh3_64_intdigest(repr((seed, place)).encode()) for seed in seeds)
    with generators.preserved():
        random.seed(python_seed)
        np.random.seed(numpy_seed % 2**32)
        torch.default_generator.manual_seed(torch_seed)
        return generators.global_states()
