"""Records which run folder may write under a URL. A bucket has no locks, so `keepstep.json` there names the owner."""

import hashlib
import json
import uuid
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from keepstep.errors import UserError, warn
from keepstep.launch.records import configs
from keepstep.launch.remote import store
from keepstep.launch.remote.bucket import Bucket, BucketError
from keepstep.run import storage
from keepstep.run.folder import RunFolder

FORMAT = 1
_NAME = "keepstep.json"
_LAUNCH_SECONDS = 60


@dataclass(frozen=True)
class Owner:
    id: str  # the run's
    folder: str
    key: str  # a hash of the folder's secret, to distinguish folders with the same path on different clusters

    @classmethod
    def of(cls, run: RunFolder) -> "Owner":
        return cls(run.id, str(run.path), hashlib.sha256(run.secret()).hexdigest()[:16])


def read(bucket: Bucket) -> Owner | None:
    """The URL's owner. None if the file is absent or damaged: the checkpoints' manifests then identify the run."""
    try:
        plain = json.loads(bucket.read(_NAME))
        if plain["format"] != FORMAT:
            raise UserError(f"{bucket.url} has format {plain['format']}, from a newer release. Upgrade keepstep.")
        return Owner(plain["id"], plain["folder"], plain["key"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def run_id(bucket: Bucket) -> str | None:
    found = read(bucket)
    return found.id if found else store.run_of_checkpoints(bucket)


def write(bucket: Bucket, run: RunFolder) -> None:
    bucket.write(_NAME, _text(run))


def claim(bucket: Bucket, run: RunFolder, takes_over: bool) -> None:
    """Records this run as the URL's owner. Raises UserError if another launch has taken the URL since `check`."""
    if not bucket.entry(_NAME):
        try:
            return bucket.create(_NAME, _text(run))
        except BucketError:  # another launch was first, or the store has no conditional writes
            if bucket.entry(_NAME) and read(bucket) != Owner.of(run):
                raise UserError(f"{bucket.url} belongs to another run. Give another checkpoint.remote.url.") from None
    _check_owner(bucket, run, takes_over)
    write(bucket, run)


def _text(run: RunFolder) -> bytes:
    return json.dumps({"format": FORMAT, **asdict(Owner.of(run))}).encode()


def check(url: str, run: RunFolder, takes_over: bool = False) -> bool:
    """Raises UserError unless the run can write to `url` and is allowed to.

    Returns False if the bucket is unavailable, but the run already uses it and so may start without it.
    """
    bucket = Bucket(url)
    try:
        storage.within(_LAUNCH_SECONDS, partial(_check, bucket, run, takes_over))
    except OSError as error:
        problem = f"checkpoint.remote.url cannot be used: {storage.reason(error)}."
        is_known = run.exists() and configs.read(run).checkpoint.remote.url == url and not takes_over
        if not is_known or (isinstance(error, BucketError) and error.is_refusal):
            raise UserError(f"{problem} Check the bucket's name, the endpoint and the credentials.") from None
        warn(f"{problem} The run uploads once it is back.")
        return False
    return True


def require_access(url: str) -> None:
    """Raises OSError unless this machine can write and delete objects under `url`."""
    storage.within(_LAUNCH_SECONDS, partial(_probe, Bucket(url)))


def _probe(bucket: Bucket) -> None:
    bucket.write(name := f".keepstep-probe-{uuid.uuid4().hex}", b"probe")
    bucket.delete(name)


def _check(bucket: Bucket, run: RunFolder, takes_over: bool) -> None:
    _probe(bucket)
    _check_owner(bucket, run, takes_over)


def _check_owner(bucket: Bucket, run: RunFolder, takes_over: bool) -> None:
    owner, theirs = read(bucket), run_id(bucket)
    if theirs and not (storage.exists(run.marker) and theirs == run.id):
        is_abandoned = owner and owner.folder == str(run.path) and not store.run_of_checkpoints(bucket)
        if not is_abandoned:  # abandoned: an earlier run in this folder saved nothing, and was deleted
            raise UserError(
                f"{bucket.url} belongs to another run. Give another checkpoint.remote.url, "
                f"or continue that run: keepstep resume {bucket.url} run.dir=FOLDER"
            )
        return
    if not owner:
        return
    mine = Owner.of(run) if storage.exists(run.secret_file) else None
    was_moved = mine and mine.key == owner.key and not RunFolder(Path(owner.folder)).exists()
    if not (takes_over or owner == mine or was_moved):
        raise UserError(
            f"Another copy of this run, in {owner.folder}, writes to {bucket.url}. Give another checkpoint.remote.url, "
            f"or take its place: keepstep resume {bucket.url} run.dir={run.for_shell()}"
        )
