"""Merges a table's small files."""

from __future__ import annotations

from collections.abc import Iterator

from spanvet.store.received import BATCH_BYTES
from spanvet.store.table import DataFile, Table

_LEAST_FILES = 8  # in a run that may still grow, so that a row is not rewritten for each file that follows it
_MOST_FILES = 1000


def compact(table: Table, *, thorough: bool = False) -> int:
    """Returns how many files fewer there are. Writers wait for one merge at most."""
    fewer = 0
    for run, may_grow in list(_runs(table.refresh(), thorough=thorough)):
        if len(run) >= (_LEAST_FILES if may_grow and not thorough else 2):
            with table.lock:
                if {file.name for file in run} <= {file.name for file in table.refresh().files}:
                    table.commit([table.read(run)], run)
                    fewer += len(run) - 1
    if fewer:
        table.checkpoint()
    return fewer


def _runs(table: Table, *, thorough: bool) -> Iterator[tuple[list[DataFile], bool]]:
    """Small neighbouring files. That keeps apart the ranges of `batch`, or of time, by which readers skip files."""
    files = table.files
    if "session_key" in table.schema.names:
        files = sorted(files, key=lambda file: file.high["start_ns"] or 0)
        files = files if thorough else files[:-1]  # each new turn or score rewrites the file of the newest sessions
    run: list[DataFile] = []
    size = 0
    for file in files:
        unpacked = table.unpacked_size(file) if file.size < BATCH_BYTES // 16 else BATCH_BYTES
        if is_small := unpacked < BATCH_BYTES // 2:
            run.append(file)
            size += unpacked
        if not is_small or size >= BATCH_BYTES or len(run) == _MOST_FILES:
            yield run, False
            run, size = [], 0
    yield run, True
