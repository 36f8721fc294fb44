"""Checks and tries the user's own code, as `model.custom`, `loss.custom` and `optim.custom` name it."""

import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from keepstep.errors import UserError
from keepstep.launch import processes
from keepstep.trainer.config import Config
from keepstep.trainer.setup.defaults import on_gpus

_META_HINT = (
    "\nWhile a model is built, its weights may be on the meta device, with no values to read or load. "
    "For pretrained weights, use model=transformers or run.init_from."
)


def check(config: Config) -> None:
    for key, call in {"model.custom": config.model.custom, "loss.custom": config.loss.custom}.items():
        if call and "." not in str(call.get("_target_")):
            raise UserError(f"{key} needs {key}._target_, a module and a function: mine.build")
    for path in own_files(config, prefer_frozen=True):
        if path.stem == "keepstep":
            raise UserError(f"{path} has the name of keepstep's own package. Rename it.")
    if config.loss.custom and config.parallel.tp > 1 and not config.model.is_external:
        raise UserError("loss.custom needs a token's whole logits, and parallel.tp divides them. Try parallel.tp=1.")


def own_files(config: Config, prefer_frozen: bool) -> list[Path]:
    """The files of the user's model, loss and optimizer: in this folder, or frozen with the run or its parent."""
    run = [Path(config.run.dir, "code")] if config.run.dir else []
    parent = Path(config.run.init_from) if config.run.init_from else None
    # init_from is a run folder, or a checkpoint inside one.
    of_parent = [parent / "code", parent.parent.parent / "code"] if parent else []
    return find(config, [*run, Path(), *of_parent] if prefer_frozen else [Path(), *run, *of_parent])


def find(config: Config, folders: list[Path]) -> list[Path]:
    """The file of each custom model, loss and optimizer, from the first of `folders` that has it."""
    found = []
    for call in (config.model.custom, config.loss.custom, config.optim.custom):
        if module := re.split("[.:]", str(call.get("_target_", "")))[0]:
            candidates = [folder / f"{module}.py" for folder in folders]
            found += [path for path in candidates if path.is_file()][:1]
    return found


def try_loss(config: Config, prefer_frozen: bool = True) -> None:
    """Tries `loss.custom` in a child process. Skipped with launcher.python, whose modules cannot be imported here."""
    if config.loss.custom and not config.launcher.python:
        processes.in_child(_try_loss, config, prefer_frozen)


def _try_loss(config: Config, prefer_frozen: bool) -> None:
    from keepstep.trainer.model.determinism import Watch
    from keepstep.trainer.model.loss import check_custom

    name = f"loss.custom._target_={config.loss.custom['_target_']}"
    with trying(config, f"{name} fails a trial", prefer_frozen), Watch() as watch:
        check_custom(config.loss, config.model.vocab)
    refuse_nondeterministic(config, name, watch.found)


def refuse_nondeterministic(config: Config, what: str, operators: Collection[str]) -> None:
    """Refuses nondeterministic `operators` at launch, since torch would refuse them in the job's first step."""
    if operators and config.is_deterministic and on_gpus(config):
        raise UserError(
            f"{what} uses {', '.join(operators)}, which torch cannot compute deterministically on a GPU. "
            "Use another operator, or set train.deterministic=false. A restart then changes the result."
        )


@contextmanager
def trying(config: Config, problem: str, prefer_frozen: bool) -> Iterator[None]:
    """Makes the user's files importable as a job will have them, and turns any exception into a UserError."""
    with tempfile.TemporaryDirectory() as folder:
        # A job gets copies of only these files, not the rest of their folder.
        for path in own_files(config, prefer_frozen):
            shutil.copy(path, folder)
        sys.path.insert(0, folder)
        try:
            yield
        except UserError:
            raise
        except ImportError as error:
            raise UserError(f"{problem}: {error}\nIt must be installed, or be in one file in this folder.") from None
        except Exception as error:  # the user's code may raise anything
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(folder)]
            place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
            hint = _META_HINT if "meta" in str(error).lower() and config.model.custom else ""
            raise UserError(f"{problem}: {error}{place}{hint}") from None
