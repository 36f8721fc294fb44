"""Test the nodes, network and storage that a config would use, in a short job of its own. Exits 1 if a node fails."""

import json
import statistics
from argparse import ArgumentParser
from dataclasses import replace

from keepstep.launch import schedulers
from keepstep.launch.cli import config_help
from keepstep.launch.drill import trial
from keepstep.launch.leader.health.node_test import Finding
from keepstep.launch.monitoring import format
from keepstep.launch.remote import owner
from keepstep.trainer.config import Config
from keepstep.trainer.setup import resolve

EXAMPLES = ["launcher=slurm launcher.nodes=4 launcher.gpus_per_node=8"]


def command(parser: ArgumentParser, argv: list[str]) -> int:
    config_help.exit_if_asked(parser, argv)
    if not (config := trial.one_config(argv)):
        return 0
    schedulers.require(config.launcher)
    config = resolve.without_data(config)
    if url := config.checkpoint.remote.url:
        owner.require_access(url)
    model, train = replace(config.model, vocab_size=config.model.vocab_size or 257), replace(config.train, steps=1)
    config = replace(config, model=model, train=train, resolved=replace(config.resolved, check_only=True))
    with trial.home(config, "check") as home:
        folder = trial.prepare(home / "check", config)
        trial.run_to_finish(folder, "The check did not finish")
        findings = [Finding(*fields) for fields in json.loads((folder.path / "check.json").read_text())]
    findings.sort(key=lambda finding: finding.node)
    rows = [(found.node, found.test, "ok" if found.passed else "FAILED", found.figure) for found in findings]
    print(format.table([("node", "test", "result", "figure"), *rows]))
    failed = sorted({found.node for found in findings if not found.passed})
    print(f"\nMeasured, for `keepstep plan`: {_for_plan(config, findings)}")
    print(f"\nFailed: {' '.join(failed)}" if failed else "\nAll passed.")
    return int(bool(failed))


def _for_plan(config: Config, findings: list[Finding]) -> str:
    """The median node's rates, as overrides. Each worker has its own NIC, and all nodes write to storage at once."""
    to_gbit_per_worker = 8e-9 / config.resolved.procs_per_node / config.plan.fabric_efficiency
    scales = {
        "matrix product": ("hardware.matmul_tflops", 1e-12),
        "all-reduce": ("hardware.network_gbit_s", to_gbit_per_worker),
        "local tier": ("plan.disk_gb_s", 1e-9),
        "shared tier": ("plan.storage_gb_s", 1e-9 * config.launcher.nodes),
    }
    rates = {test: [found.rate for found in findings if found.test == test and found.passed] for test in scales}
    medians = {key: statistics.median(rates[test]) * scale for test, (key, scale) in scales.items() if rates[test]}
    return " ".join(f"{key}={value:.4g}" for key, value in medians.items())
