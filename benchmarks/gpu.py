"""One H100, with default settings. `python -m benchmarks.gpu [PART ...]`; each part takes under ten minutes.

The variable OVERRIDES changes the work for all, as in `OVERRIDES=train.global_batch=64`.
"""

import importlib.util
import json
import os
import signal
import tempfile
import time
from functools import cache, partial
from pathlib import Path

from benchmarks import mixtures, random_llama
from benchmarks.runs import Entrant, Run, in_turn, main, peer, report, running
from keepstep.launch.submit.compose import compose
from keepstep.trainer.config import Config

OVERRIDES = os.environ.get("OVERRIDES", "").split()
SHAPE = [text for text in OVERRIDES if text.startswith("model.")]
STEP = "data.seq_len=4096", "train.global_batch=16", "train.micro_batch=4", "train.device=cuda"
STEP += "launcher.procs_per_node=1", "train.steps=1e6", "eval.every=0"
STEP += tuple(text for text in OVERRIDES if text not in SHAPE)
WORK = "model=llama3-1b", *SHAPE, *STEP
CONFIG, CONFIG_8B = (compose([f"model={name}", *SHAPE, *STEP])[0][0] for name in ("llama3-1b", "llama3-8b"))
NO_SAVES = [f"checkpoint.{tier}.every=never" for tier in ("memory", "local", "shared")]
PEAK = 989e12
SAVING_STEPS = 30


def _speed(name: str, entrant: Entrant, steps: int = 10) -> float:
    return in_turn({name: entrant}, 1, CONFIG.train.global_batch * CONFIG.data.seq_len, steps)[name][0]


def _lead(what: str, ours: float, theirs: float, least: float) -> bool:
    is_met = ours >= least * theirs
    print(f"{'ok  ' if is_met else 'MISS'}  {ours / theirs:7.3f} (at least {least:g})  {what}", flush=True)
    return is_met


def _work(config: Config) -> str:
    """For the peers."""
    sizes = {"batch": config.train.global_batch, "length": config.data.seq_len}
    return json.dumps({"settings": random_llama.settings(config.model), **sizes})


def _trainer(*flags: str, config: Config = CONFIG) -> Entrant:
    return partial(peer, "peer.py", f"--gpu-work={_work(config)}", *flags, ranks=1)


def _has(package: str, requirement: str) -> bool:
    if not (found := importlib.util.find_spec(package)):
        print(f"{package} is left out. To add it: pip install {requirement}", flush=True)
    return bool(found)


@cache
def _ours() -> float:
    speed = _speed("keepstep", partial(running, *WORK), SAVING_STEPS)
    model = CONFIG.model
    masked_out = 6 * model.n_layers * model.n_heads * model.head_dim * CONFIG.data.seq_len
    print(f"MFU, counting only causal attention: {speed * (CONFIG.flops_per_token - masked_out) / PEAK:.1%}")
    return speed


@cache
def _compiled_trainer() -> float:
    return _speed("Trainer, compiled", _trainer("--gpu-micro-batch=4", "--compile"))


def peers() -> bool:
    speeds = [_compiled_trainer()]
    if _has("torchtitan", "torchtitan==0.2.2"):
        speeds.append(_speed("torchtitan", partial(peer, "titan.py", 4, _work(CONFIG), ranks=1)))
    return _lead("BF16 / the faster of torchtitan and compiled Trainer", _ours(), max(speeds), 1.2)


def _seconds_until_training(run: Run) -> float:
    """From a kill until the start of the first step that then ends."""
    pace = run.pace(steps=2)
    attempt = run.rows(0)[-1]["attempt"]
    os.kill(run.victim(), signal.SIGKILL)
    killed_at = time.time()
    while not (rows := [row for row in run.rows(0) if row["attempt"] > attempt]):
        run.pause(0.05)
    return rows[0]["time"] - killed_at - pace


def killed() -> bool:
    """Both have a checkpoint to load. The Trainer is eager, since it would compile again."""
    with running(*WORK) as run:
        while not run.rows(1) or not run.state().get("snapshot"):
            run.pause()
        ours = _seconds_until_training(run)
    with _trainer("--gpu-micro-batch=2", "--save-every=2")() as run:
        theirs = _seconds_until_training(run)
    seconds = report("seconds from a kill until training again", ours, 10)
    return report(f"those seconds / the Trainer's under torchrun ({theirs:.1f})", ours / theirs, 0.25) and seconds


def determinism() -> bool:
    free = _speed("keepstep, not deterministic", partial(running, *WORK, "train.deterministic=false"), SAVING_STEPS)
    return report("share of our speed that determinism takes", 1 - _ours() / free, 0.03)


def fp8() -> bool:
    narrow = _speed("keepstep in FP8", partial(running, *WORK, "precision=fp8"))
    return _lead("FP8 / our BF16", narrow, _ours(), 1.2)


def transformers() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        random_llama.save_settings(Path(folder), CONFIG.model)
        model = "model=transformers", "model.init=random", f"model.source={folder}", "data.tokenizer=bytes"
        ours = _speed("keepstep, model=transformers", partial(running, *model, *STEP))
    return _lead("model=transformers / compiled Trainer", ours, _compiled_trainer(), 1.1)


def mixture() -> bool:
    """A Qwen3-MoE of 1.6B parameters, of which a token uses 0.2B. One GPU holds all its experts."""
    settings = mixtures.SMALL | {"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 16}
    settings |= {"num_key_value_heads": 4, "num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 640}
    with mixtures.source(settings) as folder:
        per_sequence = "loss.balance_over=sequence"  # the Trainer too balances less than the whole batch
        ours = _speed("keepstep, a mixture", partial(running, *mixtures.overrides(folder), *STEP, per_sequence))
        theirs = _speed("Trainer, a mixture", _trainer("--gpu-micro-batch=4", "--compile", f"--mixture={folder}"))
    return _lead("a mixture / compiled Trainer", ours, theirs, 1.3)


def lora() -> bool:
    """Rank 16 on all linear layers of Llama 3 8B, with random weights."""
    with tempfile.TemporaryDirectory() as folder:
        random_llama.save(Path(folder), CONFIG_8B.model)
        model = "model=pretrained", f"model.source={folder}", "data.tokenizer=bytes", *STEP, "train.micro_batch=2"
        ours, quantized = (
            _speed(f"keepstep, {kind}", partial(running, *model, f"adapter={kind}"), 4) for kind in ("lora", "qlora")
        )
        liger = ["--liger"] if _has("liger_kernel", "liger-kernel") else []
        peft = _trainer("--gpu-micro-batch=1", f"--lora={folder}", *liger, config=CONFIG_8B)
        theirs = _speed("PEFT with Liger" if liger else "PEFT", peft, 4)
    is_ahead = _lead("LoRA / PEFT with Liger" if liger else "LoRA / PEFT", ours, theirs, 1.3)
    return _lead("QLoRA / our LoRA", quantized, ours, 0.85) and is_ahead


def saves() -> bool:
    """The steps are too few for the shared tier to come round."""
    without = _speed("keepstep without saves", partial(running, *WORK, *NO_SAVES), SAVING_STEPS)
    return report("share of our speed that the default checkpoints take", 1 - _ours() / without, 0.01)


if __name__ == "__main__":
    main(peers, killed, determinism, fp8, transformers, mixture, lora, saves)
