"""The objects under one URL, through fsspec. Credentials come from the provider's own chain."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from keepstep.errors import StorageUnavailable, UserError
from keepstep.utils import threads

_PART_BYTES = 2**24
_MOST_PARTS = 10_000  # S3's limit for one object
_STREAMS = 8  # for each file. So 128 MiB are in flight, up to files of 156 GiB.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_WITHOUT_FOLDERS = (*_EXTRAS, "abfs", "az", "oci", "oss")  # on these, making a folder may make a bucket
_OPENED: list[object] = []  # a forked child that collected one as garbage would close its parent's connections


class BucketError(StorageUnavailable):
    """A request has failed. If `is_refusal`, a person has to change the URL or the credentials."""

    is_refusal = False


class Entry(NamedTuple):
    name: str  # relative to the bucket's URL
    size: int
    version: str  # changes with the contents


class Bucket:
    """The methods take names relative to the URL. They raise BucketError, or in a read FileNotFoundError."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url, self._scheme = url.rstrip("/"), urlsplit(url).scheme
        if urlsplit(url).password:
            raise UserError("A URL must not hold a password, since it is recorded. Use the provider's own settings.")
        try:
            self._files, root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        except ImportError as error:
            extra = _EXTRAS.get(self._scheme)
            remedy = f"pip install 'keepstep[{extra}]'" if extra else str(error)
            raise UserError(f"{self._scheme}:// needs another package: {remedy}") from None
        except Exception as error:  # an unknown scheme, or a file system that connects at once
            raise UserError(f"{url} cannot be opened: {error}") from None
        _OPENED.append(self._files)
        self._root = str(root).rstrip("/")
        self._is_s3 = _EXTRAS.get(self._scheme) == "s3"

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._reading():
            return bytes(self._files.cat_file(self._path(name), start=start, end=end))

    def write(self, name: str, data: bytes) -> None:
        with self._writing(name):
            self._files.pipe_file(self._path(name), data)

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
            return [self._entry(path, about) for path, about in sorted(found.items()) if about["type"] == "file"]
        return []

    def entry(self, name: str) -> Entry | None:
        """None unless it is a file."""
        with suppress(FileNotFoundError), self._reading():
            about = self._files.info(self._path(name))
            return self._entry(self._path(name), about) if about["type"] == "file" else None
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

        with self._writing(name):
            if self._is_s3 and path.stat().st_size > _PART_BYTES:
                self._upload_in_parts(path, name, on_progress)
            else:
                callback = Callback(hooks={"progress": lambda *_, **__: on_progress()})
                self._files.put_file(str(path), self._path(name), callback=callback)

    def _upload_in_parts(self, path: Path, name: str, on_progress: Callable[[], object]) -> None:
        """Keeps all streams busy, where s3fs waits for each batch of parts. `abort_uploads` clears up a failure."""
        bucket, _, key = self._path(name).partition("/")
        size, call = path.stat().st_size, partial(self._files.call_s3, Bucket=bucket, Key=key)
        part_bytes, upload = max(_PART_BYTES, -(-size // _MOST_PARTS)), call("create_multipart_upload")["UploadId"]
        parts: list[dict[str, Any]] = [{"PartNumber": number + 1} for number in range(-(-size // part_bytes))]
        with path.open("rb") as file:

            def send(part: dict[str, Any]) -> None:
                data = os.pread(file.fileno(), part_bytes, (part["PartNumber"] - 1) * part_bytes)
                part["ETag"] = call("upload_part", UploadId=upload, Body=data, **part)["ETag"]
                on_progress()

            threads.for_each(send, parts, _STREAMS)
        call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})

    def download(self, name: str, size: int, path: Path) -> None:
        """Fetches parts in parallel. Errors of the local disk stay what they are."""
        with path.open("wb") as out:

            def fetch(start: int) -> None:
                data = self.read(name, start, min(start + _PART_BYTES, size))
                rest = memoryview(data)
                while rest:
                    rest = rest[os.pwrite(out.fileno(), rest, start + len(data) - len(rest)) :]

            threads.for_each(fetch, range(0, size, _PART_BYTES), _STREAMS)
            os.fsync(out.fileno())

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """S3 keeps, and bills for, the parts of an upload that was never completed. No listing shows them."""
        if not self._is_s3:
            return
        bucket, _, prefix = f"{self._root}/".partition("/")
        with self._reading():
            for upload in self._files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get(
                "Uploads", []
            ):
                if is_ours(upload["Key"].removeprefix(prefix)):
                    self._files.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _entry(self, path: str, about: dict[str, Any]) -> Entry:
        version = [about.get(key) for key in ("ETag", "etag", "generation", "mtime", "last_modified", "blob_id")]
        return Entry(path.removeprefix(self._root).lstrip("/"), about["size"], str(version))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, BucketError):
            raise
        except Exception as error:  # each provider's client has types of its own
            is_refusal = isinstance(error, PermissionError) or "Credential" in type(error).__name__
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
        error = BucketError(errno.EIO, f"{self.url}: {text.strip().rstrip('.')}")
        error.is_refusal = is_refusal
        return error
