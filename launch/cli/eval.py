"""Score one of a run's checkpoints on its held-out data, or on new sets, in a short job of its own. The losses are
printed, and recorded for the report and W&B."""

import json
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

from keepstep.checkpoint import manifest as manifests
from keepstep.errors import UserError
from keepstep.launch import schedulers
from keepstep.launch.cli import score
from keepstep.launch.cli.arguments import Once
from keepstep.launch.config.schema import key_of
from keepstep.launch.drill import trial
from keepstep.launch.records import checkpoints, configs
from keepstep.launch.setup import origin
from keepstep.launch.submit import compose
from keepstep.run import journal
from keepstep.run.files import JsonDict
from keepstep.trainer.config import Config
from keepstep.trainer.data import held_out, samples
from keepstep.trainer.setup import branch, changing, inherit
from keepstep.trainer.setup.resolve import resolve
from keepstep.utils.tables import table

EXAMPLES = ["runs/demo eval.sets.math=math.jsonl", "runs/demo --step 1000 launcher.nodes=1"]
_KEYS = (
    *("eval.", "launcher", "parallel", "precision", "hardware", "model.source", "data.cache_dir", "recovery."),
    *("train.device", "train.micro_batch", "train.compile", "train.global_batch", *inherit.DATA_KEYS),
)
# With these, a loss is not comparable with the run's own of that name.
_CHANGING_THE_MEASURE = ("eval.max_samples", *(key for key in inherit.DATA_KEYS if key != "data.val_path"))


def command(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="the run folder, or one of its checkpoints")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="eval.*, the layout, the launcher"
    )
    parser.add_argument("--step", type=int, action=Once, metavar="N", help="the checkpoint; default: the newest")
    parser.add_argument("--json", action="store_true", help="print one object, for scripts")
    args = parser.parse_intermixed_args(argv)
    run, checkpoint = checkpoints.locate(args.run, args.step)
    frozen = configs.read(run)
    if not isinstance(frozen, Config):
        script = frozen.workload_info.name()
        raise UserError(
            f"{run.path} runs {script}, whose model only it can evaluate. `keepstep score` records results."
        )
    manifest = manifests.read(checkpoint)
    config = _config(replace(frozen, run=replace(frozen.run, dir=str(run.path))), args.overrides, checkpoint)
    branch.check_model(config, checkpoint, manifest)
    events = _evaluate(config, checkpoint)
    losses = next(event["losses"] for event in events if event["kind"] == "evaluated")
    replies = {event["prompt"]: event["reply"] for event in events if event["kind"] == "generation"}
    if args.json:
        print(json.dumps({"step": manifest.step, **losses, **({"replies": replies} if replies else {})}))
    else:
        print(table([("step", str(manifest.step)), *((name, f"{loss:.6f}") for name, loss in losses.items())]))
        for prompt, reply in replies.items():
            print(" -> ".join(json.dumps(text, ensure_ascii=False) for text in (prompt, reply)))
    if "data.val_path" in map(key_of, args.overrides) and "val_loss" in losses:  # it is not the run's own
        losses[f"val_loss/{held_out.short_name(config.data.val_path)}"] = losses.pop("val_loss")
    unusual = [text for text in args.overrides if key_of(text).startswith(_CHANGING_THE_MEASURE)]
    unusual += [text for text in args.overrides if key_of(text).removeprefix("eval.sets.") in frozen.eval.sets]
    if losses:
        score.record(run, manifest.step, {" ".join([name, *unusual]): loss for name, loss in losses.items()})


def _config(frozen: Config, overrides: list[str], checkpoint: Path) -> Config:
    named = set(map(key_of, overrides))
    if "data.path" in named:
        raise UserError("data.path is what a run trains on. To score a file, give eval.sets.NAME=PATH.")
    if useless := sorted(key for key in named if not key.startswith(_KEYS)):
        raise UserError(f"{useless[0]} has no bearing on an evaluation. Leave it out.")
    kind = "local" if frozen.launcher.kind == "manual" else frozen.launcher.kind
    launcher = replace(frozen.launcher, kind=kind, spares=0, min_nodes=None)
    shared = replace(frozen.checkpoint.shared, keep_best=None)
    config = replace(frozen, launcher=launcher, checkpoint=replace(frozen.checkpoint, shared=shared, on_commit=[]))
    config = compose.amend(config, overrides)
    if config.launcher.kind == "manual" or config.launcher.dry_run:
        raise UserError(
            "This command starts its own job, so it needs launcher=local, slurm or kubernetes, and no dry run."
        )
    schedulers.require(config.launcher)
    reread = any(key.startswith(inherit.DATA_KEYS) for key in named)
    config = resolve(changing.forget_named_data(config, named), reread_data=reread)
    if not held_out.sets(config, samples.split(config)[1]) and not config.eval.prompts:
        raise UserError("The run has no held-out data. Give eval.sets.NAME=PATH.")
    run = replace(config.run, init_from=str(checkpoint), init_optimizer=False)
    return replace(config, run=run, resolved=replace(config.resolved, eval_only=True, rewind=None))


def _evaluate(config: Config, checkpoint: Path) -> list[JsonDict]:
    """Runs the job, and returns its events."""
    with trial.home(config, "eval") as home:
        folder = trial.prepare(home / "eval", config)
        origin.pin(checkpoint, folder.init)
        trial.run_to_finish(folder, "The evaluation did not finish")
        return journal.Follower(folder.events).rows()
