"""The planner's inputs: a parallel `Layout`, and the `Work`, which holds the sizes that no layout changes."""

import math
from functools import cache
from typing import NamedTuple

from keepstep.trainer.config import Config, dims
from keepstep.trainer.config.resolved import Survey
from keepstep.utils import units


class Layout(NamedTuple):
    kind: str
    replicas: int
    shards: int
    tp: int
    pp: int
    stages: int  # pipeline stages on each rank
    recompute: str
    micro: int  # sequences in a micro-batch
    passes: int  # micro-batches in a step, on each data-parallel rank
    cp: int = 1  # the context-parallel size; these ranks are counted within replicas x shards
    ep: int = 1  # the expert-parallel size, likewise

    @classmethod
    def of(cls, config: Config) -> "Layout":
        d, p = dims.ParallelDims.of(config), config.parallel
        batch = dims.micro_batch(config), dims.passes(config, d.data)
        stages, recompute = p.stages // p.pp, config.train.recompute
        return cls(p.kind, d.replicas, d.shards, d.tp, d.pp, stages, recompute, *batch, d.cp, d.ep)

    @property
    def of_experts(self) -> dims.ParallelDims:
        return dims.ParallelDims(1, self.replicas, self.shards, 1, ep=self.ep).of_experts

    @property
    def gpus(self) -> int:
        return self.replicas * self.shards * self.tp * self.pp

    @property
    def batch(self) -> int:
        return self.replicas * self.shards // self.cp * self.micro * self.passes


class Stage(NamedTuple):
    """What one pipeline rank holds."""

    layers: int
    # The micro-batches whose activations this rank holds at once. With interleaved stages, a mean over its layers.
    in_flight: float
    tables: int  # how many of the embedding and the output head it has
    head: bool


class Work:
    """A config's sizes. `block` is one transformer layer's parameters, and `q` and `kv` are attention's widths.

    Of a mixture, `block` and `ffn` count only the experts that a token uses.
    """

    def __init__(self, config: Config) -> None:
        model, adapter, linears = config.model, config.adapter, config.model.linears
        self.config, self.model, self.seq_len = config, model, config.data.seq_len
        self.per_node = config.resolved.procs_per_node
        self.cpu = config.train.device == "cpu"
        self.frozen = adapter.kind != "none"  # only adapters train
        self.fp8 = config.precision.kind == "fp8"
        self.compiled = config.train.compiles(not self.cpu)
        self.size = 4 if config.precision.kind == "fp32" else 2  # bytes of an activation, or of a weight in use
        self.dim, self.ffn, self.vocab = model.dim, model.ffn, model.vocab
        self.q, self.kv = linears["q_proj"].outputs, linears["k_proj"].outputs
        self.block = model.block_parameters
        self.table = model.vocab * model.dim  # parameters of the embedding, or of the output head
        self.trained = config.trained_parameters
        self.adapted = [layer for name, layer in linears.items() if adapter.adapts(name)]
        self.survey = survey = config.resolved.survey or Survey()
        self.experts = survey.in_experts / model.n_layers  # the parameters of one block's experts
        used_share = survey.experts_per_token / survey.experts if survey.experts else 1
        self.used_experts, self.experts_trained = self.experts * used_share, self.experts
        if self.frozen:
            self.experts_trained = survey.idle_trained / model.n_layers / (1 - used_share) if used_share < 1 else 0
        # These two leave out the experts. `block_bytes` are those of the weights as the matmuls read them.
        dense = self.block - self.used_experts
        self.block_trained = self.trained // model.n_layers - self.experts_trained if self.frozen else dense
        self.block_bytes = dense * (36 / 64 if adapter.kind == "qlora" else self.size)
        # The parameters and widths of the layers in any format below BF16, averaged over the blocks.
        narrow = [linears[name] for name in dims.narrow_layers(config) if name in linears]
        share = len(dims.narrow_blocks(config)) / model.n_layers
        self.narrow_parameters = share * sum(layer.inputs * layer.outputs for layer in narrow)
        self.narrow_widths = share * sum(layer.inputs + layer.outputs for layer in narrow)
        self.emulated = config.precision.is_block_scaled and not (
            config.hardware.fp4_tflops and dims.fits_tiles(config)
        )
        if self.frozen:  # these matrices are held in FP8
            self.block_bytes -= self.narrow_parameters
        frozen = model.n_layers * (self.block_bytes - self.size * dense) + self.size * config.parameters
        self.checkpoint_bytes = config.checkpoint_bytes
        self.moment_bytes = self.checkpoint_bytes / self.trained - 4  # for each trained parameter, on average
        self.state_bytes = 4 * self.trained + self.checkpoint_bytes + (frozen if self.frozen else 0)
        self.offloaded_bytes = 16 * self.trained if config.parallel.offload_optimizer else 0  # over all hosts
        self.host_bytes = units.size(config.launcher.mem or "0") or config.hardware.host_gib * 2**30
        # Selective recomputation keeps the output of every other matmul. An adapter adds two matmuls to its layer.
        matmuls = []
        for name, (inputs, outputs, *_) in linears.items():
            matmuls.append((inputs, outputs))
            if adapter.adapts(name):
                matmuls += [(inputs, adapter.rank), (adapter.rank, outputs)]
        self.saved_widths = sum(outputs for _, outputs in matmuls[::2])
        self.recomputed_share = sum(inputs * outputs for inputs, outputs in matmuls[1::2]) / self.block

    def compiles_blocks(self, layout: Layout) -> bool:
        """torch cannot compile a mixture's blocks if they are recomputed."""
        return self.compiled and not (self.experts and layout.recompute != "none")

    def tokens(self, layout: Layout) -> int:
        """The tokens of one micro-batch that a tensor group holds."""
        return layout.micro * self.seq_len // layout.cp

    def all_to_all_values(self, layout: Layout) -> float:
        """The number of values that context parallelism exchanges per token: queries, keys, values and outputs."""
        heads, kv_heads = self.model.n_heads // layout.tp, self.model.kv_heads // layout.tp
        padded = -(-heads // layout.cp) * layout.cp
        kv_heads = padded if padded > heads else math.lcm(kv_heads, layout.cp)
        return 2 * (padded + kv_heads) * layout.tp * self.model.head_dim

    def autocasts(self, layout: Layout) -> bool:
        """Whether the model runs under autocast, as in plain DDP. Other layouts gather in the compute dtype."""
        is_plain_ddp = layout.kind == "ddp" and layout.tp == layout.cp == layout.pp == 1
        return is_plain_ddp and not self.config.precision.is_block_scaled

    def stages(self, layout: Layout) -> list[Stage]:
        """The pipeline ranks that may need the most memory or time."""
        passes = min(layout.passes, 3 * layout.pp)
        return _stages(self.model.n_layers, self.model.tie_embeddings, layout.pp, layout.stages, passes)


@cache
def _stages(layers: int, tied: bool, pp: int, each: int, passes: int) -> list[Stage]:
    if pp == 1:
        return [Stage(layers, 1, 1 if tied else 2, True)]
    sizes, found = list(map(len, dims.stage_layers(layers, pp * each))), []
    for rank in sorted({0, 1, pp - 1}):
        # The forward passes that torch's schedule runs before the first backward.
        ahead = pp - rank if each == 1 else (2 * (pp - 1 - rank) + (each - 1) * pp + 1) / each
        found.append(Stage(sum(sizes[rank::pp]), min(passes, ahead), rank in (0, pp - 1), rank == pp - 1))
    return found
