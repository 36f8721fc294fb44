"""The steps of an export, which are the same for every kind of model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from keepstep.checkpoint import manifest
from keepstep.checkpoint.export import drafting, refuse_used
from keepstep.checkpoint.reader import Reader
from keepstep.errors import UserError
from keepstep.launch.records import configs
from keepstep.run.folder import RunFolder
from keepstep.trainer import initial_weights
from keepstep.trainer.config import Config
from keepstep.trainer.export import peft, tokenizer
from keepstep.trainer.export.check import compare_logits
from keepstep.trainer.export.decoder import DecoderExporter
from keepstep.trainer.export.external import ExternalExporter
from keepstep.trainer.export.weights import Weights
from keepstep.trainer.model import hf_import


def export(
    run: RunFolder,
    checkpoint: Path,
    out: Path,
    dtype: str,
    merge: bool = False,
    earlier: Sequence[Path] = (),
    check: bool = True,
) -> None:
    """Exports `checkpoint` to the folder `out`.

    With `earlier` checkpoints, it writes the mean of all of them, in memory that does not grow with their number. With
    `check`, nothing is written unless the export gives the same logits as the run's code.
    """
    config = configs.read_as(Config, run)
    is_adapter = config.adapter.kind != "none" and not merge
    check = check and not config.model.custom  # transformers cannot load a user's own model
    torch_dtype = getattr(torch, dtype)
    refuse_used(out)
    if is_adapter and earlier:
        raise UserError("The mean of several adapters' factors is not the mean of their updates. Add --merge.")
    listings = {folder: manifest.read(folder) for folder in (*earlier, checkpoint)}
    checkpoints = [Reader.of_folder(folder, listing) for folder, listing in listings.items()]
    if check:
        hf_import.quietly()

    exporter: ExternalExporter | DecoderExporter
    if survey := config.resolved.survey:
        biases = min((survey.biases_in(listing.loop) for listing in listings.values()), key=len)
        exporter = ExternalExporter(run, config, biases)
    else:
        exporter = DecoderExporter(run, config)
    read_base = partial(initial_weights.read, config)
    weights = Weights(checkpoints, config.adapter, exporter.trained, exporter.quantized, read_base, torch_dtype)
    if isinstance(exporter, ExternalExporter):
        weights = replace(weights, transposed=exporter.transposed)
    with drafting(out) as draft:
        if is_adapter:
            # The adapter is checked in fp32, so that rounding cannot hide a bug. PEFT applies QLoRA's adapter to the
            # unquantized base model, so the check does the same.
            weights = replace(weights, dtype=torch.float32, quantized=())
            exporter.write_adapter(draft, weights.read(exporter.trained))
        else:
            exporter.write_model(draft, weights)
        tokenizer.export(run.tokenizer, draft, config.model, config.resolved.source_folder, is_adapter)
        if check:
            compare_logits(config, draft, partial(exporter.logits, weights))
        if is_adapter:
            peft.cast(draft, torch_dtype)
