"""Adds received spans and log records to their tables, each once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanvet.store.banned import without_banned
from spanvet.store.journal import Journal, Record
from spanvet.store.table import Table

# How many bytes of rows go into one file. It bounds the memory of the writer and of whatever reads a file.
BATCH_BYTES = 32 << 20
_IDENTITY = {"spans": ["trace_id", "span_id"], "logs": ["record_id"]}


def add_new(table: Table, parts: Sequence[pa.Table]) -> int:
    """Commits the rows that the table lacks, and returns how many those are.

    Of two copies of a span the one with more attributes stays: a second exporter may send it without its content.
    """
    rows = pa.concat_tables(parts)
    columns = _IDENTITY[table.kind]

    def identities(source: pa.Table) -> pa.ChunkedArray:
        return pc.binary_join_element_wise(*(source[name] for name in columns), "")

    def fullness(source: pa.Table) -> pa.ChunkedArray:
        return pc.list_value_length(source["attributes"])

    def stored_with(wanted: pa.Table, *others: str) -> pa.Table:
        return table.find("trace_key", wanted["trace_key"].unique().to_numpy(), [*columns, *others])

    if len(identities(rows).unique()) < rows.num_rows:
        order = pc.array_sort_indices(fullness(rows), order="descending")
        ids = identities(rows).take(order)
        rows = rows.take(np.sort(order.take(pc.index_in(ids.unique(), ids)).to_numpy()))
    with table.lock:
        rows = without_banned(table.refresh(), rows)
        is_known = pc.is_in(identities(rows), identities(stored_with(rows)))
        fuller, old = rows.slice(0, 0), []
        if pc.any(is_known).as_py():
            again, rows = rows.filter(is_known), rows.filter(pc.invert(is_known))
            stored = stored_with(again, "attributes")
            had = fullness(stored).take(pc.index_in(identities(again), identities(stored)))
            fuller = again.filter(pc.greater(fullness(again), had))
            old = table.holding("trace_key", fuller["trace_key"].unique().to_numpy())
        if (added := pa.concat_tables([rows, fuller])).num_rows:
            rewritten = (table.read([file]) for file in old)
            kept = (part.filter(pc.invert(pc.is_in(identities(part), identities(fuller)))) for part in rewritten)
            table.commit(chain([added.append_column("batch", pa.repeat(table.version + 1, added.num_rows))], kept), old)
    return int(rows.num_rows)


def drain(journal: Journal, tables: Mapping[str, Table]) -> Iterator[dict[str, int]]:
    """Moves all that the journal holds now into the tables. After a crash, doing so again adds nothing twice.

    After each commit it yields how many rows each table had already.
    """
    batch: list[str] = []
    records: list[Record] = []
    size = 0
    for segment, found in journal.read(segments := journal.seal()):
        batch.append(segment)
        records += found
        size += sum(rows.get_total_buffer_size() for _, rows in found)
        if size >= BATCH_BYTES or segment == segments[-1]:
            duplicates = _move(records, tables)
            journal.remove(batch)
            yield duplicates
            batch, records, size = [], [], 0


def _move(records: Sequence[Record], tables: Mapping[str, Table]) -> dict[str, int]:
    duplicates = {}
    for name, table in tables.items():
        if parts := [rows for target, rows in records if target == name]:
            duplicates[name] = sum(rows.num_rows for rows in parts) - add_new(table, parts)
            # The rows may be there from a process that was killed before it had synced its commit.
            (table.folder / "_delta_log").flush()
    return duplicates
