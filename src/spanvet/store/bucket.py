"""A folder on S3, or on a service like it that has conditional writes."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import IO, Any, cast

from obstore import exceptions
from obstore.fsspec import FsspecStore
from obstore.store import S3Store

from spanvet.errors import SpanvetError
from spanvet.store.files import Entry, Lock
from spanvet.store.lease import Lease

# Without one of these, the clients would ask a cloud's metadata address for credentials, unbidden.
_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
)
_CHANGED = "_changed"


def options() -> dict[str, str]:
    """What every library's client is told. Each reads the credentials from the environment itself."""
    if not any(map(os.environ.get, _CREDENTIALS)):
        raise SpanvetError(
            "A store on S3 needs credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or see docs/scale.md for roles and profiles."
        )
    found = {"aws_region": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        found |= {"aws_endpoint_url": endpoint, "aws_allow_http": str(endpoint.startswith("http://")).lower()}
    return found


def _client_settings(given: dict[str, str]) -> dict[str, Any]:
    return {
        "config": {name: value for name, value in given.items() if name != "aws_allow_http"},
        "client_options": {"allow_http": given.get("aws_allow_http") == "true"},
        # A sender waits for its answer meanwhile, and does its own retrying.
        "retry_config": {"max_retries": 5, "retry_timeout": timedelta(seconds=10)},
    }


@cache
def _client(bucket: str, *given: tuple[str, str], key_id: str | None) -> S3Store:
    return S3Store(bucket, **_client_settings(dict(given)))


def file_system() -> FsspecStore:
    """For DuckDB, whose own S3 support is an extension that it would download."""
    FsspecStore.clear_instance_cache()  # the credentials may have changed
    return FsspecStore("s3", **_client_settings(options()))


@dataclass(frozen=True)
class Bucket:
    bucket: str
    prefix: str  # empty, or with a slash at its end

    @staticmethod
    def at(url: str) -> Bucket:
        if not (parts := re.fullmatch(r"(?i:s3)://([a-z0-9][a-z0-9.-]+)((?:/[\w=-][\w.=-]*)*)/?", url, re.ASCII)):
            raise SpanvetError(
                "A store on S3 is named as s3://bucket/folder, with letters, digits and . _ - = in the folder's name. "
                "Credentials and the endpoint go in the AWS_ variables."
            )
        return Bucket(parts[1], f"{parts[2]}/".lstrip("/"))

    @property
    def address(self) -> str:
        return self.locate("").rstrip("/")

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    def __truediv__(self, name: str) -> Bucket:
        return Bucket(self.bucket, f"{self.prefix}{name}/")

    def locate(self, name: str) -> str:
        return f"s3://{self.bucket}/{self.prefix}{name}"

    @contextmanager
    def _asking(self) -> Iterator[S3Store]:
        try:
            yield _client(self.bucket, *options().items(), key_id=os.environ.get("AWS_ACCESS_KEY_ID"))
        except (exceptions.PreconditionError, exceptions.AlreadyExistsError) as error:
            raise FileExistsError(0, "another process changed the file first") from error
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            raise PermissionError(0, "S3 denied access; check the credentials and their rights") from error
        except exceptions.BaseError as error:
            raise OSError(0, _reason(str(error))) from error

    def list(self, prefix: str = "") -> list[Entry]:
        with self._asking() as s3:
            found = s3.list(self.prefix + prefix.rpartition("/")[0]).collect()
        entries = (Entry(f["path"].removeprefix(self.prefix), f["size"], f["last_modified"].timestamp()) for f in found)
        return sorted((entry for entry in entries if entry.name.startswith(prefix)), key=lambda entry: entry.name)

    def children(self) -> Iterator[str]:
        with self._asking() as s3:
            found = s3.list_with_delimiter(self.prefix)
        for path in (*found["common_prefixes"], *(file["path"] for file in found["objects"])):
            yield path.removeprefix(self.prefix)

    def has(self, name: str) -> bool:
        try:
            with self._asking() as s3:
                s3.head(self.prefix + name)
        except FileNotFoundError:
            return False
        return True

    def read(self, name: str) -> bytes:
        return self.read_tagged(name)[0]

    def read_tagged(self, name: str) -> tuple[bytes, str | None, float]:
        """With its ETag, and when it was written."""
        with self._asking() as s3:
            found = s3.get(self.prefix + name)
            tag, modified = found.meta["e_tag"], found.meta["last_modified"]
            return bytes(found.bytes()), tag, modified.timestamp()

    def open(self, name: str) -> IO[bytes]:
        """Data files have a few megabytes, so one request for all costs less than several for parts."""
        import pyarrow as pa

        return cast(IO[bytes], pa.BufferReader(self.read(name)))

    def write(self, name: str, data: Any) -> None:
        with self._asking() as s3:
            s3.put(self.prefix + name, bytes(data), use_multipart=False)

    def write_if(self, name: str, data: bytes, tag: str | None) -> None:
        """Raises FileExistsError unless the file still has that ETag or, for None, is not there."""
        with self._asking() as s3:
            s3.put(self.prefix + name, data, mode="create" if tag is None else {"e_tag": tag})

    def delete(self, name: str) -> None:
        with self._asking() as s3:
            s3.delete(self.prefix + name)

    def lock(self, name: str) -> Lock:
        return Lease(self, f"{name}.lock")

    def mark_changed(self) -> None:
        self.write(_CHANGED, repr(time.time()).encode())  # S3's own times are whole seconds

    def changed_at(self) -> float:
        try:
            return float(self.read(_CHANGED))
        except FileNotFoundError:
            return 0

    def now(self) -> float:
        """By the service's clock, which dates the files."""
        self.write("_clock", b"")
        return self.read_tagged("_clock")[2]

    def flush(self) -> None:
        """An object is durable once it can be seen."""

    def make_private(self) -> None:
        """The bucket's policy says who may read. This refuses a service on which locks would not hold."""
        self.write("_clock", b"")
        for tag in (None, '"0"'):
            try:
                self.write_if("_clock", b"", tag)
            except FileExistsError:
                continue
            raise OSError(0, "the service ignores conditional writes (If-Match and If-None-Match)")

    def is_writable(self) -> bool:
        return _is_writable(self, os.environ.get("AWS_ACCESS_KEY_ID"))


@cache
def _is_writable(folder: Bucket, key_id: str | None) -> bool:
    try:
        folder.now()
    except PermissionError:
        return False
    return True


def _reason(message: str) -> str:
    """The client's messages go on for pages."""
    if "NoSuchBucket" in message:
        return "there is no such bucket"
    said = re.search(r"<Message>(.*?)</Message>", message)
    return f"S3 answered: {said[1]}" if said else message.partition("\n")[0]
