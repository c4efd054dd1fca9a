"""A Delta table whose Parquet files we write ourselves, so that a commit can swap whole files."""

from __future__ import annotations

import json
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from spanvet.errors import SpanvetError
from spanvet.store import parquet
from spanvet.store.files import Address, Folder, LocalFolder, Lock

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from deltalake import DeltaTable

    from spanvet.store.key_index import KeyIndex, Keys

# How long a replaced file stays on disk for readers that opened the table earlier.
GRACE_HOURS = 1
_EMPTY = "_empty.parquet"


@dataclass(frozen=True)
class DataFile:
    name: str
    path: Address
    rows: int
    size: int
    written: float
    low: Mapping[str, int]
    high: Mapping[str, int]

    def statistics(self) -> dict[str, object]:
        """As Delta's commit log has them."""
        return {"numRecords": self.rows, "minValues": self.low, "maxValues": self.high}


def storage_options(path: Address) -> dict[str, str] | None:
    """For a library that reads or writes there by itself."""
    if str(path).startswith("s3://"):
        from spanvet.store.bucket import options

        return options()
    return None


class Table:
    """Reads see the state as of the last `refresh`. Hold `lock` from a refresh until the commit that depends on it.

    `scratch` gives a folder on this machine for what can be worked out again from the files.
    """

    def __init__(self, tables: Folder, name: str, kind: str, scratch: Callable[[], LocalFolder]) -> None:
        self._tables, self.folder, self.kind, self._scratch = tables, tables / name, kind, scratch
        self.empty_file = self.folder.locate(_EMPTY)  # gives SQL the columns of a table that has no rows
        self._indexes: dict[str, KeyIndex] = {}
        self._unpacked: dict[str, int] = {}
        self.files: list[DataFile] = []
        self._listed, self._refreshed = -1, time.time()

    @cached_property
    def lock(self) -> Lock:
        return self._tables.lock(self.folder.name)

    @cached_property
    def schema(self) -> pa.Schema:
        from spanvet.store.schemas import SCHEMAS

        return SCHEMAS[self.kind]

    def exists(self) -> bool:
        """Any other use creates it."""
        return self.folder.has(_EMPTY)

    @cached_property
    def _delta(self) -> DeltaTable:
        from deltalake import DeltaTable

        if not self.exists():
            self._create()
        return DeltaTable(self.folder.address, storage_options=storage_options(self.folder.address))

    def _create(self) -> None:
        from deltalake import DeltaTable

        with self.lock:
            if self.exists():
                return
            retention = {
                "delta.deletedFileRetentionDuration": f"interval {GRACE_HOURS} hours",
                "delta.logRetentionDuration": f"interval {GRACE_HOURS} hours",
                "delta.checkpointInterval": "20",
            }
            where, options = self.folder.address, storage_options(self.folder.address)
            DeltaTable.create(where, self.schema, mode="ignore", configuration=retention, storage_options=options)
            self.folder.write(_EMPTY, parquet.encode(self.schema.empty_table()))
            self._tables.flush()

    @property
    def version(self) -> int:
        return self._delta.version()

    def refresh(self) -> Table:
        if time.time() - self._refreshed > GRACE_HOURS * 1800:
            self.__dict__.pop("_delta", None)  # the commits since its version may have been cleaned up
        self._refreshed = time.time()
        with self._explained("read"):
            self._delta.update_incremental()
        if self._listed != self.version:
            self._take_listing(self._list_files(), self.version)
        return self

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        from deltalake.exceptions import DeltaError

        try:
            yield
        except DeltaError as error:
            raise SpanvetError(f"Cannot {verb} {self.folder.address}: {str(error).splitlines()[0]}") from error

    def _take_listing(self, files: list[DataFile], version: int) -> None:
        self.files, self._listed = sorted(files, key=lambda file: (file.high.get("batch", 0), file.name)), version
        if len(self._unpacked) > 2 * len(files):
            self._unpacked = {}

    def _list_files(self) -> list[DataFile]:
        actions = self._delta.get_add_actions(flatten=True)
        if not actions.num_rows:
            return []
        ranged = [name for name in parquet.RANGED if f"min.{name}" in actions.column_names]
        wanted = ["path", "num_records", "size_bytes", "modification_time"]
        wanted += [f"{end}.{name}" for name in ranged for end in ("min", "max")]
        columns = {name: actions.column(name).to_pylist() for name in wanted}
        known = {file.name: file for file in self.files}
        return [
            known.get(file)
            or DataFile(
                file,
                self.folder.locate(file),
                columns["num_records"][index],
                columns["size_bytes"][index],
                columns["modification_time"][index] / 1000,
                {name: columns[f"min.{name}"][index] for name in ranged},
                {name: columns[f"max.{name}"][index] for name in ranged},
            )
            for index, file in enumerate(columns["path"])
        ]

    def progress(self, name: str) -> int:
        """The number that the last commit stored under `name`, or 0."""
        return self._delta.transaction_version(name) or 0

    def last_batch(self) -> int:
        return max((file.high["batch"] for file in self.files), default=0)

    def changed_at(self) -> float:
        """When it last changed. It needs no `refresh`."""
        return self.folder.changed_at()

    def committed_at(self) -> float:
        return float(next(iter(self._delta.history(1)))["timestamp"]) / 1000

    def holding(self, column: str, keys: Keys) -> list[DataFile]:
        """The files in which an integer column has one of `keys`."""
        from spanvet.store.key_index import KeyIndex

        if not (files := {file.name: file for file in self.files}) or not len(keys):
            return []
        if column not in self._indexes:
            folder = self._scratch() / "keys" / self.folder.name / column
            index = KeyIndex(folder, lambda name: _keys(self._open(name).read([column], use_threads=False), column))
            self._indexes.setdefault(column, index)
        found = self._indexes[column].holding(files, keys)
        return [file for name, file in files.items() if name in found]

    def _open(self, name: str) -> pq.ParquetFile:
        import pyarrow.parquet as pq

        return pq.ParquetFile(self.folder.open(name))

    def read(self, files: Iterable[DataFile], columns: Sequence[str] | None = None) -> pa.Table:
        import pyarrow as pa

        # Each of Arrow's threads would fill a heap of its own, which costs more than they save.
        parts = [self._open(file.name).read(columns, use_threads=False) for file in files]
        return pa.concat_tables(parts) if parts else self._empty(columns)

    def find(self, column: str, keys: Keys, columns: Sequence[str], *, outside: Sequence[DataFile] = ()) -> pa.Table:
        """The rows in which an integer column has one of `keys`. Only the row groups that hold them are read."""
        import pyarrow as pa
        import pyarrow.compute as pc

        wanted, parts = pa.array(keys, pa.int64()), []
        for file in self.holding(column, keys):
            if file in outside:
                continue
            opened = self._open(file.name)
            for group in range(opened.num_row_groups):
                mask = pc.is_in(opened.read_row_group(group, [column], use_threads=False)[column], wanted)
                if pc.any(mask).as_py():
                    parts.append(opened.read_row_group(group, columns, use_threads=False).filter(mask))
        return pa.concat_tables(parts) if parts else self._empty(columns)

    def _empty(self, columns: Sequence[str] | None) -> pa.Table:
        return self.schema.empty_table().select(columns or self.schema.names)

    def unpacked_size(self, file: DataFile) -> int:
        """About how many bytes the file's rows take in memory."""
        if (size := self._unpacked.get(file.name)) is None:
            size = self._unpacked[file.name] = int(self._open(file.name).metadata.metadata[b"unpacked_size"])
        return size

    def commit(
        self, add: Iterable[pa.Table], remove: Iterable[DataFile] = (), progress: Mapping[str, int] | None = None
    ) -> None:
        """Adds a file for each table and drops `remove`, all or nothing. The change is durable on return."""
        from deltalake import CommitProperties, PostCommitHookProperties, Transaction
        from deltalake.exceptions import CommitFailedError
        from deltalake.transaction import AddAction, RemoveAction

        added, removed = [self._write(rows) for rows in add if rows.num_rows], {file.name: file for file in remove}
        now = time.time_ns() // 10**6
        actions: list[AddAction | RemoveAction] = [
            *(AddAction(file.name, file.size, {}, now, True, json.dumps(file.statistics())) for file in added),
            *(RemoveAction(file.name, True, now, file.size, {}) for file in removed.values()),
        ]
        marks = [Transaction(name, number) for name, number in (progress or {}).items()]
        # With no retries, a commit follows the very version that was read, even if a lock has run out.
        terms = CommitProperties(app_transactions=marks, max_commit_retries=0)
        after = PostCommitHookProperties(cleanup_expired_logs=False)  # that lists the whole log, so `vacuum` does it
        with self._explained("write"):
            try:
                self._delta.create_write_transaction(
                    actions, "append", self._delta.schema(), commit_properties=terms, post_commithook_properties=after
                )
            except CommitFailedError:
                if self._listed == self.refresh().version:
                    raise
                raise SpanvetError(
                    f"Cannot write {self.folder.address}: another process wrote first, or an answer was lost. Retry."
                ) from None
        self.folder.mark_changed()
        self._take_listing([*(file for file in self.files if file.name not in removed), *added], self._listed + 1)
        self.refresh()

    def _write(self, rows: pa.Table) -> DataFile:
        rows = rows.select(self.schema.names).cast(self.schema)
        name, data = f"{self.version + 1:010}-{uuid.uuid4().hex}.parquet", parquet.encode(rows)
        self.folder.write(name, data)
        for column, index in list(self._indexes.items()):
            index.add(name, _keys(rows, column))
        return DataFile(name, self.folder.locate(name), rows.num_rows, data.size, time.time(), *parquet.ranges(rows))

    def checkpoint(self) -> None:
        """Readers then replay none of the commits that led here."""
        with self.lock:
            self.refresh()._delta.create_checkpoint()

    def vacuum(self) -> None:
        """Deletes the files that were replaced, or left by a crash, more than the grace period ago."""
        with self.lock:
            self.refresh()._delta.vacuum(GRACE_HOURS, dry_run=False, enforce_retention_duration=False, full=True)
            self._delta.cleanup_metadata()

    def purge(self) -> None:
        """Deletes now all data but the current version's. Old commits hold only numbers and names of files."""
        with self.lock:
            # After this commit, no writer whose lease ran out can still add a file that is named for an earlier one.
            fence = self.refresh().version + 1
            self.commit([], progress={"purged": fence})
            kept = {file.name for file in self.files}
            for name in self.folder.children():
                if (written := re.match(r"\.?(\d{10})-", name)) and int(written[1]) <= fence and name not in kept:
                    self.folder.delete(name)
            for entry in (keys := self._scratch() / "keys" / self.folder.name).list():
                keys.delete(entry.name)


def _keys(rows: pa.Table, column: str) -> Keys:
    keys: Keys = rows[column].unique().drop_null().to_numpy()
    return keys
