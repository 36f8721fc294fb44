"""Wraps any module that maps tokens to logits in the interface of our decoder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from keepstep.trainer.config import Model, Precision
from keepstep.trainer.config.resolved import Survey
from keepstep.trainer.external import attention as external_attention
from keepstep.trainer.external import norms
from keepstep.trainer.external.experts import Experts, standard_modules
from keepstep.trainer.external.routing import Routing
from keepstep.trainer.model import attention, lora
from keepstep.trainer.model.attention_kernel import Kernel
from keepstep.trainer.model.loss import IGNORE, HeadLoss, TokenLosses, logits_at, token_losses


class ExternalModel(nn.Module):
    first = last = True  # an external model is never split into pipeline stages

    def __init__(
        self, module: Any, survey: Survey, model: Model, precision: Precision, training_loss: TokenLosses = token_losses
    ) -> None:
        super().__init__()
        self.module = module
        self.blocks = blocks_of(module)
        self._survey = survey
        self._is_custom, self._vocab = bool(model.custom), model.vocab
        self._is_half = precision.kind != "fp32"
        self.unpacks = not survey.isolates  # if true, each packed sample is run as a separate sequence
        self.loss = HeadLoss(training_loss)
        self._head_inputs: list[Tensor] = []
        if survey.logit_scale is not None:
            module.get_output_embeddings().forward = self._in_place_of_the_head
            self.loss.wrap(lambda losses_of: partial(_with_final_logits, survey, losses_of))
        self.logits_at: Callable[[Tensor, Tensor | None, Tensor], Tensor] = logits_at
        self.sequence_losses: list[Tensor] | None = None  # as in `Decoder`
        self.on_hidden: Callable[[Tensor, Tensor | None], None] | None = None
        self.experts = list(map(Experts, standard_modules(module).values())) if survey.has_standard_experts else []
        # For a mixture: called in each training pass. It returns what to add to the summed loss.
        self.on_routing: Callable[[Routing], Tensor] | None = None
        self._only_routes = False
        self.compiled = False
        self.attention_kernel: Kernel = "sdpa"
        self._gives_all_gradients = False
        if survey.heads:
            external_attention.install(module)
        if not self._is_custom:
            norms.install(module)

    @property
    def embedding(self) -> nn.Module:
        return cast(nn.Module, self.module.get_input_embeddings())

    @property
    def head(self) -> Tensor | None:
        """The output head's weight, or None if the module computes the logits by itself."""
        return None if self._survey.logit_scale is None else self.module.get_output_embeddings().weight

    def weights(self) -> dict[str, nn.Parameter]:
        """The parameters, by their names in a checkpoint, which are the wrapped module's own names."""
        return dict(self.module.named_parameters())

    def block_weights(self) -> set[nn.Parameter]:
        return {weight for block in self.blocks for weight in block.parameters()}

    def used_outside_their_modules(self) -> list[Tensor]:
        in_blocks = self.block_weights()
        return [weight for weight in self.parameters() if weight not in in_blocks]

    def hidden_matrices(self) -> set[str]:
        """The blocks' matrices and stacks of experts."""
        tables = {layer.weight for layer in self.modules() if isinstance(layer, nn.Embedding)}
        if self.blocks == [self.module]:
            tables |= {weight for weight in self.parameters() if weight.shape[0] == self._vocab}
        candidates = self.block_weights() - tables
        return {
            name
            for name, weight in self.weights().items()
            if weight in candidates and "bias" not in name.rpartition(".")[2]
            if weight.ndim == 2 or (weight.ndim == 3 and "expert" in name)
        }

    def matmul_weights(self) -> list[nn.Parameter]:
        """The blocks' weights that autocast would cast wherever they are used."""
        found: dict[nn.Parameter, None] = {}
        for block in self.blocks:
            for path, layer in block.named_modules():
                is_linear = isinstance(layer, nn.Linear | lora.Adapted)
                if is_linear and path.rpartition(".")[2] in self._survey.autocast_linears:
                    found |= dict.fromkeys(weight for weight in layer.parameters() if weight.ndim == 2)
        found |= dict.fromkeys(getattr(layer.module, name) for layer in self.experts for name in layer.projections)
        tables = {layer.weight for layer in self.modules() if isinstance(layer, nn.Embedding)}
        return [weight for weight in found if weight not in tables and weight is not self.head]

    def give_all_weights_gradients(self) -> None:
        """Makes every trained weight get a gradient in each backward pass, even if it is zero.

        Otherwise ranks could reduce different sets of gradients, as when an expert gets no token on one rank.
        """
        self._gives_all_gradients = True
        grouped = {part for layer in self.experts for part in layer.module.modules()}  # these always get one
        for block in self.blocks:
            layers = [layer for layer in block.modules() if layer not in grouped]
            block.forward = partial(_depending_on_all_weights, layers, block.forward)

    @contextmanager
    def only_routing(self) -> Iterator[None]:
        """Within it, an evaluation pass calls `on_routing` too, and computes no loss."""
        self._only_routes = True
        yield
        self._only_routes = False

    def forward(
        self, x: Tensor, targets: Tensor, positions: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """Returns the summed loss. `positions` start from 0 again at each sample of a packed sequence."""
        if self.module.training != torch.is_grad_enabled():
            self.module.train(torch.is_grad_enabled())
        on_routing = self.on_routing if torch.is_grad_enabled() or self._only_routes else None
        needs_logits = bool(on_routing and (self._survey.balance_weight or not self.experts))
        rows, places = x, None
        if positions is not None and self.unpacks:
            places = (positions.flatten() == 0).cumsum(0).view_as(x) - 1, positions
            rows = x.new_zeros(int(places[0].max()) + 1, int(positions.max()) + 1).index_put_(places, x)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self._is_half):
            hidden, head, outputs = self._run(rows, None if places else positions, needs_logits)
            loss = self._loss(hidden[places] if places else hidden, head, targets)
        if on_routing:
            members = _members(targets, positions is not None, places, rows.shape)
            with torch.autocast(x.device.type, enabled=False):  # an engine's own would round the counts
                loss = loss + on_routing(self._routing(outputs, members, targets))
        return _depending_on(self.used_outside_their_modules(), loss) if self._gives_all_gradients else loss

    def _run(self, tokens: Tensor, positions: Tensor | None, routes: bool) -> tuple[Tensor, Tensor | None, Any]:
        """Runs the module, and returns (the head's input, the head's weight, the module's outputs).

        If the module computes the logits by itself, the first two are the logits and None.
        """
        outputs = call(self.module, self._is_custom, tokens, positions, routes, **self._isolation(tokens, positions))
        if self._survey.logit_scale is None:
            return logits_of(outputs), None, outputs
        return self._head_inputs.pop(), self.head, outputs

    def _loss(self, hidden: Tensor, head: Tensor | None, targets: Tensor) -> Tensor:
        if self._only_routes:
            return torch.zeros((), device=hidden.device)
        if self.on_hidden:
            self.on_hidden(hidden, head)
        if head is None:
            return self.loss.of_logits(hidden, targets, self.sequence_losses)
        return self.loss(hidden, head, targets, self.sequence_losses)

    def _isolation(self, tokens: Tensor, positions: Tensor | None) -> dict[str, Any]:
        """The `isolation` keyword argument, if the module uses our attention."""
        if not self._survey.heads:
            return {}
        if positions is None:
            return {"isolation": attention.causal(self.attention_kernel, tokens.shape[1], tokens.device)}
        return {"isolation": attention.isolate(positions, self._survey.head_size, self.compiled)}

    def _in_place_of_the_head(self, hidden: Tensor) -> Tensor:
        self._head_inputs.append(hidden)
        return hidden.new_zeros(len(hidden), 1, self._vocab)

    def _routing(self, outputs: Any, members: Tensor, targets: Tensor) -> Routing:
        logits = [each.flatten(0, -2) for each in getattr(outputs, "router_logits", None) or ()]
        chosen = [layer.chosen for layer in self.experts]
        chosen = chosen or [each.topk(self._survey.experts_per_token).indices for each in logits]
        return Routing(chosen, logits if self._survey.balance_weight else [], members, (targets != IGNORE).sum(1))


def _members(targets: Tensor, is_packed: bool, places: tuple[Tensor, Tensor] | None, shape: torch.Size) -> Tensor:
    """`Routing.members`. If samples are unpacked into rows of that `shape`, `places` says where each token has gone."""
    is_token = (targets != IGNORE).flip(1).cumsum(1).flip(1) > 0  # padding follows the last target
    if is_packed:  # the last sample's last token has no target
        is_token = is_token | F.pad(is_token[:, :-1], (1, 0))
    numbers = torch.arange(1, len(targets) + 1, device=targets.device)[:, None]
    sequence_of = numbers * is_token
    if places:
        sequence_of = sequence_of.new_zeros(shape).index_put_(places, sequence_of)
    return (sequence_of.flatten() == numbers).float()


def call(
    module: Any, is_custom: bool, tokens: Tensor, positions: Tensor | None = None, routes: bool = False, **options: Any
) -> Any:
    if is_custom:
        return module(tokens)
    if positions is not None:
        options["position_ids"] = positions
    if routes or getattr(module.config, "output_router_logits", False):
        options["output_router_logits"] = routes
    return module(input_ids=tokens, use_cache=False, return_dict=True, **options)


def logits_of(outputs: Any) -> Tensor:
    return cast(Tensor, getattr(outputs, "logits", outputs))


def final_logits(survey: Survey, logits: Tensor) -> Tensor:
    """Applies the model's scale and soft cap to its head's output."""
    if survey.logit_scale not in (None, 1):
        logits = logits * survey.logit_scale
    return survey.logit_cap * F.tanh(logits.float() / survey.logit_cap) if survey.logit_cap else logits


def _with_final_logits(survey: Survey, losses_of: TokenLosses, logits: Tensor, targets: Tensor) -> Tensor:
    return losses_of(final_logits(survey, logits), targets)


def layer_list(module: Any) -> nn.Module | None:
    """Finds the container of the blocks: the largest one whose members share no weight with any other module."""
    uses = [weight for _, weight in module.named_parameters(remove_duplicate=False)]

    def holds_blocks(container: nn.Module) -> bool:
        if container is module or not isinstance(container, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            return False
        members, inside = list(container.children()), set(container.parameters())
        if not members or not all(map(_can_be_a_block, members)):
            return False
        in_members = sum(len(list(member.parameters())) for member in members)
        return in_members == len(inside) == sum(weight in inside for weight in uses)

    text_part = module.get_decoder() if hasattr(module, "get_decoder") else module  # leaves out any vision tower
    containers = filter(holds_blocks, text_part.modules())
    largest: nn.Module | None = max(
        containers, key=lambda container: sum(weight.numel() for weight in container.parameters()), default=None
    )
    return largest


def _can_be_a_block(layer: nn.Module) -> bool:
    is_callable = not isinstance(layer, nn.ModuleList | nn.ModuleDict)
    return is_callable and bool(list(layer.children())) and bool(list(layer.parameters()))


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The units that are sharded, recomputed and compiled. A module with no list of layers is a single block."""
    layers = layer_list(module)
    return [module] if layers is None else list(layers.children())


def first_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    return next(leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))


def _depending_on_all_weights(layers: list[nn.Module], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = forward(*args, **kwargs)
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    if isinstance(result, Tensor):
        return _depending_on(weights, result)
    first = first_tensor(result)
    return pytree.tree_map(lambda leaf: _depending_on(weights, leaf) if leaf is first else leaf, result)


def _depending_on(weights: Iterable[Tensor], x: Tensor) -> Tensor:
    trained = [weight for weight in weights if weight.requires_grad] if torch.is_grad_enabled() else []
    return _ZeroGradients.apply(x, *trained) if trained else x  # type: ignore[no-untyped-call]


class _ZeroGradients(torch.autograd.Function):
    """Passes `x` on, and adds zero to the weights' gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.zeros = [
            weight.new_zeros(()).expand(weight.shape) if type(weight) is nn.Parameter else None for weight in weights
        ]
        return x.clone()  # the model may modify the result in place

    @staticmethod
    def backward(ctx: Any, x_grad: Tensor) -> tuple[Tensor | None, ...]:
        return x_grad, *ctx.zeros
