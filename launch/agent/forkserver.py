"""The entry point of the fork server: imports what the workers need, and then serves the agent."""

import gc
import importlib
import logging
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from keepstep.launch import processes
from keepstep.launch.config import LaunchConfig
from keepstep.launch.records import configs
from keepstep.protocol.channel import Channel
from keepstep.run import storage
from keepstep.run.folder import RunFolder
from keepstep.worker.forkserver import ForkServer

log = logging.getLogger(__name__)


def main(fd: str, run_dir: str) -> None:
    agent = processes.helper_channel(fd)
    gc.disable()  # an import makes many objects, and frees few
    from keepstep.worker import gpu_driver

    run = RunFolder(run_dir)
    config = _read_once(run)
    worker = importlib.import_module(config.workload.worker_module)

    def worker_main() -> Callable[[Channel], None]:
        if gpu_driver.is_started():
            log.warning("An import has started the GPU driver. So each worker is a new process, which is slower.")
            return partial(_exec_new_interpreter, run)
        return partial(worker.main, run=run, config=config)

    try:
        with gpu_driver.answering_without_it():
            worker.preload(run, config)
    except Exception as error:  # a worker hits it again and reports it. A dead server would get the node blamed.
        log.warning("Workers will do some imports by themselves: %r", error)
    gc.freeze()  # otherwise garbage collection in a child would write to, and so copy, the pages of all imports
    gc.enable()
    ForkServer(agent, worker_main).serve()


def new_worker(fd: str, run_dir: str) -> None:
    """The entry point of a worker that starts as a new interpreter, because a plain fork could not use the GPU."""
    run = RunFolder(run_dir)
    config = _read_once(run)
    os.set_inheritable(int(fd), False)
    worker = importlib.import_module(config.workload.worker_module)
    worker.main(Channel(socket.socket(fileno=int(fd))), run, config)


def _exec_new_interpreter(run: RunFolder, agent: Channel) -> NoReturn:
    """Replaces this forked process with a new interpreter.

    It keeps its pid and parent, and drops the GPU driver's state.
    """
    agent.socket.set_inheritable(True)
    command = processes.command(run, "_worker", str(agent.socket.fileno()), str(run.path))
    os.execv(command[0], command)


def _read_once(run: RunFolder) -> LaunchConfig:
    """Reads all that a worker needs of the run folder, so that workers can start during an outage.

    It has its own retry loop, since a `storage.Waiter` would start a thread.
    """
    while True:
        try:
            run.secret()
            return configs.read(run)
        except OSError as error:
            if error.errno not in storage.OUTAGE_ERRNOS:
                raise
        time.sleep(0.5)
