"""The traces that were forgotten, which a sender or an import may bring again. Only their 64-bit keys are kept."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanvet.store.key_index import Keys
from spanvet.store.table import Table

_FILE = "_banned"


def _keys(table: Table) -> Keys:
    try:
        return np.frombuffer(table.folder.read(_FILE), "<i8")
    except FileNotFoundError:
        return np.empty(0, np.int64)


def ban(table: Table, keys: Keys) -> None:
    with table.lock:
        table.folder.write(_FILE, np.union1d(_keys(table), keys).astype("<i8").tobytes())


def without_banned(table: Table, rows: pa.Table) -> pa.Table:
    """Hold the table's lock until the rows are committed."""
    keys = _keys(table)
    return rows.filter(pc.invert(pc.is_in(rows["trace_key"], pa.array(keys)))) if len(keys) else rows
