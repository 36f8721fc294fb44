"""Estimates a rank's peak tensor memory, in bytes. docs/guides/planning.md has the formulas."""

from typing import NamedTuple

from keepstep.trainer.config.shape import holds_all_scores, loss_rows
from keepstep.trainer.plan.inputs import Layout, Stage, Work

# A mixture's block compiles in several pieces, and saves so much more than is counted. Fitted to Qwen3-30B-A3B.
_MIXTURE_SAVES = 1.2


class Memory(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    activations: float
    buffers: float  # gathered weights, logits, the block being computed, and gradients being reduced
    cached: float  # the smaller temporary buffers, which a GPU's allocator keeps since their sizes differ
    reused: float  # a negative correction: gradients reuse the memory that freed activations leave


def of(work: Work, layout: Layout) -> Memory:
    return max((_stage(work, layout, stage) for stage in work.stages(layout)), key=sum)


def _stage(work: Work, layout: Layout, stage: Stage) -> Memory:
    size, tp, shards, zero3 = work.size, layout.tp, layout.shards, layout.kind == "zero3"
    tables, plain = stage.tables * work.table / tp, work.autocasts(layout)
    trained_tables = 0 if work.frozen else tables
    trained = stage.layers * work.block_trained / tp + trained_tables
    in_use = stage.layers * work.block_bytes / tp + size * tables
    # Of one block's experts, a rank computes with these. FSDP shards them further.
    experts_trained, expert_bytes = work.experts_trained / layout.ep, size * work.experts / layout.ep
    expert_blocks = stage.layers / layout.of_experts.shards
    is_offloaded = work.config.parallel.offload_optimizer and not work.cpu
    on_device = 0.0 if is_offloaded else trained / shards + expert_blocks * experts_trained
    weights = 4 * on_device + (in_use / shards + expert_blocks * expert_bytes if work.frozen or zero3 else 0)

    # A block's gradient, and its fp32 copy to reduce
    reducing = 0 if plain else (size + 4) * (work.block_trained / tp + experts_trained)
    embeds = layout.pp == 1 or (stage.tables and not stage.head)
    # DTensor leaves the embedding's gradient unsharded.
    whole_table = work.table if tp > 1 and embeds and not work.frozen else 0
    if plain:  # the working copies of the blocks and the head. In fp32 they are the weights themselves.
        in_blocks = trained - trained_tables + stage.layers * experts_trained
        gathered = 2 * (in_blocks + (0 if work.frozen else work.table)) if size == 2 else 0
    elif layout.pp > 1:  # a pipeline gathers once a step, and accumulates all micro-batches before it reduces
        gathered = in_use + 4 * trained + 4 * whole_table * (1 - 1 / tp)
    else:
        gathered = size * tables + 2 * (work.block_bytes / tp + expert_bytes)
    tokens, (saved, working) = work.tokens(layout), _block(work, layout)
    head = work.table / tp if stage.head and not work.frozen else 0
    activations = tokens * (stage.in_flight * stage.layers * saved + 4 * size * work.dim * stage.head / tp)
    if layout.pp > 1:  # a stage keeps a buffer for each activation and gradient that it receives in a step
        received = layout.passes * (2 * layout.stages - stage.tables)
        activations += received * tokens * size * work.dim / tp
    loss = stage.head * _logits(work, tokens, tp) + head * (6 if size == 2 and not plain else 4)

    # The peak is in the loss, in the first block of the backward pass, or as the tables' gradients are reduced.
    # Under FSDP without gradient accumulation, most gradients are allocated only after the first two of these.
    early = zero3 or plain or (layout.pp == 1 and layout.passes > 1)
    *lesser, greatest = sorted((loss, tokens * working + reducing + size * head, size * whole_table))
    buffers = gathered + greatest
    last = 4 * head if plain else (size + 4) * trained_tables + reducing / 2
    peak = max(activations + buffers + 4 * on_device * early, last + 4 * on_device)
    buffers = max(buffers, peak - activations - 4 * on_device)
    reused = peak - activations - buffers - 4 * on_device
    cached = 0.0 if work.cpu else sum(lesser)
    return Memory(weights, 4 * on_device, work.moment_bytes * on_device, activations, buffers, cached, reused)


def _block(work: Work, layout: Layout) -> tuple[float, float]:
    """Bytes per token: what each block saves for the backward pass, and what the block being computed adds."""
    size, dim, tp, gpt = work.size, work.dim, layout.tp, work.model.gpt
    compiled = work.compiles_blocks(layout)
    casts = work.autocasts(layout) and size == 2 and not work.frozen
    stream = dim * (4 if casts else size)
    norms = 2 * (4 * dim * (1 + (tp > 1)) if work.cpu and not (gpt or compiled) else stream)
    inner: float = (2 if gpt else 3 if compiled else 4) * work.ffn + 2 * (work.q + work.kv)
    if work.experts:  # each of a token's experts saves its input and its output
        inner += 2 * work.survey.experts_per_token * dim
    if layout.cp > 1:  # attention holds repeated and padded heads, and its output both before and after the all-to-all
        inner += work.all_to_all_values(layout) - work.q - 2 * work.kv
    if size == 2 and holds_all_scores(work.seq_len, work.cpu):
        inner += work.model.n_heads * work.seq_len + 2 * (work.q - work.kv)  # the probabilities, and repeated heads
    inputs = size * dim * (3 - gpt if casts and not compiled else 2)  # replicated on each rank of a tensor group
    dropped = (size + 1) * sum(layer.inputs for layer in work.adapted) if work.config.adapter.dropout else 0
    whole, ffn_gradients = (norms + size * inner) / tp + inputs + dropped, 2 * size * work.ffn / tp
    whole *= _MIXTURE_SAVES if work.experts else 1
    if layout.recompute == "none":
        return whole, ffn_gradients
    widths = work.q + work.saved_widths
    if tp > 1:  # the two reduce-scatters' outputs, and Llama's last matmul, which is kept before it is scattered
        widths += 2 * dim + (0 if gpt else (tp - 1) * dim)
    products = size * widths if layout.recompute == "selective" else 0
    return (stream + products) / tp, whole + ffn_gradients


def _logits(work: Work, tokens: int, tp: int) -> float:
    if held := work.config.plan.logit_bytes:
        return held * tokens * work.vocab / tp
    # The eager backward pass holds up to three tensors of the logits' shape in fp32.
    rows, fused = min(tokens, loss_rows(-(-work.vocab // tp), work.cpu)), work.compiled and tp == 1
    return (2 * work.size if fused else work.size + 12) * rows * work.vocab / tp
