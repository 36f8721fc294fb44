"""Each recipe at its full size on the stand-in: its peak memory, and the planner's estimate of that."""

from dataclasses import replace
from pathlib import Path

import pytest

from keepstep import conf
from keepstep.trainer.plan import memory
from keepstep.trainer.plan.inputs import Layout, Work
from tests.models import QWEN3_30B
from tests.null_gpu.engine import configure, expected_syncs, steps, with_settings

pytestmark = [pytest.mark.null_gpu, pytest.mark.slow]

RECIPES = sorted(path.stem for path in Path(conf.__path__[0], "recipe").glob("*.yaml"))


@pytest.mark.parametrize("recipe", [*RECIPES, "mlperf-llama2-70b-lora parallel.tp=2 precision=fp8"])
def test_it_fits_in_80_gb_and_the_planner_is_within_a_tenth(recipe):
    fine_tunes = "lora" in recipe  # its model's shape would come from the hub
    config = configure(f"+recipe={recipe}" + (" model=llama2-70b" if fine_tunes else ""))
    if "qwen3" in recipe:
        config = with_settings(config, QWEN3_30B)
        config = replace(config, model=replace(config.model, **config.resolved.survey.sizes))
    stage = config.ranks // config.parallel.pp
    ranks = {0, stage % config.ranks, config.ranks - stage}  # a pipeline's first two stages, and its last
    found = [steps(config, rank, packed=fine_tunes) for rank in sorted(ranks)]
    peak, planned = max(result.peak_bytes for result in found), sum(memory.of(Work(config), Layout.of(config)))
    print(f"{recipe}: {peak / 2**30:.1f} GiB, and {planned / 2**30:.1f} planned")
    assert peak < 80e9 and planned == pytest.approx(peak, rel=0.1)
    assert all(result.fuses_attention and not result.late_graphs for result in found)
    assert [result.host_syncs for result in found] == [expected_syncs(config)] * len(found)
