"""Runs a user's training script in a forked worker, as torchrun would run it in a new process."""

import atexit
import os
import pkgutil
import random
import runpy
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from keepstep import world
from keepstep.attached.link import AttachSettings
from keepstep.errors import UserError
from keepstep.protocol import messages
from keepstep.protocol.client import AgentClient, AlreadyReported
from keepstep.run.folder import RunFolder
from keepstep.utils import threads
from keepstep.worker import hosting, opening, overwriting

_ATEXIT_SECONDS = 5  # after an exception. The report must not wait for a handler that needs the other ranks.
_SCHEDULERS_SIGTERM_SECONDS = 5


@dataclass(frozen=True)
class Script:
    command: Sequence[str]  # a file's absolute path, -m and a module, or a console script's name; then the arguments
    resume_args: Sequence[str]
    may_overwrite: bool
    folder: Path  # the working folder
    project: Path  # the folder that was frozen
    copy: Path  # of the project, in the run folder
    named_files: Mapping[Path, Path]  # for each config file that the arguments name, the place of its frozen copy
    seed: int
    local_ranks: int
    max_restarts: int
    attach_settings: AttachSettings
    prepare: Callable[["Script"], None]  # is called in the worker, just before the script

    def frozen(self, path: str | Path) -> Path:
        """Where the copy has this path, if it is in the project."""
        is_inside = Path(path).is_relative_to(self.project)
        return self.copy / Path(path).relative_to(self.project) if is_inside else Path(path)


def run(
    script: Script, folder: RunFolder, client: AgentClient, start: messages.StartTraining, placement: messages.Placement
) -> None:
    """Returns if the script has succeeded. The caller must then exit the interpreter, which runs `atexit`."""
    if placement.rank == 0:
        store = world.open_store(placement.bind, placement.host, start.ranks)
        atexit.register(lambda: store)  # keeps the store up until the script's own handlers have run
        address = placement.host, store.port
        client.send(messages.StoreOpened(address, device=""))
    else:
        address = client.receive(messages.StoreAddress).address
    os.environ.update(_torchrun_variables(script, start, placement, address))
    _reset_process()
    _seed(script.seed, placement.rank)
    host = hosting.host = hosting.Host(folder, client, start, placement, address, script.attach_settings)
    signals = _Signals(host)
    if script.named_files:
        opening.watch(opening.FrozenFiles(script.named_files))
    if start.script_began:
        script = replace(script, command=[*script.command, *script.resume_args])
        if not script.may_overwrite:
            opening.watch(overwriting.Guard(client, start.script_began, lambda: bool(host.session)))
    try:
        os.chdir(script.folder)
        script.prepare(script)
        run_as_main(script, script.command)
    except SystemExit as error:
        if error.code not in (None, 0):
            # Hydra and argparse catch an exception, print it, and exit with a bare code.
            cause = error.__context__ if isinstance(error.code, int) else None
            _report(cause if isinstance(cause, Exception) else error, client)
    except BaseException as error:
        _report(error, client)
    signals.report()  # so that an exit after a signal is not taken for the end of the training
    if host.session and not host.session.is_finished:
        text = f"The script ended after step {host.session.step} without calling session.finish()."
        _report(UserError(text), client)


def _torchrun_variables(
    script: Script, start: messages.StartTraining, placement: messages.Placement, address: messages.Address
) -> dict[str, str]:
    local_rank = placement.rank - start.first_rank
    variables = {
        "RANK": placement.rank,
        "WORLD_SIZE": start.ranks,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": script.local_ranks,
        "GROUP_RANK": start.first_rank // script.local_ranks,
        "GROUP_WORLD_SIZE": start.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": placement.rank,
        "ROLE_WORLD_SIZE": start.ranks,
        "MASTER_ADDR": address[0],
        "MASTER_PORT": address[1],
        "TORCHELASTIC_USE_AGENT_STORE": True,  # so all ranks connect to the store that is already open
        "TORCHELASTIC_RUN_ID": start.run_id,
        "TORCHELASTIC_RESTART_COUNT": start.restarts,
        "TORCHELASTIC_MAX_RESTARTS": script.max_restarts,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    if first_gpu := placement.gpu - local_rank:  # several local nodes share this machine's GPUs
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible is not None else map(str, range(first_gpu + script.local_ranks))
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(list(names)[first_gpu:][: script.local_ranks])
    return {name: str(value) for name, value in variables.items()}


def _reset_process() -> None:
    """Undoes what a fork inherits, and a new process would not."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=True, line_buffering=True)  # type: ignore[union-attr]


def _seed(seed: int, rank: int) -> None:
    """Gives a script that sets no seed the same draws at each attempt. Ranks differ, as they do under torchrun."""
    random.seed(f"{seed} {rank}")
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(63))


def _use_frozen_project(script: Script, command: Sequence[str]) -> None:
    """Makes imports find the frozen copy of the project."""
    if command[0] == "-m":
        sys.path.insert(0, str(script.folder))
    elif os.path.isabs(command[0]):
        sys.path.insert(0, os.path.dirname(command[0]))
    for index, entry in enumerate(sys.path):  # PYTHONPATH and editable installs may also lead into the project
        path = Path(entry).resolve()
        if path.is_relative_to(script.project) and script.frozen(path).resolve().is_relative_to(script.copy):
            sys.path[index] = str(script.frozen(path))
            _forget_modules_hidden_by(sys.path[index])


def _forget_modules_hidden_by(folder: str) -> None:
    """A project may have a module with the name of one that the fork server has imported, such as `datasets`."""
    hidden = {module.name for module in pkgutil.iter_modules([folder])} - sys.stdlib_module_names - {"keepstep"}
    for name in [name for name in sys.modules if name.partition(".")[0] in hidden]:
        del sys.modules[name]


def run_as_main(script: Script, command: Sequence[str]) -> None:
    """The script stays `__main__` until the interpreter exits, which then closes the files that it has left open."""
    _use_frozen_project(script, command)
    main = sys.modules["__main__"] = ModuleType("__main__")
    sys.argv = list(command)
    if command[0] == "-m":
        del sys.argv[0]
        runpy._run_module_as_main(command[1])  # type: ignore[attr-defined]
    elif os.path.isabs(command[0]):
        main.__file__ = path = str(script.frozen(command[0]))
        main.__loader__ = SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    else:
        sys.exit(metadata.entry_points(group="console_scripts")[command[0]].load()())


class _Signals:
    """For a script that has not attached: reports the signals that its own handlers take, and sends it SIGTERM."""

    def __init__(self, host: hosting.Host) -> None:
        self._host, self._lock = host, threading.Lock()
        self._has_sigterm = False
        self._pipe, writing_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writing_end, warn_on_full_buffer=False)  # gets the number of each signal that is handled
        os.register_at_fork(after_in_child=self._leave_child_alone)
        threads.essential(self._watch)

    def report(self) -> None:
        with self._lock, suppress(BlockingIOError):  # no signal has come
            for number in set(os.read(self._pipe, 2**16)) & {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}:
                if not (self._has_sigterm or self._host.session):
                    self._host.client.send(messages.SignalReceived(signal.Signals(number).name))
                self._has_sigterm |= number == signal.SIGTERM

    def _watch(self) -> None:
        while not self._host.client.stop_requested:
            self.report()
            time.sleep(0.05)
        if self._host.client.sigterm_is_coming:  # it reaches the nodes one by one, and many scripts die of a second
            time.sleep(_SCHEDULERS_SIGTERM_SECONDS)
        self.report()
        with self._lock:
            # A session stops the script itself. The scheduler may have sent every process SIGTERM already.
            if not (self._host.session or self._has_sigterm):
                self._has_sigterm = True
                os.kill(os.getpid(), signal.SIGTERM)

    def _leave_child_alone(self) -> None:
        """A process that the script forks, such as a pool's, is no worker, and must die of SIGTERM as usual."""
        hosting.host = None
        signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) == self._host.client.note_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _report(error: BaseException, client: AgentClient) -> None:
    """Reports an exception or a failing exit, with the traceback from the script's first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    print(text, end="", file=sys.stderr)
    threads.background(atexit._run_exitfuncs).join(_ATEXIT_SECONDS)
    first_line = str(error).strip().partition("\n")[0].removesuffix(".")
    client.send(messages.WorkerError(f"{type(error).__name__}: {first_line}".removesuffix(": "), traceback=text))
    raise AlreadyReported
