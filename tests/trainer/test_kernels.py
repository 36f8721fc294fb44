import threading

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Train
from keepstep.trainer.kernels import Kernels
from keepstep.world import World
from tests.ranks import on_ranks


def hits(run):
    """Of a new worker."""
    torch._dynamo.reset()
    counters.clear()
    others = set(threading.enumerate())
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        kernels = Kernels(Train(compile=True), 1, run, World(0, 1, torch.device("cpu")))
        assert torch.equal(torch.compile(lambda x: x @ x)(torch.eye(3)), torch.eye(3))
        kernels.keep()
    for thread in set(threading.enumerate()) - others:
        if "_write" in thread.name:
            thread.join()
    return counters["inductor"]["fxgraph_cache_hit"]


def on_two_nodes(_, path):
    run = RunFolder(path)
    with fresh_cache():
        assert hits(run) == 0
        (file,) = run.compiled.iterdir()
        file.write_bytes(file.read_bytes()[:100])
        assert hits(run) == 1  # from the node's own cache
    with fresh_cache():
        return hits(run)


@pytest.mark.slow
def test_a_new_node_does_not_compile_again_and_a_damaged_file_is_replaced(tmp_path):
    """In a new process, since torch's keys hold global settings that earlier tests may have changed."""
    assert on_ranks(1, on_two_nodes, tmp_path) == [1]
