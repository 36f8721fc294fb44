"""Python imports this at the start of each process on the stand-in. It plants the values that no kernel computes.

Each function below changes one module, just after its import.
"""

import functools
import os
import sys

PLANTED_VALUE = 1.0  # each rank's summed loss, and the gradient's norm


def without_cudnn(torch):
    """cuDNN has its own copy of CUDA's runtime, which cannot be replaced."""

    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False


def titan_without_cudnn(attention):
    attention.ScaledDotProductAttentionWrapper.sdpa_backends = [attention.SDPBackend.FLASH_ATTENTION]


def sums_over_ranks(world):
    """After the real collective, gloo sums the votes that come from the host. Values from the GPU are planted."""
    torch, dist, real_sum = world.torch, world.dist, world.World.sum_over_ranks

    @functools.cache
    def gloo(rank, size):
        store = dist.PrefixStore("null-gpu", dist.distributed_c10d._get_default_store())
        return dist.ProcessGroupGloo(store, rank, size)

    def sum_over_ranks(self, *values):
        sums = real_sum(self, *values)
        if self.group or self.device.type != "cuda":
            return sums
        parts = [[PLANTED_VALUE] * value.numel() if torch.is_tensor(value) else value for value in values]
        total = torch.tensor([number for part in parts for number in part], dtype=torch.float64)
        if self.size > 1 and not os.environ.get("NULL_GPU_ALONE"):
            gloo(self.rank, self.size).allreduce([total]).wait()
        return total.tolist()

    world.World.sum_over_ranks = sum_over_ranks


def right_answers(selftest):
    real_product, real_all_reduce = selftest.product, selftest.all_reduce
    selftest.product = lambda device: real_product(device) | {"right": True, "flops": 7e14}
    selftest.all_reduce = lambda world: real_all_reduce(world) | {"right": True, "bytes_per_s": 4e11}


def static_shapes(stage):
    """A pipeline's stages vote, on the GPU, on whether all were given their shapes. Ours always are."""
    stage.PipelineStage._warmup_backward_result = lambda *_, **__: stage.torch.ones(1)


def same_traces(coordinator):
    """DeepSpeed compares the ranks' orders of modules by a broadcast."""
    coordinator.assert_ints_same_as_other_ranks = lambda ints: None


def first_config_only(autotuner):
    """Timings mean nothing here, and torchao's kernels have dozens of variants to build."""
    prune = autotuner.Autotuner.prune_configs
    autotuner.Autotuner.prune_configs = lambda self, arguments: prune(self, arguments)[:1]


CHANGES = {
    "triton.runtime.autotuner": first_config_only,
    "deepspeed.runtime.zero.partitioned_param_coordinator": same_traces,
    "torch": without_cudnn,
    "torchtitan.models.attention": titan_without_cudnn,
    "keepstep.world": sums_over_ranks,
    "keepstep.worker.selftest": right_answers,
    "torch.distributed.pipelining.stage": static_shapes,
}


class Finder:
    def find_spec(self, name, path, target=None):
        if name not in CHANGES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            CHANGES[name](module)

        spec.loader.exec_module = execute_and_change
        return spec


sys.meta_path.insert(0, Finder())
for missing in os.environ.get("NULL_GPU_WITHOUT", "").split():  # packages that a test takes for not installed
    sys.modules[missing] = None
