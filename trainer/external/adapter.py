"""LoRA and QLoRA for a model of transformers."""

import torch
from torch import Tensor, nn

from keepstep.trainer.config import Adapter, Config
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.model import lora

_MAMBAS = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")


class Adapted(lora.Adapted):
    """A LoRA layer whose dropout uses torch's generator, as the external model's own dropout does."""

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        return super().forward(x, noise)

    def dropout_mask(self, x: Tensor, noise: Tensor | None) -> Tensor | None:
        if not (self.training and self.dropout):
            return None
        return torch.rand(*x.shape[:-1], self.in_features, device=x.device) >= self.dropout


def adapt(model: ExternalModel, linears: list[str], config: Config) -> None:
    """Freezes the model and adds the adapter. `linears` names the layers that may be replaced."""
    adapter = config.adapter
    if adapter.kind != "none":
        lora.freeze(model, config.precision, but=whole_tables(model, adapter).values())
        lora.replace_linears(model.blocks, linears, config, Adapted)
    for layer in model.experts if adapter.adapts_experts else ():
        layer.adapt(adapter)


def whole_tables(model: ExternalModel, adapter: Adapter) -> dict[str, nn.Module]:
    """The tables (embedding and head) that train in full, by module path. Tied tables train together."""
    if not adapter.modules_to_save:
        return {}
    tables = {"embed_tokens": model.embedding, "lm_head": model.module.get_output_embeddings()}
    trained = {tables[name].weight for name in adapter.modules_to_save}
    chosen = [table for table in tables.values() if table.weight in trained]
    return {path: layer for path, layer in model.module.named_modules() if layer in chosen}


def why_only_merged(model: ExternalModel) -> str | None:
    """Why PEFT would refuse this model's adapter, so that only a merged export works. None if PEFT accepts it."""
    adapts_output = any(name.endswith(".out_proj.lora_A") for name in model.weights())
    if adapts_output and (kind := model.module.config.model_type) in _MAMBAS:
        return f"PEFT refuses an adapter on the out_proj of a {kind}"
    return None
