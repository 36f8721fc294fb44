"""Tensor parallelism for a model of transformers, following the model's own `tp_plan`.

Each rank holds whole sequences between layers. Whatever the plan leaves out is replicated: the embedding, the head and
the experts.
"""

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from keepstep.trainer.external import plan
from keepstep.trainer.external.wrapper import ExternalModel
from keepstep.trainer.model.lora import Adapted
from keepstep.trainer.parallel import tensor_adapter
from keepstep.trainer.parallel.tensor_adapter import FEATURES


def split(model: ExternalModel, mesh: DeviceMesh) -> list[str]:
    """Applies the plan. Returns the names of replicated weights whose gradients must be summed over the group."""
    partial = []
    for path, style in plan.styles(model).items():
        module = model.module.get_submodule(path)
        if style == plan.ON_OWN_HEADS:
            partial += [name for name, _ in module.named_parameters(path)]
        elif isinstance(module, Adapted):
            given = FEATURES if style == "rowwise" else Replicate()
            wanted = FEATURES if style == "colwise" else Replicate()
            tensor_adapter.split(module, mesh, style in plan.BY_INPUTS, given, wanted)
        else:
            parallelize_module(module, mesh, _torch_style(style), src_data_rank=None)
    return partial


def _torch_style(style: str) -> ParallelStyle:
    if style in plan.BY_OUTPUTS:
        return ColwiseParallel(output_layouts=None if style == "colwise" else Replicate())
    return RowwiseParallel(input_layouts=None if style == "rowwise" else Replicate())
