"""Chooses the libraries that the fork server imports for a script, so that a restart does not import them again.

The choice follows from the project's source alone. So each attempt, the first included, finds the same modules loaded.
"""

import ast
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

log = logging.getLogger(__name__)

# Libraries that are slow to import and safe to fork, with the modules that hold most of that time
_LIBRARIES = {
    "accelerate": ["accelerate"],
    "datasets": ["datasets"],
    "deepspeed": ["deepspeed.runtime.zero.muon.muon_optimizer"],  # each engine imports that, and it imports Inductor
    "lightning": ["lightning.pytorch"],
    "llamafactory": ["transformers.trainer", "datasets", "peft"],
    "peft": ["peft"],
    "pytorch_lightning": ["pytorch_lightning"],
    "torchvision": ["torchvision"],
    "transformers": ["transformers.modeling_utils", "transformers.trainer"],
    "trl": ["transformers.trainer", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"],
}
# Those libraries read these variables as they are imported, so a project that sets one must import them itself.
_VARIABLE = r"""["'](?:HF_|HUGGING_?FACE_|TRANSFORMERS_|DATASETS_|DS_|XDG_|USE_)\w+["']"""
_SETS_VARIABLE = re.compile(rf"environ\[{_VARIABLE}\]\s*=(?!=)|(?:setdefault|putenv)\(\s*{_VARIABLE}")
_SETS_ANY_VARIABLE = re.compile(r"""environ\[[^"'\]]+\]\s*=(?!=)|environ\.update\(|environ\s*\|=|load_dotenv\(""")


def modules(command: Sequence[str], files: Sequence[Path]) -> list[str]:
    """The dotted names to import. Of the project's Python `files`, only those that the command imports count."""
    by_name = _by_dotted_name(files)
    pending = _first_modules(command)
    imported = {"deepspeed"} if any("deepspeed" in word for word in command[1:]) else set()  # as in --deepspeed FILE
    classes: set[str] = set()  # transformers imports the module of each class only when the class is named
    obstacles: list[str] = []  # the reasons to preload nothing
    while pending:
        module = pending.pop()
        if module.partition(".")[0] == "keepstep":
            continue
        imported.add(module.partition(".")[0])
        if re.fullmatch(r"transformers\.[A-Z]\w+", module):
            classes.add(module)
        parts = tuple(module.lstrip(".").split("."))
        for file in [file for count in range(len(parts)) for file in by_name.pop(parts[: count + 1], [])]:
            text = file.read_text(errors="replace")
            if match := _SETS_VARIABLE.search(text) or _SETS_ANY_VARIABLE.search(text):
                line = text.count("\n", 0, match.start()) + 1
                obstacles.append(
                    f"{file}:{line} may set a variable that they read at import. Set it with launcher.env.NAME=VALUE."
                )
            pending += _imports(text)
    if "unsloth" in imported:
        obstacles.append("The script imports unsloth, which patches them as they are imported.")
    listed = [module for library, slow_modules in _LIBRARIES.items() if library in imported for module in slow_modules]
    if imported & _LIBRARIES.keys() and obstacles:
        libraries = ", ".join(library for library in _LIBRARIES if library in imported)
        log.warning("Restarts are slower, since these libraries are not preloaded: %s. %s", libraries, obstacles[-1])
        return []
    # Accelerate imports deepspeed, if that is installed, when it first unwraps a model.
    last = ["deepspeed"] if imported & {"accelerate", "llamafactory", "transformers", "trl"} else []
    return [*listed, *sorted(classes), *last]


def _first_modules(command: Sequence[str]) -> list[str]:
    if command[0] == "-m":
        return [f"{command[1]}.__main__"]
    if Path(command[0]).is_absolute():
        return [Path(command[0]).stem]
    # A console script such as `accelerate launch` may go on to run a file.
    named = [Path(word).stem for word in command[1:] if word.endswith(".py")]
    return [entry.module for entry in metadata.entry_points(group="console_scripts", name=command[0])] + named


def _by_dotted_name(files: Sequence[Path]) -> dict[tuple[str, ...], list[Path]]:
    """Each file under every name that it could be imported by, since any folder above it may be on `sys.path`."""
    by_name: defaultdict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file in files:
        parts = (file.parent if file.stem == "__init__" else file.with_suffix("")).parts
        for first in range(len(parts)):
            by_name[parts[first:]].append(file)
    return by_name


def _imports(source: str) -> Iterator[str]:
    """The dotted names that a file imports, at any depth. A relative one starts with a dot."""
    try:
        nodes = ast.walk(ast.parse(source.removeprefix("\ufeff")))
    except (SyntaxError, ValueError):  # the worker that imports the file reports that
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)
