"""Validates the built-in trainer's keys before anything is queued. Each check raises UserError with a remedy."""

import itertools
import shutil
from pathlib import Path

from keepstep.errors import UserError
from keepstep.run import storage
from keepstep.trainer.config import Adapter, Config, Data, Train
from keepstep.trainer.data import held_out, samples
from keepstep.trainer.setup import layouts
from keepstep.utils.units import show_size

_MOST_INCREMENTS = 10_000


def sizes(config: Config) -> None:
    model, train = config.model, config.train
    if not model.head_size:
        _divides("model.n_heads", model.n_heads, "model.dim", model.dim)
    _divides("model.n_kv_heads", model.kv_heads, "model.n_heads", model.n_heads)
    if model.gpt and (model.kv_heads != model.n_heads or model.rope_scaling or model.head_size):
        raise UserError("GPT-2 has no grouped heads. Set model.n_kv_heads, .head_size and .rope_scaling to null.")
    if (most := model.max_positions) and (seq_len := config.data.seq_len) > most:
        raise UserError(f"data.seq_len={seq_len} is more than model.max_positions={most}. Try data.seq_len={most}.")
    if model.qk_norm and model.family in ("gpt2", "qwen2"):
        raise UserError(f"transformers has no {model.family} with QK-norm to export to. Try model.family=llama.")
    if model.head_dim % 2 and not model.gpt:
        remedy = f"Try model.dim={model.dim + model.n_heads}."
        raise UserError(f"model.dim / model.n_heads is {model.head_dim}, but RoPE needs an even size. {remedy}")
    if train.micro_batch:
        _divides("train.micro_batch", train.micro_batch, "train.global_batch", train.global_batch)
    if model.rope_low >= model.rope_high:
        raise UserError(f"model.rope_low={model.rope_low} must be below model.rope_high={model.rope_high}.")
    columns(config.data)
    mixes(config.data)
    ramp(train)
    if sum(length is not None for length in (train.steps, train.tokens, train.epochs)) > 1:
        raise UserError("Set only one of train.steps, train.tokens and train.epochs.")


def columns(data: Data) -> None:
    for (a, first), (b, second) in itertools.combinations(data.named_columns.items(), 2):
        if first and first.strip().lower() == second.strip().lower():
            raise UserError(f"data.columns.{a} and data.columns.{b} both name {first}, whose text would come twice.")


def mixes(data: Data) -> None:
    for number, (paths, weights) in enumerate(zip(data.stage_paths, data.stage_weights, strict=True)):
        key, where = (f"Stage {number} of data.stages", "") if number else ("data.weights", " in data.path")
        if weights and len(weights) != len(paths):
            raise UserError(f"{key} has {len(weights)} weights for {len(paths)} paths{where}.")
        if weights and not any(weights):
            raise UserError(f"{key} has no weight above 0.")
    for number, stage in enumerate(data.stages, 1):
        if not (stage.path or stage.weights):
            raise UserError(f"Stage {number} of data.stages needs `weights`, `path` or both.")
    if any(earlier.at >= later.at for earlier, later in itertools.pairwise(data.stages)):
        raise UserError("Each stage of data.stages must have a higher `at` than the one before. They count tokens.")


def ramp(train: Train) -> None:
    parts = train.batch_ramp
    if any(earlier.until >= later.until for earlier, later in itertools.pairwise(parts)):
        raise UserError("Each part of train.batch_ramp must have a higher `until` than the one before.")
    # train.global_batch=0 is checked again once the data has decided it.
    batches = [*(part.batch for part in parts), *filter(None, [train.global_batch])]
    for part, following in zip(parts, batches[1:], strict=False):
        if part.batch > following:
            raise UserError(
                f"train.batch_ramp falls from a batch of {part.batch} to {following}. "
                f"It must rise to train.global_batch={train.global_batch}. To remove it: 'train.batch_ramp=[]'"
            )
        if (following - part.batch) // (part.increment or following) > _MOST_INCREMENTS:
            raise UserError(f"A part of train.batch_ramp has over {_MOST_INCREMENTS:,} sizes. Raise its `increment`.")


def adapter(config: Config) -> None:
    model, given = config.model, config.adapter
    if given.kind == "none":
        if given != Adapter():
            raise UserError("The keys under `adapter` need adapter=lora or adapter=qlora.")
        return
    kind = config.precision.kind
    if config.precision.is_block_scaled:
        raise UserError(f"An adapter takes no {kind.upper()}. Try precision=fp8 or precision=bf16.")
    if kind == "fp8" and given.kind == "qlora":
        raise UserError(
            "QLoRA holds the frozen matrices in 4 bits, and not in FP8. Try adapter=lora or precision=bf16."
        )
    if kind == "fp8" and config.parallel.kind == "zero3":
        raise UserError("DeepSpeed cannot shard frozen FP8 weights. Try parallel=fsdp, or precision=bf16.")
    if given.kind == "qlora" and config.parallel.kind == "zero3":
        raise UserError("DeepSpeed cannot shard 4-bit weights. Try parallel=fsdp, or adapter=lora.")
    if not model.is_external:  # the survey checks an external model's layers
        given.check_fits([(name, layer.inputs) for name, layer in model.linears.items()])
        given.check_parts([layer.inputs for layer in model.linears.values() if layer.split], config.parallel.tp)


def even_batch(config: Config) -> None:
    """Refuses a batch that needs padding. Only for a new run: one that resumes on other ranks must keep its batch."""
    if problem := layouts.uneven_batch(config):
        raise UserError(f"{problem}. Try train.global_batch={layouts.next_even_batch(config)}.")


def enough_data(config: Config) -> None:
    train, val = samples.split(config)
    data, batch = config.data, config.train.global_batch
    for (path, _), source in zip(samples.sources_of(config), train.sources, strict=True):
        if not len(source) or len(train) < batch:
            raise UserError(
                f"{path or 'The default data'} is too short: it has {source.tokens.count:,} tokens, which leave "
                f"{len(source)} sequences of {data.seq_len} to train on, and one step takes {batch}. "
                "Give more text, or lower data.seq_len, train.global_batch or data.val_fraction."
            )
    if data.val_path and not len(val):
        raise UserError(
            f"{data.val_path} is too short: it has {val.sources[0].tokens.count:,} tokens, and a sequence takes "
            f"{data.seq_len + 1}. Give more text, or lower data.seq_len."
        )
    if config.eval.target_loss and not len(val):
        raise UserError("eval.target_loss needs held-out data. Raise data.val_fraction, or set data.val_path.")


def evaluation(config: Config) -> None:
    metrics = held_out.sets(config, samples.split(config)[1])
    for name, path in config.eval.sets.items():
        if f"val_loss/{name}" not in metrics:
            raise UserError(
                f"eval.sets.{name}={path} is too short: a sequence takes {config.data.seq_len + 1} tokens. "
                "Give more text, or lower data.seq_len."
            )
    if (best := config.checkpoint.shared.keep_best) and best not in metrics:
        remedy = f"It has {', '.join(metrics)}." if metrics else "Set data.val_path, or eval.sets.NAME=PATH."
        raise UserError(f"checkpoint.shared.keep_best={best} is not a held-out loss of this run. {remedy}")


def space(config: Config, folder: Path, held: int) -> str | None:
    """Refuses a disk too small for two checkpoints, or warns if it will fill. Checkpoints now take `held` bytes."""
    one, keep = config.checkpoint_bytes, config.checkpoint.shared
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if storage.exists(path))).free
    count = keep.keep + 1 + bool(keep.keep_best) + (config.steps // keep.keep_every if keep.keep_every else 0)
    facts = f"{folder} has {show_size(free)} free, and a checkpoint takes {show_size(one)}"
    if free < max(one, 2 * one - held):
        raise UserError(
            f"{facts}. A new one is written before the last is pruned. Free space, or give another run.dir."
        )
    if free + held < count * one:
        return f"{facts}. The run will hold up to {count}: free space, or lower checkpoint.shared.keep."
    return None


def _divides(small_key: str, small: int, big_key: str, big: int) -> None:
    if big % small:
        nearest = layouts.nearest_divisor(big, small)
        raise UserError(f"{small_key}={small} does not divide {big_key}={big}. Try {small_key}={nearest}.")
