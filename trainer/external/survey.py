"""Surveys a model that is not our decoder, at launch, and refuses what it cannot do."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from keepstep.errors import UserError
from keepstep.trainer.config import Adapter, Config, Model, Precision
from keepstep.trainer.config.dims import FP8_WIDTH
from keepstep.trainer.config.resolved import Survey
from keepstep.trainer.external import building, experts, plan, routing, trial
from keepstep.trainer.external.adapter import why_only_merged
from keepstep.trainer.external.source import Source
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.model.stored import Stored

_QUERIES = ("q_proj.weight", "q_b_proj.weight")
_FUSED_QUERIES = ("qkv_proj.weight", "query_key_value.weight", "c_attn.weight", "in_proj_weight")


def take(config: Config) -> tuple[Survey, list[str]]:
    """Checks the model and runs its trial. Returns the survey, and the names of the trained parameters."""
    config = replace(config, resolved=replace(config.resolved, survey=None))  # an earlier launch may have left one
    module = building.module(config)
    _check_tensors(module)
    if config.model.custom:
        _check_that_constants_repeat(config, module)
    if config.model.is_pretrained:
        _check_source(config.model, config.resolved.source_folder, module)
    survey = trial.observe(config)
    bare = ExternalModel(module, Survey(), config.model, config.precision)
    if survey.unused:
        print(f"Note: text never reaches {', '.join(survey.unused[:4])}, which is therefore frozen.", file=sys.stderr)
    train = config.train
    if survey.experts and train.recompute != "none" and train.compiles(train.device != "cpu"):
        problem = "torch cannot compile a recomputed block whose router's logits transformers records"
        print(f"Warning: with train.recompute, this mixture's blocks are not compiled: {problem}.", file=sys.stderr)
    linears = _linears(bare, survey)
    _check_adapter(config.adapter, str(config.model.source), survey, bare, linears)
    if config.parallel.tp > 1:
        plan.check(bare, config.parallel.tp, str(config.model.source))
        by_inputs = [module.get_submodule(path) for path, style in plan.styles(bare).items() if style in plan.BY_INPUTS]
        config.adapter.check_parts([layer.weight.shape[1] for layer in by_inputs], config.parallel.tp)
    survey = replace(survey, narrow=_fp8_layers(config.precision, config.parallel.tp, bare, linears))

    model = building.wrapped(replace(config, resolved=replace(config.resolved, survey=survey)))
    if reason := why_only_merged(model):
        remedy = "Only `keepstep export --merge` will work, unless adapter.targets leaves that layer out."
        print(f"Note: {reason}. {remedy}", file=sys.stderr)
    trained = {name: weight.numel() for name, weight in model.weights().items() if weight.requires_grad}
    if not trained:
        raise trial.Unfit("none of its parameters requires a gradient")
    survey = replace(
        survey,
        parameters=sum(weight.numel() for weight in bare.parameters()),
        trained=sum(trained.values()),
        hidden=sum(trained.get(name, 0) for name in model.hidden_matrices()),
        active=_active_weights(bare, config.model.vocab, survey),
        attention_width=_attention_width(bare),
        idle_trained=_idle_weights([stack for stack in _expert_stacks(model) if stack.requires_grad], survey),
        in_experts=sum(stack.numel() for stack in _expert_stacks(bare)),
    )
    if not config.model.custom:
        survey = replace(survey, sizes=_decoder_sizes(bare, survey, config.model.vocab))
    if survey.has_standard_experts and config.adapter.kind == "none":
        survey = replace(survey, biases=routing.biases(module, experts.standard_modules(module)))
    unmoved = [name for name in routing.bias_names(module) if name not in survey.biases]
    if unmoved and config.adapter.kind == "none" and config.optim.router_bias_rate:
        problem = f"keepstep cannot see the load that {unmoved[0]} should follow"
        print(f"Warning: {problem}, so the routers' biases stay as they are.", file=sys.stderr)
    return survey, list(trained)


def _check_tensors(module: nn.Module) -> None:
    for name, weight in module.named_parameters():
        if not weight.ndim:
            raise trial.Unfit(f"its parameter {name} is a scalar, which cannot be sharded. Give it the shape (1,)")
        if weight.dtype != torch.float32:
            raise trial.Unfit(f"its parameter {name} is {weight.dtype}. Leave it in float32, and set precision")
    for name, buffer in module.named_buffers():
        if buffer.is_meta:
            raise trial.Unfit(f"its buffer {name} is made from a weight, and at a restart weights have no values yet")


def _check_that_constants_repeat(config: Config, module: nn.Module) -> None:
    """Checks that buffers and frozen weights are the same in every build, since checkpoints do not hold them."""
    has_frozen = not all(weight.requires_grad for weight in module.parameters())

    def constants() -> dict[str, torch.Tensor]:
        built = building.module(config, is_real=lambda _: has_frozen)
        frozen = {name: weight for name, weight in built.named_parameters() if not weight.requires_grad}
        return frozen | dict(built.named_buffers())

    first, second = constants(), constants()
    for name in (name for name in first if not torch.allclose(first[name], second[name], 0, 0, equal_nan=True)):
        raise trial.Unfit(f"its {name} differs each time that it is built. Draw it from torch's generator")


def _check_source(model: Model, folder: Path, module: nn.Module) -> None:
    tables = {name for name, weight in module.named_parameters() if weight.shape[0] == model.vocab}
    unplaced = Source(Stored(folder), module).check(grown=tables)
    if unplaced:
        problem = f"{type(module).__name__} has no place for {len(unplaced)} of the weights of {model.source}"
        print(f"Warning: {problem}, such as {unplaced[0]}. They are left out, also of the export.", file=sys.stderr)


def _linears(model: ExternalModel, survey: Survey) -> list[tuple[str, nn.Linear]]:
    layers = ((path.rpartition(".")[2], layer) for block in model.blocks for path, layer in block.named_modules())
    return [(name, layer) for name, layer in layers if name in survey.linears and type(layer) is nn.Linear]


def _check_adapter(
    adapter: Adapter, source: str, survey: Survey, model: ExternalModel, linears: list[tuple[str, nn.Linear]]
) -> None:
    if adapter.kind == "none":
        return
    if not linears:
        raise UserError(f"The blocks of {source} have no torch.nn.Linear to adapt. Try adapter=none.")
    adapter.check_fits([(name, layer.in_features) for name, layer in linears], survey.has_standard_experts)
    if _expert_stacks(model) and not adapter.adapts_experts:
        remedy = " 'adapter.targets=[all,experts]' adapts the experts too." if survey.has_standard_experts else ""
        print(f"Note: the experts and their routers stay frozen, and are never quantized.{remedy}", file=sys.stderr)


def _fp8_layers(precision: Precision, tp: int, model: ExternalModel, linears: list[tuple[str, nn.Linear]]) -> list[str]:
    """Like `dims.fp8_layers`, for an external model. Its width is taken to be its linear layers' commonest size."""
    if precision.kind != "fp8":
        return []
    widths = [size for _, layer in linears for size in layer.weight.shape]
    least = precision.min_width or min(max(widths, key=widths.count, default=0), FP8_WIDTH)
    unit = 16 * tp
    unfit = {name for name, layer in linears if any(size < least or size % unit for size in layer.weight.shape)}
    if _expert_stacks(model):
        print("Note: the experts stay in BF16.", file=sys.stderr)
    return [name for name in dict(linears) if name not in unfit]


def _expert_stacks(model: ExternalModel) -> list[nn.Parameter]:
    weights = model.weights()
    return [weights[name] for name in model.hidden_matrices() if weights[name].ndim == 3]


def _idle_weights(stacks: list[nn.Parameter], survey: Survey) -> int:
    """The number of weights in the experts that a token does not use."""
    used = survey.experts_per_token
    return sum(stack[0].numel() * max(0, len(stack) - used) for stack in stacks) if used else 0


def _active_weights(model: ExternalModel, vocab: int, survey: Survey) -> int:
    weights = model.weights()
    total = sum(weights[name].numel() for name in model.hidden_matrices())
    total -= _idle_weights(_expert_stacks(model), survey)
    heads = [weight.numel() for weight in weights.values() if weight.shape[0] == vocab]
    return total + max(heads, default=0)


def _decoder_sizes(model: ExternalModel, survey: Survey, vocab: int) -> dict[str, int]:
    """The sizes of a decoder with the same attention, and as many weights for each token. Empty if it has none."""
    text, layers = model.module.config.get_text_config(), len(model.blocks)
    if not (survey.attention_width and (heads := getattr(text, "num_attention_heads", 0))):
        return {}
    dim, head_size = text.hidden_size, survey.attention_width // (layers * heads)
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    outside_attention = (survey.active - vocab * dim) // layers - 2 * dim * head_size * (heads + kv_heads)
    sizes = {"dim": dim, "n_layers": layers, "n_heads": heads, "n_kv_heads": kv_heads, "head_size": head_size}
    return sizes | {"ffn_dim": max(1, outside_attention // (3 * dim))}


def _attention_width(model: ExternalModel) -> int:
    """The total width of the query projections, found by their usual names.

    For a fused QKV projection, the queries are assumed to have the model's width.
    """
    width = 0
    for name, weight in model.weights().items():
        if name.endswith(_QUERIES):
            width += weight.shape[0]
        elif name.endswith(_FUSED_QUERIES):
            width += min(weight.shape)
    return width
