"""Compares the logits that transformers or PEFT gets from an export with those of the model as it has trained."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from keepstep.errors import RunError
from keepstep.trainer.config import Config
from keepstep.trainer.export import peft
from keepstep.utils.units import show_size

_TOKENS = 256
_TOLERANCE = 2e-4  # relative to the largest logit; observed fp32 rounding stays below a tenth of this
_BYTES_PER_PARAMETER = 8  # fp32, and as much again while transformers converts the file's tensors


@torch.no_grad()
def compare_logits(config: Config, folder: Path, our_logits: Callable[[Tensor], Tensor]) -> None:
    """Raises RunError if the export's logits differ from ours. Only one of the models is in memory at a time."""
    if (needed := _BYTES_PER_PARAMETER * config.parameters) > psutil.virtual_memory().available:
        print(f"Note: the export's logits are not checked, since that takes {show_size(needed)}.", file=sys.stderr)
        return
    model, vocab = _load(config, folder)
    tokens = torch.randint(vocab, (1, min(_TOKENS, config.data.seq_len)), generator=torch.Generator().manual_seed(0))
    theirs = model(tokens, use_cache=False).logits[..., :vocab]
    del model
    ours = our_logits(tokens)[..., :vocab]
    gap, largest = float((ours - theirs).abs().max()), float(ours.abs().max())
    if not gap <= _TOLERANCE * largest:
        sizes = f"by up to {gap:.3g}, where the largest logit is {largest:.3g}"
        raise mismatch(f"the export gives logits that differ from the run's {sizes}")


def _load(config: Config, folder: Path) -> tuple[Any, int]:
    """The exported model, and the size of its vocabulary. For an adapter, that is without the added tokens."""
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    is_adapter = (folder / peft.WEIGHTS_FILE).exists()
    options: dict[str, Any] = {"attn_implementation": "eager"} if config.model.is_external else {}
    model = AutoModelForCausalLM.from_pretrained(
        str(config.resolved.weights) if is_adapter else folder,
        dtype=torch.float32,
        trust_remote_code=config.model.trust_remote_code,
        use_kernels=False,  # if a GPU is visible, transformers would download code from the Hub
        **options,
    )
    vocab = model.config.get_text_config().vocab_size
    if not is_adapter:
        return model, vocab
    from peft import PeftModel

    if config.model.vocab > vocab:
        model.resize_token_embeddings(config.model.vocab, mean_resizing=False)
    try:
        return PeftModel.from_pretrained(model, folder, torch_device="cpu"), vocab
    except (ValueError, RuntimeError) as error:
        raise RunError(f"Nothing was exported: PEFT does not load the adapter. Try --merge. It says: {error}") from None


def mismatch(problem: str) -> RunError:
    return RunError(
        f"Nothing was exported: {problem}. Has the decoder in the run's code been edited? "
        "--no-check writes the weights anyway, for code of your own to load."
    )
