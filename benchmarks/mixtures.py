"""Mixtures of experts, on the benchmark shape's batch. `python -m benchmarks.mixtures [small] [large] [experts]`"""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.runs import PRECISION, SHAPE, WARM_UP, in_turn, main, peer, report, running, spread
from keepstep.trainer.data.batches import Batches
from tests.ranks import configure, fresh, on_ranks

ROUNDS = int(os.environ.get("ROUNDS", 3))
SMALL = {"model_type": "qwen3_moe", "vocab_size": 257, "hidden_size": 384, "num_hidden_layers": 6}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 6, "num_experts_per_tok": 2}
SMALL |= {"num_experts": 8, "moe_intermediate_size": 512}
LARGE = SMALL | {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8, "num_experts": 32}
WORK = *(override for override in SHAPE if not override.startswith("model.")), f"precision={PRECISION}"


@contextmanager
def source(settings: dict[str, object]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        yield folder


def overrides(folder: str) -> tuple[str, ...]:
    return "model=transformers", f"model.source={folder}", "model.init=random", "data.tokenizer=bytes"


def _speed(settings: dict[str, object]) -> bool:
    """Uncompiled. We save by default, and the peer not at all."""
    with source(settings) as folder:
        entrants = {
            "ep=2": partial(running, *overrides(folder), *WORK, "parallel.ep=2"),
            "fsdp": partial(running, *overrides(folder), *WORK, "parallel=fsdp"),
            "Trainer": partial(peer, "peer.py", f"--precision={PRECISION}", f"--mixture={folder}"),
        }
        speeds = in_turn(entrants, ROUNDS, 16 * 256, steps=10, warm_up=WARM_UP)
    results = []
    for name, most in (("Trainer", round(1 / 1.3, 3)), ("fsdp", 1)):
        ratios = [theirs / ours for theirs, ours in zip(speeds[name], speeds["ep=2"], strict=True)]
        results.append(report(f"speed of {name} / of ep=2: {spread(ratios)}", statistics.median(ratios), most))
    return all(results)


def small() -> bool:
    return _speed(SMALL)


def large() -> bool:
    return _speed(LARGE)


def _seconds_of_passes(world, configs) -> list[float]:
    """The median time of the forward and backward passes for each config, taken in turn."""
    engines, batch = [fresh(world, config) for config in configs], Batches(configs[0], world).batch(0, 0)
    seconds = [[] for _ in configs]
    for _ in range(7):
        for engine, times in zip(engines, seconds, strict=True):
            began = time.perf_counter()
            engine.backward(batch)
            times.append(time.perf_counter() - began)
            engine.discard()
    return [statistics.median(times[1:]) for times in seconds]


def experts() -> bool:
    work = [override for override in WORK if not override.startswith("launcher.")]
    with source(SMALL) as few, source(SMALL | {"num_experts": 64}) as many:
        configs = [configure("parallel.ep=2", 2, [*overrides(folder), *work]) for folder in (few, many)]
        with_8, with_64 = on_ranks(2, _seconds_of_passes, configs)[0]
    return report(
        f"time of the passes with 64 experts / with 8 ({with_64:.2f} s, {with_8:.2f} s)", with_64 / with_8, 1.5
    )


if __name__ == "__main__":
    main(small, large, experts)
