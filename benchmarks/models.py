"""Other models, Muon and context parallelism. `python -m benchmarks.models [speed] [muon] [context]`

`muon` needs Tiny Shakespeare, from Andrej Karpathy's char-rnn: set SHAKESPEARE to its path.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.runs import PRECISION, SHAPE, WARM_UP, in_turn, main, peer, report, running, spread
from keepstep.trainer.data.batches import Batches
from tests.ranks import configure, fresh, on_ranks

ROUNDS = 5
LLAMA = {"model_type": "llama", "vocab_size": 257, "hidden_size": 384, "intermediate_size": 1024}
LLAMA |= {"num_hidden_layers": 6, "num_attention_heads": 6}
STEPS, STEP_TOKENS = 1000, 12 * 64
RATES = (5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3)


def speed() -> bool:
    """The same LlamaForCausalLM, uncompiled. We save by default, and the peer not at all."""
    with tempfile.TemporaryDirectory() as source:
        Path(source, "config.json").write_text(json.dumps(LLAMA))
        model = "model=transformers", f"model.source={source}", "model.init=random", "data.tokenizer=bytes"
        rest = (override for override in SHAPE if not override.startswith("model."))
        entrants = {
            "model=transformers": partial(running, *model, *rest, f"precision={PRECISION}"),
            "Trainer": partial(peer, "peer.py", f"--precision={PRECISION}"),
        }
        ours, theirs = in_turn(entrants, ROUNDS, 16 * 256, steps=20, warm_up=WARM_UP).values()
    ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
    return report(f"the Trainer's speed / ours: {spread(ratios)}", statistics.median(ratios), 1)


def _held_out_loss(optimizer: str, rate: float, steps: int) -> float:
    overrides = f"data.path={os.environ['SHAKESPEARE']} data.val_fraction=0.1 data.seq_len=64 train.global_batch=12"
    overrides += f" optim={optimizer} optim.lr={rate} train.steps={steps} eval.every=0 train.device=cpu"
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-m", "keepstep", "run", *overrides.split(), f"run.dir={home}/run"]
        subprocess.run(command, check=True, capture_output=True)
        loss = json.loads(Path(home, "run/metrics.jsonl").read_text().splitlines()[-1])["val_loss"]
    print(f"{optimizer}, rate {rate:g}, {steps} steps: {loss:.4f}", flush=True)
    return loss


def muon() -> bool:
    """Each run has a whole schedule. Muon's length is varied, at its best rate, until it crosses AdamW's loss."""
    if "SHAKESPEARE" not in os.environ:
        print("skip  Muon against AdamW, which needs SHAKESPEARE=PATH")
        return True
    target = min(_held_out_loss("adamw", rate, STEPS) for rate in RATES)
    loss, rate = min((_held_out_loss("muon", rate, STEPS // 2), rate) for rate in RATES)
    steps, change = STEPS // 2, STEPS // 10 * (1 if loss > target else -1)
    while 0 < steps + change <= 2 * STEPS:
        following = _held_out_loss("muon", rate, steps + change)
        if (following > target) != (loss > target):
            tokens = STEP_TOKENS * (steps + change * (loss - target) / (loss - following))
            what = f"Muon's tokens ({tokens:,.0f}, interpolated) / AdamW's, to a held-out loss of {target:.4f}"
            return report(what, tokens / (STEPS * STEP_TOKENS), 1)
        steps, loss = steps + change, following
    return report("Muon's tokens / AdamW's: the losses never cross", float("inf"), 1)


def _activation_bytes(world, config) -> int:
    """What autograd holds after a forward pass, without the weights."""
    engine, batch, held = fresh(world, config), Batches(config, world).batch(0, 0), {}

    def pack(tensor):
        if not isinstance(tensor, torch.nn.Parameter) and not isinstance(tensor._base, torch.nn.Parameter):
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        engine.model(*next(iter(batch)))
    return sum(held.values())


def context() -> bool:
    """The benchmark's model under FSDP on two ranks, with one sequence of 4,096 tokens in a micro-batch."""
    common = f"parallel=fsdp precision={PRECISION} data.seq_len=4096 train.global_batch=2 train.micro_batch=1"
    base = [override for override in SHAPE if not override.startswith("launcher.")]
    configs = (configure(f"{common} parallel.cp={cp}", 2, base) for cp in (1, 2))
    whole, divided = (max(on_ranks(2, _activation_bytes, config)) for config in configs)
    what = f"a rank's activations with parallel.cp=2 / without ({divided / 2**20:.0f} MiB, {whole / 2**20:.0f} MiB)"
    return report(what, divided / whole, 0.6)


if __name__ == "__main__":
    main(speed, muon, context)
