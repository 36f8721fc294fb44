"""Reads and writes the objects under one URL, through fsspec. Credentials come from the provider's default sources."""

import errno
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from keepstep.errors import StorageUnavailable, UserError
from keepstep.launch.config import secrets, urls
from keepstep.run import files

_S3_TRANSFERS = {"chunksize": 2**24, "max_concurrency": 8}  # for each file. s3fs takes larger parts where it must.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_WITHOUT_FOLDERS = (*_EXTRAS, "abfs", "az", "oci", "oss")  # on these, making a folder may make a bucket
# Keeps each open file system alive, by process and Bucket. If a forked child garbage-collected one, it would close its
# parent's connections.
_OPENED: dict[tuple[int, int], object] = {}


class BucketError(StorageUnavailable):
    """A request has failed. If `is_refusal`, a person has to change the URL or the credentials."""

    is_refusal = False


class Entry(NamedTuple):
    name: str  # relative to the bucket's URL
    size: int
    version: str  # changes with the contents


class Bucket:
    """The methods take names relative to the URL. They raise BucketError, or in a read FileNotFoundError."""

    def __init__(self, url: str, query: str = "") -> None:
        """`query` is added to each request to a web server."""
        self._whole_url, self._scheme = url.rstrip("/"), urlsplit(url).scheme
        self.url = urls.label(self._whole_url)
        self.is_signed, self._query = bool(query), f"?{query}" if query else ""
        if urlsplit(url).password:
            raise UserError("A URL must not hold a password, since it is recorded. Use the provider's own settings.")
        self._is_s3 = _EXTRAS.get(self._scheme) == "s3"
        self._transfers = _S3_TRANSFERS if self._is_s3 else {}
        self._open()

    def _open(self) -> None:
        """Opens the file system, which reads the credentials again."""
        import fsspec

        try:
            self._files, root = fsspec.url_to_fs(self._whole_url, skip_instance_cache=True, use_listings_cache=False)
        except ImportError as error:
            extra = _EXTRAS.get(self._scheme)
            remedy = f"pip install 'keepstep[{extra}]'" if extra else str(error)
            raise UserError(f"{self._scheme}:// needs another package: {remedy}") from None
        except Exception as error:  # an unknown scheme, or a file system that connects at once
            raise UserError(f"{self.url} cannot be opened: {error}") from None
        _OPENED[os.getpid(), id(self)] = self._files
        self._root = str(root).rstrip("/")

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._reading():
            return bytes(self._files.cat_file(self._path(name), start=start, end=end))

    def write(self, name: str, data: bytes) -> None:
        with self._writing(name):
            self._files.pipe_file(self._path(name), data)

    def create(self, name: str, data: bytes) -> None:
        """Fails if the object exists. Of several callers just one succeeds, where the store has conditional writes."""
        with self._writing(name), self._files.open(self._path(name), "xb") as file:
            file.write(data)

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file and folder that is directly in a folder, by its name. An absent folder has none."""
        with suppress(FileNotFoundError), self._reading():
            listed = self._files.ls(self._path(folder), detail=True)
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in listed}
        return {}

    def glob(self, pattern: str) -> list[Entry]:
        """The files that match."""
        with suppress(FileNotFoundError), self._reading():
            found = self._files.glob(self._path(pattern), detail=True)
            return [self._entry(path, info) for path, info in sorted(found.items()) if info["type"] == "file"]
        return []

    def entry(self, name: str) -> Entry | None:
        """The entry of the file `name`. None if it is absent or is not a file."""
        with suppress(FileNotFoundError), self._reading():
            info = self._files.info(self._path(name))
            return self._entry(self._path(name), info) if info["type"] == "file" else None
        return None

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._reading():
            self._files.rm_file(self._path(name))

    def delete_empty_folder(self, name: str) -> None:
        if self._scheme not in _WITHOUT_FOLDERS:
            with suppress(OSError):  # it holds a file of someone else's
                self._files.rmdir(self._path(name))

    def upload(self, path: Path, name: str, on_progress: Callable[[], object] = lambda: None) -> None:
        from fsspec.callbacks import Callback

        callback = Callback(hooks={"progress": lambda *_, **__: on_progress()})
        with self._writing(name):
            self._files.put_file(str(path), self._path(name), callback=callback, **self._transfers)

    def download(self, name: str, size: int, path: Path) -> None:
        """Raises BucketError unless it gets `size` bytes."""
        with self._reading():
            self._files.get_file(self._path(name), str(path), **self._transfers)
        if (received := path.stat().st_size) != size:
            raise self._error(f"{name} has {size:,} bytes, and its download {received:,}", is_refusal=False)
        files.sync(path)

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """Aborts the incomplete multipart uploads whose names `is_ours` accepts.

        S3 keeps their parts and bills for them, and no listing of objects shows them.
        """
        if not self._is_s3:
            return
        bucket, _, prefix = f"{self._root}/".partition("/")
        # A policy may forbid these two calls. That costs only storage, and must not stop the pruning.
        with self._reading(), suppress(PermissionError):
            listed = self._files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            for upload in listed.get("Uploads", []):
                if is_ours(upload["Key"].removeprefix(prefix)):
                    names = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                    self._files.call_s3("abort_multipart_upload", **names)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/") + self._query

    def _entry(self, path: str, info: dict[str, Any]) -> Entry:
        version = [info.get(key) for key in ("ETag", "etag", "generation", "mtime", "last_modified", "blob_id")]
        if not any(version):  # a plain web server. A file that has no version at all never counts as unchanged.
            version = [info.get("Last-Modified") or uuid.uuid4().hex]
        return Entry(path.removeprefix(self._root).removesuffix(self._query).lstrip("/"), info["size"], str(version))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, BucketError):
            raise
        except Exception as error:  # each provider's client has types of its own
            is_refusal = isinstance(error, PermissionError) or "Credential" in type(error).__name__
            if is_refusal:  # the credentials may have been renewed
                self._open()
            raise self._error(str(error) or type(error).__name__, is_refusal) from error

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            with self._reading():
                if self._scheme not in _WITHOUT_FOLDERS:
                    self._files.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
                yield
        except FileNotFoundError as error:  # in a write, this means that the bucket does not exist
            raise self._error(str(error), is_refusal=True) from error

    def _error(self, text: str, is_refusal: bool) -> BucketError:
        error = BucketError(errno.EIO, f"{self.url}: {secrets.in_urls(text).strip().rstrip('.')}")
        error.is_refusal = is_refusal
        return error
