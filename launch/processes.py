"""Starts child processes that run a run's frozen code, and that never outlive their parent."""

import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, TypeVar

from keepstep.protocol.channel import Channel
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.worker import forkserver

log = logging.getLogger(__name__)

WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # the run saves, and goes on in a new job
# Every signal that makes the run save. See leader/watch/alarms.py.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *WARNING_SIGNALS)
_PARENT = "KEEPSTEP_PARENT"

T = TypeVar("T")


def command(run: RunFolder, *args: str, python: str | None = None) -> list[str]:
    """The command line that runs the frozen code. -P keeps the working folder off the path."""
    return [python or sys.executable, "-P", str(run.code), *args]


def call(run: RunFolder, *args: str) -> tuple[int, bool]:
    """Has the frozen code run a command, whatever its version, and passes signals on to it.

    Returns the exit code, and whether a signal has told the command to stop.
    """
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        child.send_signal(number)

    env = {**os.environ, _PARENT: str(os.getpid())}
    with subprocess.Popen(command(run, *args), env=env, start_new_session=True) as child, ExitStack() as stack:
        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        code = child.wait()
    is_stopped = any(number not in WARNING_SIGNALS for number in received)
    return code if code >= 0 else 128 - code, is_stopped


def spawn(run: RunFolder, *args: str, env: dict[str, str], **options: Any) -> "subprocess.Popen[bytes]":
    """Starts the frozen code. Call it from a long-lived thread: the child dies with the thread that started it.

    The child has its own session, so it gets no Ctrl-C from the terminal, only the signals that its parent passes on.
    """
    env = {**os.environ, **env, _PARENT: str(os.getpid())}
    with open(os.memfd_create("keepstep-main"), "w+b") as script:
        script.write(_entry_script())
        script.seek(0)
        argv = [sys.executable, "-P", "-", str(run.code), *args]
        return subprocess.Popen(argv, env=env, stdin=script, start_new_session=True, **options)


@cache
def _entry_script() -> bytes:
    """The source of `frozen_main`, which `spawn` gives the child as its stdin.

    If Python had to open the file itself, a storage error would make it exit.
    """
    path = Path(__file__).with_name("frozen_main.py")
    return storage.Waiter().retry(f"reading {path}", path.read_bytes)


def spawn_helper(
    run: RunFolder, role: str, *args: str, env: dict[str, str], fds: tuple[int, ...] = ()
) -> "tuple[subprocess.Popen[bytes], Channel]":
    mine, theirs = socket.socketpair()
    with theirs:
        process = spawn(run, role, str(theirs.fileno()), *args, env=env, pass_fds=(theirs.fileno(), *fds))
    return process, Channel(mine)


def kill_helper(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        log.info("Process %d has outlived SIGKILL, so it probably hangs on storage. It is left behind.", process.pid)


def helper_channel(fd: str) -> Channel:
    """Opens a helper process's end of its channel, and makes the process ignore stop signals.

    Schedulers send those to every process, and only the leader decides what they mean.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.set_inheritable(int(fd), False)
    return Channel(socket.socket(fileno=int(fd)))


def in_child(function: Callable[..., T], *args: Any) -> T:
    """Calls the function in a fork, so that this process keeps none of what it imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), forkserver.die_with, (os.getpid(),)) as child:
        return child.submit(function, *args).result()


def in_child_without_torch(function: Callable[..., T], *args: Any) -> T:
    return in_child(partial(_without_torch, function), *args)


def _without_torch(function: Callable[..., T], *args: Any) -> T:
    hide_torch()
    return function(*args)


def hide_torch() -> None:
    """Makes torch unimportable, in a process that only tokenizes.

    transformers imports torch if it finds it, which takes seconds.
    """
    sys.meta_path[:] = [_FinderWithoutTorch if finder is PathFinder else finder for finder in sys.meta_path]


class _FinderWithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, fullname: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        return None if fullname == "torch" else super().find_spec(fullname, *args, **kwargs)


def follow_spawner() -> None:
    if parent := os.environ.pop(_PARENT, None):
        forkserver.die_with(int(parent))


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}"
