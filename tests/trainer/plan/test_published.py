"""The planner against published runs. Run as a module, it prints the table of errors in docs/guides/planning.md."""

import csv
import statistics
from pathlib import Path

import pytest

from keepstep.launch.submit import compose
from keepstep.trainer.plan import estimate

HERE = Path(__file__).parent


def errors():
    for row in csv.DictReader((HERE / "published.csv").read_text().splitlines()):
        args = ["parallel=fsdp", *row["overrides"].split()]
        plan = estimate.of(compose.compose(["--config-dir", str(HERE / "conf"), *args])[0][0], args)
        yield row, *(row[key] and plan[key] / float(row[key]) - 1 for key in ("tokens_per_s_per_gpu", "memory_gib"))


@pytest.mark.slow
def test_speed_and_memory_are_near_those_of_published_runs():
    found = list(errors())
    target, others = ([abs(speed) for row, speed, _ in found if row["group"] == name] for name in ("target", "other"))
    assert len(target) == 10 and statistics.median(target) < 0.15 and max(target) < 0.25
    assert statistics.median(others) < 0.15
    assert max(abs(memory) for *_, memory in found if memory != "") < 0.2


if __name__ == "__main__":
    for row, speed, memory in errors():
        held = f"{row['memory_gib']} | {memory:+.0%}" if row["memory_gib"] else "|"
        print(f"| {row['name']} | {int(row['tokens_per_s_per_gpu']):,} | {speed:+.0%} | {held} |")
