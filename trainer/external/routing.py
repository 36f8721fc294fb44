"""What a mixture's routers did in a forward pass, and the balancing loss of the Switch Transformer that follows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_BIASES = ("e_score_correction_bias", "expert_bias")


class Routing(NamedTuple):
    """A *place* is a token as the blocks see it, which may be padding."""

    chosen: list[Tensor]  # for each layer: (places, experts per token)
    logits: list[Tensor]  # for each layer: (places, experts). Empty if the model has no balancing loss.
    members: Tensor  # (sequences, places): 1 where the place holds a token of that sequence, and else 0
    trained: Tensor  # the number of trained tokens in each sequence

    def loads(self, experts: int) -> Tensor:
        """How many tokens each layer has sent to each expert."""
        is_token = self.members.sum(0)
        return torch.stack([is_token @ _one_hot(chosen, experts) for chosen in self.chosen]).long()

    def counts(self, per_token: int) -> Tensor:
        """How often each sequence has each expert among its highest logits, over all layers."""
        highest = (_one_hot(logits.topk(per_token).indices, logits.shape[1]) for logits in self.logits)
        return (self.members @ sum(highest)).long()

    def probabilities(self) -> Tensor:
        """Each sequence's sum of the routers' probabilities for each expert, over all layers."""
        return self.members @ sum(logits.float().softmax(-1) for logits in self.logits)


def balancing_loss(counts: Tensor, probabilities: Tensor, per_token: int) -> Tensor:
    """The loss as transformers defines it, from sums over the tokens of all layers. The last dimension is the experts.

    It is linear in the `probabilities`, so the losses of a batch's parts add up if each gets the whole's `counts`.
    """
    tokens = (counts.sum(-1, keepdim=True) / per_token).clamp(min=1)
    return counts.shape[-1] * (counts / tokens * probabilities / tokens).sum(-1)


def turn_biases_into_buffers(model: nn.Module) -> None:
    """Some models hold a router's bias as a frozen parameter, which FSDP would shard and round to BF16."""
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if name in _BIASES and not weight.requires_grad:
                delattr(layer, name)
                layer.register_buffer(name, torch.zeros(weight.shape))


def biases(model: nn.Module, experts: dict[str, Any]) -> dict[str, int]:
    """The names of the routers' biases, each with the index in `experts` of the layer whose choices it shifts."""
    found = {}
    for index, (path, layer) in enumerate(experts.items()):
        parent = path.rpartition(".")[0]
        for name, buffer in model.get_submodule(parent).named_buffers(parent):
            if name.endswith(_BIASES) and buffer.numel() == layer.num_experts:
                found[name] = index
    return found


def bias_names(model: nn.Module) -> list[str]:
    """The names of all routers' biases, also of those that `biases` cannot pair with experts."""
    return [name for name, _ in model.named_buffers() if name.endswith(_BIASES)]


def _one_hot(chosen: Tensor, experts: int) -> Tensor:
    return torch.zeros(len(chosen), experts, device=chosen.device).scatter_(1, chosen, 1)
