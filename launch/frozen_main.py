"""The `__main__.py` of a run's frozen copy of the code. Every process of a job starts here.

Python's import system treats a storage error as a missing file, and would then import the installed keepstep, which may
be another version. It would also search the run folder for every other package. So this module lists the copy's modules
once, loads them by path, and takes the folder off `sys.path`.
"""

import importlib
import logging
import os
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType
from typing import TypeVar

T = TypeVar("T")

# The function that each helper process runs. Any other role is a command, such as `agent`.
_HELPERS = {
    "_forkserver": "keepstep.launch.agent.forkserver:main",
    "_worker": "keepstep.launch.agent.forkserver:new_worker",
    "_copier": "keepstep.launch.agent.copier:main",
    "_prepare": "keepstep.trainer.preprocess.array:task",
    "_wandb": "keepstep.launch.monitoring.wandb:follow",
}


def _retry_through_outage(read: Callable[[], T], final: tuple[type[OSError], ...]) -> T:
    """Retries through an outage, like `storage.Waiter`, which cannot be imported yet."""
    told = False
    while True:
        try:
            return read()
        except final:
            raise
        except OSError as error:
            if not told:
                print(f"keepstep: waiting for the run's code: {error}", file=sys.stderr, flush=True)
            told = True
            time.sleep(0.5)


def _modules(folder: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each module's name and file."""
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if name.endswith(".py"):
            yield (prefix + name.removesuffix(".py")).removesuffix(".__init__"), path
        elif name.isidentifier() and name != "__pycache__":
            yield from _modules(path, f"{prefix}{name}.")


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        """Retries even if the file is missing: it was listed earlier, so its file system must be unmounted."""
        return _retry_through_outage(lambda: SourceFileLoader.get_code(self, fullname), (PermissionError,))


class _Finder:
    def __init__(self, root: str) -> None:
        self._files = _retry_through_outage(lambda: dict(_modules(root)), (FileNotFoundError, PermissionError))

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        path = self._files.get(name)
        return spec_from_file_location(name, path, loader=_Loader(name, path)) if path else None


def _run(role: str, args: list[str]) -> None:
    from keepstep.launch import processes

    processes.follow_spawner()
    if role in _HELPERS:
        sys.exit(pkgutil.resolve_name(_HELPERS[role])(*args))
    else:
        from keepstep.launch import cli

        code = cli.dispatch([role, *args])
        logging.shutdown()
        sys.stdout.flush()
        os._exit(code)  # exit at once: a thread that hangs on storage must not keep the node allocated


if __name__ == "__main__":
    if sys.argv[0] == "-":  # this text came on standard input, from `processes.spawn`
        del sys.argv[0]
    else:
        del sys.path[0]
    finder = _Finder(os.path.abspath(sys.argv[0]))
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    if finder.find_spec("planted_faults"):  # only in a drill or a test
        from keepstep import faults

        importlib.import_module(faults.MODULE)
        faults.point("process_start", role=sys.argv[1])
    _run(sys.argv[1], sys.argv[2:])
