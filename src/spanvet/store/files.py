"""Where a store's files are: a folder on this machine or, in `bucket.py`, on S3."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from spanvet.errors import SpanvetError
from spanvet.store.durable import replace_bytes, sync

Address = Path | str  # a text is an s3:// URL


@dataclass(frozen=True)
class Entry:
    name: str  # within the folder that was listed
    size: int
    modified: float


class Lock(Protocol):
    """Among all processes that use a store. The thread that holds it may take it again."""

    @property
    def poll_interval(self) -> float: ...

    def acquire(self, *, blocking: bool = True) -> object:
        """Raises `filelock.Timeout` if it may not wait and another has the lock."""

    def release(self) -> None: ...

    def __enter__(self) -> object: ...

    def __exit__(self, kind: Any, error: Any, trace: Any, /) -> None: ...


class Folder(Protocol):
    """Names may have slashes. Every failure is an OSError, and what is written is durable on return."""

    @property
    def address(self) -> Address: ...

    @property
    def name(self) -> str: ...

    def __truediv__(self, name: str) -> Folder: ...

    def locate(self, name: str) -> Address:
        """A file's address, for the libraries that read it themselves."""

    def list(self, prefix: str = "") -> list[Entry]:
        """All files at any depth whose names begin with `prefix`, in order of name."""

    def children(self) -> Iterator[str]:
        """The names of the files and folders directly in it."""

    def has(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes: ...

    def open(self, name: str) -> Path | IO[bytes]:
        """For Arrow, to read parts of a file."""

    def write(self, name: str, data: Any) -> None:
        """Readers see the old bytes or the new, never a part."""

    def delete(self, name: str) -> None:
        """A file that is not there is no error."""

    def lock(self, name: str) -> Lock: ...

    def mark_changed(self) -> None: ...

    def changed_at(self) -> float:
        """No earlier than the last `mark_changed`, or 0 for a folder that is not there."""

    def flush(self) -> None:
        """Makes durable the names that another process has added."""

    def make_private(self) -> None:
        """Creates the folder, for its owner only."""

    def is_writable(self) -> bool: ...


def folder_at(place: str | os.PathLike[str]) -> Folder:
    if not (scheme := re.match(r"(\w+)://", os.fspath(place))):
        return LocalFolder(Path(place).expanduser().absolute())
    if scheme[1].lower() != "s3":
        raise SpanvetError(f"A store is a folder or an s3:// address, and cannot be at {scheme[0]}.")
    try:
        from spanvet.store.bucket import Bucket
    except ImportError as error:
        raise SpanvetError('A store on S3 needs the extra `s3`. In the clone: pip install ".[s3]"') from error
    return Bucket.at(os.fspath(place))


@dataclass(frozen=True)
class LocalFolder:
    address: Path

    @property
    def name(self) -> str:
        return self.address.name

    def __truediv__(self, name: str) -> LocalFolder:
        return LocalFolder(self.address / name)

    def locate(self, name: str) -> Path:
        return self.address / name

    def list(self, prefix: str = "") -> list[Entry]:
        entries = []
        for folder, _, names in os.walk(self.address / prefix.rpartition("/")[0]):
            within = Path(folder).relative_to(self.address)
            for name in (name for file in names if (name := (within / file).as_posix()).startswith(prefix)):
                with contextlib.suppress(FileNotFoundError):
                    found = self.locate(name).stat()
                    entries.append(Entry(name, found.st_size, found.st_mtime))
        return sorted(entries, key=lambda entry: entry.name)

    def children(self) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError):
            yield from (path.name for path in self.address.iterdir())

    def has(self, name: str) -> bool:
        return self.locate(name).exists()

    def read(self, name: str) -> bytes:
        return self.locate(name).read_bytes()

    def open(self, name: str) -> Path:
        return self.locate(name)

    def write(self, name: str, data: Any) -> None:
        (path := self.locate(name)).parent.mkdir(parents=True, exist_ok=True)
        replace_bytes(path, data)

    def delete(self, name: str) -> None:
        self.locate(name).unlink(missing_ok=True)

    def lock(self, name: str) -> Lock:
        from filelock import FileLock

        return FileLock(self.locate(f"{name}.lock"), poll_interval=0.005)

    def mark_changed(self) -> None:
        os.utime(self.address)

    def changed_at(self) -> float:
        try:
            return self.address.stat().st_mtime
        except FileNotFoundError:
            return 0

    def flush(self) -> None:
        sync(self.address)

    def make_private(self) -> None:
        self.address.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.address.chmod(0o700)

    def is_writable(self) -> bool:
        return os.access(self.address, os.W_OK)
