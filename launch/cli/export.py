"""Write a checkpoint as a Hugging Face model folder, or as a PEFT adapter for a LoRA run. Of a script's run, write the
model's state dict as safetensors."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from keepstep.checkpoint import manifest, shared
from keepstep.errors import CorruptCheckpointError, UserError
from keepstep.launch.cli.arguments import Once, count
from keepstep.launch.config.urls import is_url
from keepstep.launch.records import checkpoints, configs
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config

EXAMPLES = ["runs/demo my-model --dtype bfloat16", "runs/demo my-model --average 3", "runs/lora my-model --merge"]


def command(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="the run folder, one of its checkpoints, or the URL of either")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, action=Once, help="the checkpoint to export; default: the newest")
    which.add_argument("--best", action="store_true", help="the one that checkpoint.shared.keep_best has kept")
    parser.add_argument("--average", type=count, action=Once, metavar="K", help="the mean of the last K up to that one")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: float32, or a script's own")
    parser.add_argument("--merge", action="store_true", help="merge the adapter into its base model")
    parser.add_argument("--no-check", action="store_true", help="do not compare the export's logits with the run's")
    parser.add_argument("--object", metavar="NAME", help="which of a script's attached objects; default: model")
    args = parser.parse_args(argv)
    if is_url(args.run):
        from keepstep.launch.setup import from_url

        with from_url.for_export(args.run, args.out.parent, args.step, args.best, args.average or 1) as source:
            _export(args, *checkpoints.locate(source, None), label=f"step {manifest.read(source).step} of {args.run}")
        return
    run = RunFolder(args.run)
    if run.exists() and (script := configs.read_as(Config, run).script_name) and not storage.names(run.checkpoints):
        raise UserError(f"{run.path} has no checkpoint. {checkpoints.why_script_has_none(script)}")
    step = checkpoints.best_step(RunFolder.open(args.run)) if args.best else args.step
    run, source = checkpoints.locate(Path(args.run), step)
    _export(args, run, source, label=str(source))


def _export(args: Namespace, run: RunFolder, source: Path, label: str) -> None:
    script = configs.read_as(Config, run).script_name
    if script and args.merge:
        raise UserError(f"--merge is for the built-in trainer's adapters, and {run.path} runs {script}.")
    if args.object and not script:
        raise UserError(f"--object is for a script's run, and {run.path} is the built-in trainer's.")
    earlier, out = _before(run, source, (args.average or 1) - 1), args.out.resolve()
    # These imports load torch, which --help does not need.
    if script:
        from keepstep.checkpoint.export import export_object

        export_object(source, args.object or "model", out, args.dtype, list(earlier.values()))
    else:
        from keepstep.trainer.export.main import export

        export(run, source, out, args.dtype or "float32", args.merge, list(earlier.values()), not args.no_check)
    mean = f", averaged with steps {', '.join(map(str, earlier))}," if earlier else ""
    print(f"Exported {label}{mean} to {args.out}")


def _before(run: RunFolder, source: Path, wanted: int) -> dict[int, Path]:
    """The `wanted` checkpoints that come just before `source`, by step."""
    if not wanted:
        return {}
    last, stored = manifest.read(source), shared.scan(run.checkpoints, run.id)
    line = shared.current([entry for entry in stored if entry.manifest and entry.manifest.key < last.key])
    found = [(saved.step, path) for path, saved in line if saved.step < last.step]
    if len(found) < wanted:
        raise UserError(
            f"--average {wanted + 1} needs that many checkpoints, and {run.path} has {len(found) + 1} up to step "
            f"{last.step}. checkpoint.shared.keep sets how many a run keeps."
        )
    for entry in stored:
        if entry.problem and found[-wanted][0] < entry.step < last.step:
            raise CorruptCheckpointError(entry.problem)
    return dict(found[-wanted:])
