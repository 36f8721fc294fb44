"""Links a session to the worker that is running the script."""

import signal
from dataclasses import dataclass

import torch

from keepstep import world
from keepstep.attached.link import AttachSettings, Framework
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
    is_in_framework: bool = False  # a framework's call for training is under way

    def connect(self, session: AttachedSession, framework: Framework | None = None) -> None:
        if self.session:
            raise UserError("attach was called twice. Give all objects to one call.")
        self.session = session
        signal.signal(signal.SIGTERM, self.client.note_signal)
        has_gpu = torch.cuda.is_initialized()
        device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
        self.client.send(messages.Attached(device.type))
        own_world = world.join_beside(self.store, self.placement.rank, self.start.ranks, device)
        worker = WorkerContext(self.run, own_world, self.client, self.start, self.placement)
        session.connect(worker, self.settings, framework)


host: Host | None = None  # None under plain python or torchrun
