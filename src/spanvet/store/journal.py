"""Holds decoded requests on disk from their acknowledgement until they are in a table.

A segment is a run of records: a header (length, CRC-32, table), then the rows as a compressed Arrow stream.
Only one writer appends to a segment, and never after a failed write, so a crash can tear only its last record.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import re
import struct
import threading
import time
import uuid
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from spanvet.store.durable import sync
from spanvet.store.files import Entry, Folder, LocalFolder

if TYPE_CHECKING:
    import pyarrow as pa

Record = tuple[str, "pa.Table"]  # the name of a table, and rows for it

_HEADER = struct.Struct("<QI8s")
_RECORD_START = re.compile(rb"(?:spans|logs\0)\0{3}(?=\xff{4})")  # the end of a header, before an Arrow stream
_SEGMENT_BYTES = 16 << 20
_KEPT_BYTES = 80 << 20
_log = logging.getLogger(__name__)


class Journal(ABC):
    """A segment is named without its suffix, which says whether it is open, sealed or damaged."""

    def __init__(self, files: Folder) -> None:
        self._files = files
        self.keeps_rows = False  # of the newest segments, which spares reading them back if this process moves them
        self._kept: dict[str, list[Record]] = {}
        self._kept_bytes: dict[str, int] = {}

    @abstractmethod
    def _write(self, record: Record, packed: pa.Buffer) -> None: ...

    @abstractmethod
    def seal(self) -> list[str]:
        """Ends all segments, whichever process writes them, and returns them oldest first."""

    @abstractmethod
    def _contents(self, segments: Sequence[str]) -> Iterator[bytes]: ...

    def append(self, table: str, rows: pa.Table) -> int:
        """Returns the record's size once it is durable."""
        import pyarrow as pa

        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
            writer.write_table(rows)
        self._write((table, rows), packed := sink.getvalue())
        return int(packed.size)

    def _keep(self, segment: str, record: Record, *, is_new: bool) -> None:
        """Call it under a lock. A segment is kept whole or not at all."""
        if is_new and self.keeps_rows:
            self._kept[segment], self._kept_bytes[segment] = [], 0
        if (records := self._kept.get(segment)) is not None:
            records.append(record)
            self._kept_bytes[segment] += record[1].get_total_buffer_size()
        while sum(self._kept_bytes.values()) > _KEPT_BYTES or len(self._kept_bytes) > 256:
            del self._kept_bytes[oldest := next(iter(self._kept_bytes))]
            self._kept.pop(oldest, None)

    def _waiting(self) -> list[Entry]:
        return [entry for entry in self._files.list() if entry.name.endswith((".open", ".sealed"))]

    def size(self) -> int:
        """The bytes that wait for a table."""
        return sum(entry.size for entry in self._waiting())

    def is_empty(self) -> bool:
        return not any(name.endswith((".open", ".sealed")) for name in self._files.children())

    def damaged(self) -> list[str]:
        """The files that were set aside, by their names in the folder `journal`."""
        return sorted(name for name in self._files.children() if name.endswith(".damaged"))

    def remove(self, segments: Sequence[str]) -> None:
        for segment in segments:
            self._files.delete(f"{segment}.sealed")

    def read(self, segments: Sequence[str]) -> Iterator[tuple[str, list[Record]]]:
        """Each sealed segment with its records."""
        for first in range(0, len(segments), 16):
            kept = {segment: list(self._kept.pop(segment, ())) for segment in segments[first : first + 16]}
            contents = self._contents([segment for segment, records in kept.items() if not records])
            for segment in list(kept):
                yield segment, kept.pop(segment) or list(self._records(segment, next(contents)))

    def _records(self, segment: str, content: bytes) -> Iterator[Record]:
        """A damaged segment is also kept aside."""
        import pyarrow as pa

        data, offset = pa.py_buffer(content), 0
        while offset + _HEADER.size <= data.size:
            size, checksum, table = _HEADER.unpack_from(data, offset)
            start = offset + _HEADER.size
            is_whole = 0 < size <= data.size - start
            if is_whole and _checksum(segment, table, record := data.slice(start, size)) == checksum:
                yield table.rstrip(b"\0").decode(), pa.ipc.open_stream(record).read_all()
                offset = start + size
                continue
            following = _RECORD_START.search(content, start)
            has_wrong_length = not is_whole and _checksum(segment, table, data.slice(start)) == checksum
            if (is_whole or following or has_wrong_length) and not self._files.has(aside := f"{segment}.damaged"):
                self._files.write(aside, content)
                where = self._files.locate(aside)
                _log.warning("A record in the journal is damaged and was skipped. The segment is kept as %s.", where)
            if not following:
                return  # if it is not whole, a crash tore it, so it was never acknowledged
            offset = following.end() - _HEADER.size


class LocalJournal(Journal):
    """Appends to one file for as long as it may."""

    def __init__(self, folder: Path) -> None:
        super().__init__(LocalFolder(folder))
        self.folder = folder
        self._segment: Path | None = None
        self._unpacked = 0  # what its rows will take in memory

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Against other threads and processes. Every request takes it, so it blocks where other locks poll."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may hold a copy, which closing would leave locked
            os.close(descriptor)

    def _write(self, record: Record, packed: pa.Buffer) -> None:
        with self._locked():
            segment, self._segment = self._segment, None
            if segment is None or not segment.exists():
                segment, self._unpacked = self.folder / f"{_new_segment()}.open", 0
            with segment.open("ab", buffering=0) as file:
                is_new = (start := file.tell()) == 0
                try:
                    for part in (_header(segment.stem, record[0], packed), packed):
                        left = memoryview(part)
                        while left:
                            left = left[file.write(left) :]
                    os.fsync(file.fileno())
                except OSError:  # such as a full disk, which a torn file for each refused request would keep full
                    file.truncate(start)
                    if is_new:
                        segment.unlink()
                    raise
            if is_new:
                sync(self.folder)
            self._unpacked += record[1].get_total_buffer_size()
            self._keep(segment.stem, record, is_new=is_new)
            self._segment = None if self._unpacked >= _SEGMENT_BYTES else segment

    def seal(self) -> list[str]:
        with self._locked():
            paths = (self.folder / entry.name for entry in self._waiting())
            return [path.rename(path.with_suffix(".sealed")).stem for path in paths]

    def _contents(self, segments: Sequence[str]) -> Iterator[bytes]:
        return (self._files.read(f"{segment}.sealed") for segment in segments)


class ObjectJournal(Journal):
    """On S3 each request is a segment, so a receiver needs no disk, and any process can move what it acknowledged."""

    def __init__(self, files: Folder) -> None:
        super().__init__(files)
        self._keeping = threading.Lock()

    def _write(self, record: Record, packed: pa.Buffer) -> None:
        segment = _new_segment()
        self._files.write(f"{segment}.sealed", _header(segment, record[0], packed) + packed.to_pybytes())
        with self._keeping:
            self._keep(segment, record, is_new=True)

    def seal(self) -> list[str]:
        return [entry.name.removesuffix(".sealed") for entry in self._waiting()]

    def _contents(self, segments: Sequence[str]) -> Iterator[bytes]:
        with ThreadPoolExecutor(8) as pool:
            return iter(list(pool.map(self._files.read, (f"{segment}.sealed" for segment in segments))))

    def remove(self, segments: Sequence[str]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(super().remove, ([segment] for segment in segments)))


def _new_segment() -> str:
    return f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}"


def _header(segment: str, table: str, packed: pa.Buffer) -> bytes:
    return _HEADER.pack(packed.size, _checksum(segment, table.encode(), packed), table.encode())


def _checksum(segment: str, table: bytes, record: pa.Buffer) -> int:
    """It covers the segment's random name, so that no span's content can pass for a record."""
    return zlib.crc32(record, zlib.crc32(segment.encode() + table.rstrip(b"\0")))
