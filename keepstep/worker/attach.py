"""`keepstep.attach`, and its link to the worker that is running the script."""

import signal
from dataclasses import dataclass
from typing import Any

import torch

from keepstep import world
from keepstep.attached.link import AttachSettings
from keepstep.attached.session import AttachedSession
from keepstep.errors import UserError
from keepstep.protocol import messages
from keepstep.protocol.client import AgentClient
from keepstep.run.folder import RunFolder
from keepstep.session import WorkerContext


@dataclass
class Host:
    """The worker around a script. A script calls `attach` with no handle on it, so it is this process's one global."""

    run: RunFolder
    client: AgentClient
    start: messages.StartTraining
    placement: messages.Placement
    store: messages.Address
    settings: AttachSettings
    session: AttachedSession | None = None


host: Host | None = None  # None under plain python or torchrun


def attach(**objects: Any) -> AttachedSession:
    """Puts objects with `state_dict` and `load_state_dict` into the run's checkpoints, and restores them in place.

    Call it once on every rank, after the model is wrapped and the optimizer is made.
    """
    session = AttachedSession(objects)
    if host:
        connect(host, session)
    return session


def connect(host: Host, session: AttachedSession) -> None:
    if host.session:
        raise UserError("attach was called twice. Give all objects to one call.")
    host.session = session
    signal.signal(signal.SIGTERM, host.client.note_signal)
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")
    host.client.send(messages.Attached(device.type))
    own_world = world.join_beside(host.store, host.placement.rank, host.start.ranks, device)
    session.connect(WorkerContext(host.run, own_world, host.client, host.start, host.placement), host.settings)
