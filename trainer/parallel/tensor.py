"""Tensor parallelism on DTensor.

Between layers, each rank holds a slice of the sequence. The logits are sharded over the vocabulary.
"""

from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor import parallel as styles

from keepstep.checkpoint.boxes import row_share
from keepstep.trainer.model import lora
from keepstep.trainer.model.decoder import Decoder
from keepstep.trainer.model.loss import HeadLoss, TrainedHead
from keepstep.trainer.parallel import tensor_adapter
from keepstep.trainer.parallel.tensor_adapter import FEATURES

_SEQUENCE = Shard(1)


def split(model: Decoder, mesh: DeviceMesh) -> list[str]:
    """Returns the names of replicated weights whose gradients must be summed over the group."""
    table = styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=_SEQUENCE)
    gathered = styles.PrepareModuleInput(input_layouts=(_SEQUENCE, None), desired_input_layouts=(Replicate(), None))
    plan: dict[str, styles.ParallelStyle] = {
        "embed_tokens": table,
        "embed_positions": table,
        "lm_head": styles.ColwiseParallel(),
        **dict.fromkeys(("norm", "input_layernorm", "post_attention_layernorm"), styles.SequenceParallel()),
        # Dimension 2 is the heads.
        **dict.fromkeys(("q_norm", "k_norm"), styles.SequenceParallel(sequence_dim=2, use_local_output=True)),
        **dict.fromkeys(("self_attn", "mlp"), gathered),
    }
    for name, layer in model.shape.linears.items():
        plan[name] = styles.RowwiseParallel(output_layouts=_SEQUENCE) if layer.split else styles.ColwiseParallel()
    trains = {name: weight.requires_grad for name, weight in model.weights().items()}
    for path, module in list(model.named_modules()):
        if isinstance(module, lora.Adapted) and model.shape.linears[path.rpartition(".")[2]].split:
            tensor_adapter.split(module, mesh, by_inputs=True, given=FEATURES, wanted=_SEQUENCE)
        elif isinstance(module, lora.Adapted):
            tensor_adapter.split(module, mesh, by_inputs=False, given=Replicate(), wanted=FEATURES)
        elif isinstance(module, lora.TokenRows):
            _split_rows(module, mesh, model.shape.vocab)
        elif style := plan.get(path.rpartition(".")[2]):
            styles.parallelize_module(module, mesh, style, src_data_rank=None)
            if style is table:  # a compiled block would pass no gradient back to an async reduction
                module.register_forward_hook(lambda _, __, out: out.clone())
    for name, weight in model.weights().items():  # SequenceParallel unfreezes the norms
        weight.requires_grad_(trains[name])
    model.logits_at = partial(_logits_at, mesh)
    loss, vocab = cast(HeadLoss, model.loss), model.shape.vocab
    first = row_share((vocab,), mesh.get_local_rank(), mesh.size()).offset[0]
    statistics = partial(_statistics, mesh.get_group(), first)
    loss.wrap(lambda losses_of: partial(losses_of, statistics=statistics))  # type: ignore[call-arg]
    model.loss = partial(_loss, mesh, loss)
    return [name for name in model.weights() if name.endswith("_rows.delta")]


def _split_rows(rows: lora.TokenRows, mesh: DeviceMesh, vocab: int) -> None:
    """Each rank changes the embeddings of its slice of the sequence, and its own rows of the head."""
    box, change = row_share((vocab,), mesh.get_local_rank(), mesh.size()), rows.forward
    rows.keep_own(range(box.offset[0], box.end[0]))

    def forward(values: Any, ids: Tensor | None = None) -> Tensor:
        if ids is not None:
            return change(values, ids.chunk(mesh.size(), 1)[mesh.get_local_rank()])
        changed = change(values.to_local())
        return DTensor.from_local(changed, mesh, values.placements, shape=values.shape, stride=values.stride())

    rows.forward = forward  # type: ignore[method-assign]


def _loss(
    mesh: DeviceMesh,
    loss: HeadLoss,
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    by_sequence: list[Tensor] | None = None,
    trained: TrainedHead | None = None,
) -> Tensor:
    """The vocabulary-parallel loss. All ranks of the tensor group get the same value."""
    whole = cast(DTensor, hidden).redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    width = -(-len(head) // mesh.size())
    return loss(whole, cast(DTensor, head).to_local(), targets, by_sequence, width, trained)


def _logits_at(mesh: DeviceMesh, hidden: Tensor, head: Tensor | None, places: Tensor) -> Tensor:
    """`loss.logits_at`, over the whole vocabulary on each rank."""
    assert head is not None
    picked = cast(DTensor, hidden).full_tensor()[torch.arange(len(places)), places]
    return cast(DTensor, F.linear(DTensor.from_local(picked, mesh, [Replicate()]), head)).full_tensor()


def _statistics(group: dist.ProcessGroup, first: int, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """`softmax_statistics` for a shard of the vocabulary, from id `first`. Ranks exchange three numbers a token."""
    wanted = targets[:, None] - first
    picked = wanted.clamp(0, logits.shape[1] - 1)
    peak = logits.detach().amax(1, keepdim=True).float()
    dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    own = torch.cat([logits.gather(1, picked) * (picked == wanted), (logits - peak).exp_().sum(1, keepdim=True)], 1)
    target_logit, denominator = _SumOverRanks.apply(own, group).unbind(1)  # type: ignore[no-untyped-call]
    return denominator.log() - (target_logit - peak.flatten()), target_logit


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce whose backward pass is the identity.

    All ranks compute the same loss from the sum, so each already has the full gradient of its own term.
    """

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = own.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor, None]:
        return total_grad, None
