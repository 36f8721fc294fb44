"""Runs a model on a few tokens, on the CPU and in little memory, to see how it behaves.

Each weight is a view of one short vector of random numbers. Most tests run only the first few blocks.
"""

import inspect
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from keepstep.trainer.config import Config
from keepstep.trainer.config.resolved import Survey
from keepstep.trainer.external import attention as external_attention
from keepstep.trainer.external import building, experts
from keepstep.trainer.external.routing import Routing, balancing_loss
from keepstep.trainer.external.wrapper import blocks_of, call, final_logits, layer_list, logits_of
from keepstep.trainer.model import determinism
from keepstep.trainer.model.attention import Lengths

_TOKENS = 16
_MOST_PACKED_TOKENS = 2048
_ROWS = 61  # the trial computes only this many outputs of a linear layer, and repeats them to fill the rest
_PRODUCTS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__)
_BALANCE_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef")
_DEVICES = ("cpu", "cuda")
_ROUTERS = ("gate", "router")  # never adapted or cast to FP8: routers are small, and sensitive to rounding
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")


class Unfit(ValueError):
    """The model runs, but would not train as it should."""


def observe(config: Config) -> Survey:
    """The fields of a survey that only running the model can give."""
    trial = _Trial(config)
    with _FewRows():
        survey = Survey(attention=trial.attention, unused=trial.unused())
        trial.keep_first_blocks()
        trial.check_that_it_is_causal()
        trial.check_that_buffers_are_constant()
        survey = replace(survey, nondeterministic=trial.nondeterministic_operators())
        linears = trial.called_linears()
        survey = replace(survey, linears=list(linears), autocast_linears=[name for name in linears if linears[name]])
        if config.model.custom:
            return survey
        survey = replace(survey, isolates=trial.isolates())
        survey = trial.with_experts(trial.with_final_logits(survey))
        return trial.with_our_attention(survey, config.data.seq_len)


class _FewRows(TorchFunctionMode):
    """Computes only the first `_ROWS` outputs of a matmul with a weight, and repeats them.

    The trial's weights are strided views, which torch would otherwise copy at full size.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) > 1 and not kwargs:
            x, weight, *bias = args
            few = F.linear(x, weight[:_ROWS], *(None if values is None else values[:_ROWS] for values in bias))
            return few[..., torch.arange(len(weight)) % _ROWS]
        if function in _PRODUCTS and not kwargs and args[1].stride()[-2:] == (1, 1):
            x, weight = args
            return function(x, weight[..., :_ROWS])[..., torch.arange(weight.shape[-1]) % _ROWS]
        return function(*args, **kwargs or {})


class _Trial:
    def __init__(self, config: Config) -> None:
        self._is_custom, self._vocab = bool(config.model.custom), config.model.vocab
        self._generator = torch.Generator().manual_seed(0)
        self._tokens = torch.randint(self._vocab, (2, min(_TOKENS, config.data.seq_len)), generator=self._generator)
        self._tokens[0, 0] = self._vocab - 1  # the highest id exposes an embedding that was not resized
        half = max(1, min(_MOST_PACKED_TOKENS, config.data.seq_len) // 2)
        self._halves = torch.randint(self._vocab, (2, half), generator=self._generator)
        self._head_calls: list[tuple[Tensor, Tensor]] = []
        self.attention, options = None, {}
        if not self._is_custom:
            self._text = building.settings(config).get_text_config()
            options["experts_implementation"] = "eager"  # this one copies only the chosen experts' weights
            if getattr(self._text, "attn_logit_softcapping", None):  # torch's fused attention has no soft cap
                self.attention = options["attn_implementation"] = "eager"
        self._module = building.module(config, options=options).eval()
        self._give_values()
        self._head = None if self._is_custom else self._module.get_output_embeddings()
        if type(self._head) is nn.Linear:
            self._head.register_forward_hook(self._watch_head)

    def unused(self) -> list[str]:
        """Runs all blocks, and checks the logits' shape. Returns the outermost modules whose weights go unused."""
        blocks, called = blocks_of(self._module), set[nn.Module]()
        tokens = self._tokens if self._is_custom else self._tokens[:1, :2]  # each further token activates more experts
        for block in blocks:
            block.register_forward_pre_hook(lambda layer, _: called.add(layer))
        with _without_saved_tensors():
            logits = logits_of(call(self._module, self._is_custom, tokens))
        self._check_shape(tokens, logits)
        if len(called) < len(blocks):
            raise Unfit(f"a pass calls only {len(called)} of its {len(blocks)} blocks")
        if self._is_custom:  # a user's model may use other weights for other tokens, so none is declared unused
            return []
        used = _leaves(logits) | {weight for block in blocks for weight in block.parameters()}
        found: list[str] = []
        for path, layer in self._module.named_modules():
            weights = set(layer.parameters())
            if weights and not weights & used and not path.startswith(tuple(f"{outer}." for outer in found)):
                found.append(path)
        return found

    def keep_first_blocks(self) -> None:
        """Shortens a model of transformers to its first blocks, keeping at least one block of each kind."""
        if not self._is_custom and isinstance(layers := layer_list(self._module), nn.ModuleList):
            types = getattr(self._text, "layer_types", None) or [None] * len(layers)
            kinds = [(kind, *_structure(block)) for kind, block in zip(types, layers, strict=False)]
            del layers[max(2, 1 + max(map(kinds.index, kinds))) :]

    def check_that_it_is_causal(self) -> None:
        tokens, other = self._tokens, (self._tokens + 1) % self._vocab
        before = self._logits(tokens)
        if not _close(before, self._logits(tokens)):
            raise Unfit("it gives other logits each time, also in eval mode")
        for kept in (0, 1):
            mixed = torch.where(torch.arange(2)[:, None] == kept, tokens, other)
            if not _close(before[kept], self._logits(mixed)[kept]):
                raise Unfit("the sequences of a batch change each other's logits. Is batch_first=True missing?")
        # Future tokens may leak only within a patch of a few tokens, so the cuts include unaligned positions.
        for cut in (cut for cut in (1, 6, 8, 11) if cut < tokens.shape[1]):
            changed = torch.cat([tokens[:, :cut], other[:, cut:]], 1)
            if not _close(before[:, :cut], self._logits(changed)[:, :cut]):
                raise Unfit("its logits depend on later tokens, so it would learn to copy its targets")

    def check_that_buffers_are_constant(self) -> None:
        before = {name: buffer.clone() for name, buffer in self._module.named_buffers()}
        self._module.train()
        self._logits(self._tokens)
        self._module.eval()
        for name, buffer in self._module.named_buffers():
            if name in before and not torch.equal(buffer, before[name]):
                raise Unfit(f"its buffer {name} changes in training, and checkpoints hold only parameters")

    def nondeterministic_operators(self) -> list[str]:
        self._module.train()
        with _without_saved_tensors(), determinism.Watch() as watch:
            call(self._module, self._is_custom, self._tokens)
        self._module.eval()
        return list(watch.found)

    def called_linears(self) -> dict[str, bool]:
        """The names of the linear layers that are called, each with whether autocast is on at all its calls.

        Some models read a layer's weight without calling the layer. An adapter or an FP8 layer cannot replace such a
        layer.
        """
        called: dict[str, bool] = {}

        def note(name: str, *_: object) -> None:
            called[name] = called.get(name, True) and all(map(torch.is_autocast_enabled, _DEVICES))

        with ExitStack() as undo:
            for block in blocks_of(self._module):
                for path, layer in block.named_modules():
                    if type(layer) is nn.Linear and (name := path.rpartition(".")[2]) not in _ROUTERS:
                        undo.enter_context(layer.register_forward_pre_hook(partial(note, name)))
            for device in _DEVICES:  # autocast to fp32 changes no value, and shows where the model turns it off
                undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
                undo.callback(torch.set_autocast_enabled, device, False)
                torch.set_autocast_dtype(device, torch.float32)
                torch.set_autocast_enabled(device, True)
            self._logits(self._tokens)
        return called

    def isolates(self) -> bool:
        """Whether two samples packed into one sequence get the same logits as when run separately."""
        return all(self._packs_alike(samples, self._ends(samples)) for samples in (self._tokens, self._halves))

    def _packs_alike(self, samples: Tensor, apart: Tensor, **options: Any) -> bool:
        positions = torch.arange(samples.shape[1]).repeat(1, 2)
        try:
            packed = self._ends(samples.view(1, -1), positions, **options)
        except TypeError:  # the model takes no position_ids
            return False
        return _close(packed[0, -apart.shape[1] :], apart[1]) and bool(apart.isfinite().all())

    def _ends(self, tokens: Tensor, positions: Tensor | None = None, **options: Any) -> Tensor:
        """The logits of each sequence's last tokens. The logits of all tokens might not fit in memory."""
        if "logits_to_keep" in inspect.signature(self._module.forward).parameters:
            options["logits_to_keep"] = _TOKENS
        return self._logits(tokens, positions, **options)[:, -_TOKENS:]

    def with_final_logits(self, survey: Survey) -> Survey:
        """Adds `logit_scale` and `logit_cap` to the survey, if nothing else follows a linear head with no bias."""
        self._head_calls.clear()
        logits = self._logits(self._tokens)
        if len(self._head_calls) != 1 or self._head is None or self._head.bias is not None:
            return survey
        ((hidden, output),) = self._head_calls
        if hidden.shape[:-1] != self._tokens.shape or output.shape != logits.shape:
            return survey
        cap = getattr(self._text, "final_logit_softcapping", None)
        uncapped = cap * torch.atanh(logits.double() / cap) if cap else logits.double()
        scale = float(f"{(uncapped / output).nanmedian():.7g}")
        found = replace(survey, logit_scale=1.0 if abs(scale - 1) < 1e-6 else scale, logit_cap=cap)
        return found if scale > 0 and _close(final_logits(found, output), logits, 1e-6) else survey

    def with_experts(self, survey: Survey) -> Survey:
        per_token = next((getattr(self._text, key) for key in _EXPERTS_PER_TOKEN if getattr(self._text, key, 0)), 0)
        if not isinstance(per_token, int) or not per_token:
            return survey
        standard, calls = list(experts.standard_modules(self._module).values()), list[nn.Module]()
        for layer in standard:
            layer.register_forward_pre_hook(lambda layer, _: calls.append(layer))
        try:
            with torch.no_grad():
                outputs = call(self._module, False, self._tokens, routes=True)
        except IndexError:  # from transformers' balancing loss, if no layer has a router, as in a dense Jamba
            if standard:
                raise
            return survey
        logits = list(getattr(outputs, "router_logits", None) or ())
        if any(each.numel() != self._tokens.numel() * each.shape[-1] for each in logits):
            logits = []
        survey = replace(survey, experts_per_token=per_token, experts=logits[0].shape[-1] if logits else 0)
        counts = {layer.num_experts for layer in standard}
        if len(counts) == 1 and calls == standard and all(map(experts.has_only_stacks, standard)):
            survey = replace(survey, experts=counts.pop(), has_standard_experts=True)
        if getattr(outputs, "aux_loss", None) is None:
            return survey
        return replace(survey, balance_weight=self._balance_weight(outputs.aux_loss, logits, per_token))

    def _balance_weight(self, their_loss: Tensor | int, logits: list[Tensor], per_token: int) -> float:
        """Refuses a balancing loss other than the one that we compute over the whole batch."""
        key = next((key for key in _BALANCE_WEIGHTS if hasattr(self._text, key)), None)
        if key is None:
            raise Unfit("it has a balancing loss, and no router_aux_loss_coef to weigh it by")
        if not (getattr(self._text, key) and their_loss):
            return 0.0
        if logits:
            members = torch.ones(1, self._tokens.numel())
            routing = Routing([], [each.flatten(0, -2) for each in logits], members, members.sum(1))
            ours = balancing_loss(routing.counts(per_token), routing.probabilities(), per_token)
            if _close(ours, torch.as_tensor(their_loss)):
                return float(getattr(self._text, key))
        raise Unfit(f"its balancing loss is not transformers' usual one. Set {key} to 0 in its config.json")

    def with_our_attention(self, survey: Survey, length: int) -> Survey:
        """Adds the number and size of the heads to the survey, if our attention reproduces the model's logits.

        The trial's model is left with its attention replaced.
        """
        if not (survey.isolates and getattr(self._module, "_supports_attention_backend", False)) or survey.attention:
            return survey
        own = self._ends(self._halves)
        try:
            self._module.train()
            shape = external_attention.plain_shape(self._module, length, partial(self._ends, self._halves))
            self._module.eval()
            external_attention.install(self._module)
            is_alike = self._packs_alike(self._halves, own, isolation=Lengths([self._halves.shape[1]] * 2))
        except Exception:  # the model needs its own mask, or fails on ours in some other way
            return survey
        if not (shape and is_alike):
            return survey
        return replace(survey, heads=shape[0], head_size=shape[1])

    @torch.no_grad()
    def _logits(self, tokens: Tensor, positions: Tensor | None = None, **options: Any) -> Tensor:
        return logits_of(call(self._module, self._is_custom, tokens, positions, **options))

    def _give_values(self) -> None:
        made: dict[nn.Parameter, nn.Parameter] = {}
        for layer in self._module.modules():
            for name, old in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                if old not in made:
                    values = torch.randn(sum(old.shape) + 1, generator=self._generator)
                    values = values / old.shape[-1] ** 0.5 if old.ndim > 1 else 1 + values / 10
                    made[old] = nn.Parameter(values.as_strided(old.shape, [1] * old.ndim))
                setattr(layer, name, made[old])

    def _check_shape(self, tokens: Tensor, logits: Any) -> None:
        if not isinstance(logits, Tensor):
            raise Unfit(f"it returns a {type(logits).__name__}, and must return only the logits")
        # The embedding may have padding rows.
        width = self._vocab if self._is_custom else min(self._vocab, logits.shape[-1])
        if logits.shape != (wanted := (*tokens.shape, width)):
            problem = f"for tokens of the shape {wanted[:2]} its logits have {tuple(logits.shape)}, and not {wanted}"
            raise Unfit(f"{problem}. The last size is model.vocab_size")

    def _watch_head(self, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        self._head_calls.append((args[0], 5 * output))  # scaled up so that a soft cap has a visible effect
        return 5 * output


def _structure(block: nn.Module) -> list[object]:
    return [*dict(block.named_parameters()), *dict(block.named_buffers()), *map(type, block.modules())]


def _without_saved_tensors() -> torch.autograd.graph.saved_tensors_hooks:
    """A context in which autograd builds its graph, but saves no tensors for the backward pass."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: torch.empty(0), lambda kept: kept)


def _close(a: Tensor, b: Tensor, tolerance: float = 1e-4) -> bool:
    largest = float(a.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(a.float(), b.float(), rtol=0, atol=tolerance * largest, equal_nan=True)


def _leaves(output: Tensor) -> set[Tensor]:
    """The weights that a backward pass would reach."""
    seen: set[Any] = set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
