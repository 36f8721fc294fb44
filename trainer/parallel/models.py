"""Builds a config's model without memory for its weights, and allocates that later. For every engine."""

import torch
from torch import nn

from keepstep.trainer.config import Config, Precision
from keepstep.trainer.data.batches import Batch
from keepstep.trainer.external import building
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.model import lora
from keepstep.trainer.model.decoder import Decoder
from keepstep.trainer.model.loss import HeadLoss, objective

LanguageModel = Decoder | ExternalModel


def build(config: Config, layers: range | None = None) -> LanguageModel:
    """Builds the model with its adapter and loss, on the meta device. `layers` selects one pipeline stage."""
    if config.model.is_external:
        return building.wrapped(config)
    with torch.device("meta"):
        model = Decoder(config.model, layers)
    lora.adapt(model, config)
    model.loss = HeadLoss(objective(config.loss))
    return model


def allocate(model: nn.Module, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Allocates the weights on `device`, uninitialized.

    Unlike `to_empty`, it keeps weights tied and buffers filled, and does not import the compiler.
    """
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in made:
                empty = torch.empty(old.shape, dtype=dtype or old.dtype, device=device)
                made[old] = nn.Parameter(empty, old.requires_grad)
            setattr(module, name, made[old])
    move_buffers(model, device)


def allocate_sharded(model: nn.Module, device: torch.device) -> None:
    """`allocate`, for a model under FSDP."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, values in buffers.items():
        model.get_buffer(name).copy_(values)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, buffer.to(device))


def seed_rounding(precision: Precision, step: int) -> None:
    """Seeds the GPU's generator from the step, so that NVFP4's stochastic rounding repeats after a restart."""
    if precision.kind == "nvfp4":
        torch.cuda.manual_seed(step)


def seed_dropout(batch: Batch) -> None:
    """Seeds torch's generator from the batch, so that an external model's dropout repeats after a restart."""
    if batch.seed is not None:
        torch.manual_seed(batch.seed)
