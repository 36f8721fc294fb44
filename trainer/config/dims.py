"""Derives the device mesh, pipeline stages and micro-batches from a config. It needs no torch."""

import itertools
import math
from dataclasses import dataclass

from keepstep.trainer.config import Config

SCALE_BLOCKS = {"mxfp8": 32, "nvfp4": 16}  # the number of values that share one scale
TILE = 128  # the MXFP8 and NVFP4 kernels need each matrix dimension to be a multiple of this
FP8_WIDTH = 2048  # the layer width from which FP8's faster matmul outweighs the cost of its casts

_MICRO_TOKENS = 8192
_PASSES_PER_STAGE = 4  # keeps a pipeline's bubble under a fifth of the step


@dataclass(frozen=True)
class ParallelDims:
    """The sizes of the device mesh, outermost first. `tp` is innermost, since neighbouring ranks share a node.

    `cp` is not a separate dimension of the mesh. Within the replicas x shards ranks, each run of `cp` neighbours forms
    a context-parallel group, which splits the same sequences between its ranks. Likewise each run of `ep` neighbours
    forms an expert group, and the experts have a mesh of their own over the same ranks: `of_experts`.
    """

    pp: int
    replicas: int
    shards: int
    tp: int
    cp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, config: Config, ranks: int | None = None) -> "ParallelDims":
        """The mesh for `ranks`, which may be fewer than the config planned. Expert groups shrink to divide them."""
        p = config.parallel
        data = (ranks or config.ranks) // (p.tp * p.pp)
        shards = data if p.kind in ("fsdp", "zero3") else _fixed_shards(config)
        return cls(p.pp, data // shards, shards, p.tp, p.cp, math.gcd(p.ep, data))

    @property
    def of_experts(self) -> "ParallelDims":
        """The experts' mesh, in which an expert group takes the place of a tensor group."""
        shards = self.shards // math.gcd(self.shards, self.ep)
        return ParallelDims(1, self.data // (shards * self.ep), shards, self.ep)

    @property
    def data(self) -> int:
        """The data-parallel size: the number of shares that a global batch is split into."""
        return self.replicas * self.shards // self.cp

    def data_rank(self, rank: int) -> int:
        return rank // (self.tp * self.cp) % self.data

    def context_rank(self, rank: int) -> int:
        return rank // self.tp % self.cp


def _fixed_shards(config: Config) -> int:
    p = config.parallel
    if p.kind != "hsdp":
        return 1
    return p.shards or math.gcd(config.resolved.procs_per_node // p.tp, config.ranks // (p.tp * p.pp))


def fewest_procs(config: Config) -> int:
    """The fewest workers on each node that the parallel layout needs."""
    groups = config.parallel.pp * math.lcm(config.parallel.shards or 1, config.parallel.cp, config.parallel.ep)
    return config.parallel.tp * groups // math.gcd(groups, config.launcher.nodes)


def node_unit(config: Config) -> int:
    """The smallest number of nodes that the parallel layout fits. It also fits any multiple."""
    ranks = config.parallel.tp * config.parallel.pp * math.lcm(_fixed_shards(config), config.parallel.cp)
    return ranks // math.gcd(ranks, config.resolved.procs_per_node)


def stage_layers(layers: int, stages: int) -> list[range]:
    """The layers of each pipeline stage.

    If they do not divide evenly, the middle stages get the extra layers, since the first stage also has the embedding
    and the last has the head.
    """
    each, extra = divmod(layers, stages)
    longer = set([*range(1, stages - 1), 0][:extra])
    ends = itertools.accumulate((each + (stage in longer) for stage in range(stages)), initial=0)
    return [range(*pair) for pair in itertools.pairwise(ends)]


def micro_batch(config: Config) -> int:
    """Sequences in a micro-batch. It follows from the planned ranks, so that it does not grow when nodes are lost."""
    if config.train.micro_batch:
        return config.train.micro_batch
    train, pp = config.train, config.parallel.pp
    # A batch ramp changes the number of micro-batches, not their size. A pipeline always runs the same number.
    batch = train.batch_ramp[0].batch if train.batch_ramp and pp == 1 else train.global_batch
    share = -(-batch // ParallelDims.of(config).data)
    most = _MICRO_TOKENS * config.parallel.cp // config.data.seq_len
    if pp == 1:
        count = -(-share // max(1, most))  # the fewest micro-batches that hold the rank's share
        return -(-share // count)
    sizes = range(1, min(most, share // (_PASSES_PER_STAGE * pp)) + 1)
    return max((size for size in sizes if share % (size * pp) == 0), default=1)


def passes(config: Config, data_ranks: int, batch: int | None = None) -> int:
    """Micro-batches in a rank's step of `batch` sequences, by default train.global_batch.

    A pipeline's schedule is built once, for the full batch. It needs at least `pp`, and if interleaved a multiple.
    """
    pp = config.parallel.pp
    if batch is None or pp > 1:
        batch = config.train.global_batch
    count = -(-batch // (micro_batch(config) * data_ranks))
    return -(-count // pp) * pp if config.parallel.interleaved else max(count, pp)


def fp8_layers(config: Config) -> list[str]:
    """The names of the linear layers that use FP8.

    Their sizes must be multiples of 16, and large enough for the faster matmul to outweigh the cost of the casts.
    """
    if config.resolved.survey:
        return config.resolved.survey.narrow
    least, tp = config.precision.min_width or min(config.model.dim, FP8_WIDTH), config.parallel.tp
    return [
        name
        for name, (inputs, outputs, _, split, _) in config.model.linears.items()
        if min(inputs, outputs) >= least and inputs % 16 == outputs % 16 == (outputs, inputs)[split] % (16 * tp) == 0
    ]


def narrow_layers(config: Config) -> list[str]:
    """The names of the linear layers that use a *narrow* format (FP8, MXFP8 or NVFP4), in each of `narrow_blocks`."""
    precision = config.precision
    if not precision.is_block_scaled:
        return fp8_layers(config) if precision.kind == "fp8" else []
    unit = SCALE_BLOCKS[precision.kind]
    return [
        name
        for name, (inputs, outputs, *_) in config.model.linears.items()
        if min(inputs, outputs) >= (precision.min_width or 0) and inputs % unit == outputs % unit == 0
    ]


def narrow_blocks(config: Config) -> range:
    """The blocks that use the narrow format.

    Only NVFP4 leaves blocks in BF16. By default it leaves the same fractions as its paper: the first 2 blocks of 62,
    and the last 8.
    """
    precision, count = config.precision, config.model.n_layers
    if precision.kind != "nvfp4":
        return range(count)
    first = round(count * 2 / 62) if precision.first_bf16_blocks is None else precision.first_bf16_blocks
    last = math.ceil(count * 8 / 62) if precision.last_bf16_blocks is None else precision.last_bf16_blocks
    return range(first, count - last)


def fits_tiles(config: Config) -> bool:
    layers = (config.model.linears[name] for name in narrow_layers(config))
    return all(layer.inputs % TILE == layer.outputs % TILE == 0 for layer in layers)
