import math

import pytest
import torch

from keepstep import Partition


@pytest.mark.parametrize("shape", [(), (1,), (5, 7), (2, 3, 4)])
@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_the_ranks_padded_partitions_hold_each_element_once(shape, ranks):
    count = math.prod(shape)
    each = -(-count // ranks)
    padded, whole = torch.arange(1.0, each * ranks + 1), torch.zeros(shape or (1,))
    for start in range(0, each * ranks, each):
        for shard in Partition(shape, start, padded[start : start + each]).shards("name"):
            whole[tuple(map(slice, shard.box.offset, shard.box.end))] += shard.tensor
    assert whole.flatten().tolist() == list(range(1, count + 1))
