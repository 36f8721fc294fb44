"""`keepstep.attach`, for a script's own loop."""

from typing import Any

from keepstep.attached.session import AttachedSession
from keepstep.integrations import deepspeed
from keepstep.worker import hosting
from keepstep.worker.framework import FrameworkSession


def attach(**objects: Any) -> AttachedSession:
    """Puts objects with `state_dict` and `load_state_dict` into the run's checkpoints, and restores them in place.

    Call it once on every rank, after the model is wrapped and the optimizer is made. A DeepSpeed engine brings its
    optimizer and its scheduler.
    """
    host = hosting.host
    if not host:
        return AttachedSession(objects)
    if isinstance(host.session, FrameworkSession) and host.is_in_framework:
        return host.session.guest(objects)
    session = AttachedSession(deepspeed.with_engines_unpacked(objects))
    host.connect(session)
    return session
