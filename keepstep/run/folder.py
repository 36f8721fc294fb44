"""The run folder: the names of its files, its id and its secret. docs/reference/run-folder.md describes the format."""

import json
import secrets
import shlex
import uuid
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from keepstep.errors import UserError
from keepstep.run import files, storage

FORMAT = 1

T = TypeVar("T")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.marker = self.path / "run.json"
        self.config_file = self.path / "config.yaml"
        self.shareable_config = self.path / "config.shareable.yaml"
        self.secret_file = self.path / "secret"
        self.state = self.path / "state.json"
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "events.jsonl"
        self.ranks = self.path / "ranks.jsonl"
        self.nodes = self.path / "nodes.jsonl"
        self.code = self.path / "code"
        self.script = self.path / "script"
        self.compiled = self.path / "compiled"
        self.tokenizer = self.path / "tokenizer"
        self.init = self.path / "init"
        self.parent = self.path / "parent.json"
        self.scores = self.path / "scores"
        self.checkpoints = self.path / "checkpoints"
        self.jobs = self.path / "jobs"
        self.attempts = self.path / "attempts"
        self.logs = self.path / "logs"
        self._secret: bytes | None = None

    @classmethod
    def open(cls, path: str | Path) -> Self:
        folder = cls(path)
        if not folder.exists():
            raise UserError(f"{path} is not a run folder: it lacks run.json or config.yaml.")
        return folder

    def exists(self) -> bool:
        """Whether the folder holds a run. The config is written last, so an interrupted setup does not count."""
        return storage.exists(self.marker) and storage.exists(self.config_file)

    def for_shell(self) -> str:
        """The path as a user would type it here: quoted, and relative if it is under the working folder."""
        inside = self.path.is_relative_to(Path.cwd())
        return shlex.quote(str(self.path.relative_to(Path.cwd()) if inside else self.path))

    def while_mounted(self, operation: Callable[[], T]) -> T:
        """Runs `operation`. Raises OSError in place of its result or error if the run folder has vanished."""
        storage.require_mounted(self.marker)
        try:
            return operation()
        finally:
            storage.require_mounted(self.marker)

    def retry(self, waiter: storage.Waiter, what: str, operation: Callable[[], T]) -> T:
        """Repeats an operation on the folder until its storage is mounted and works. `what` names it for people."""
        return waiter.retry(what, lambda: self.while_mounted(operation), final=())

    def make(self) -> None:
        """Creates what is missing, which in a copied run may be the empty folders and the secret."""
        self.path.mkdir(parents=True, exist_ok=True)
        files.create(self.marker, json.dumps({"format": FORMAT, "id": uuid.uuid4().hex}))
        files.create(self.secret_file, secrets.token_hex(32), mode=0o600)
        self.secret_file.chmod(0o600)
        for folder in (self.checkpoints, self.jobs, self.attempts, self.logs):
            folder.mkdir(exist_ok=True)

    @cached_property
    def id(self) -> str:
        return str(files.read_json(self.marker)["id"])

    def secret(self) -> bytes:
        """The key that authenticates connections. It is cached, so that they can be made during a storage outage."""
        if self._secret is None:
            self._secret = storage.retry_briefly(self.secret_file.read_bytes)
        return self._secret
