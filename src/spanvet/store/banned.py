"""What was forgotten, and a sender, an import or a job under way may bring again. Only 64-bit keys are kept."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanvet.store.folder import Store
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


def sessions_forgotten(store: Store, since_ns: int) -> list[int]:
    """The keys of the sessions that were forgotten since then, or are being forgotten, with some earlier ones."""
    under_way, done = store.read_state("forgetting").get("session_keys", []), store.read_state("forgotten")
    return [*under_way, *map(int, done["sessions"] if done.get("at", 0) * 1e9 > since_ns else [])]


def holding_off_forget(store: Store, name: str | int) -> AbstractContextManager[object]:
    """Hold it from reading sessions until a model's answers on them are kept. Those who give one name take turns."""
    return store.lock(f"scoring-trial-{name}") if store.writable else nullcontext()
