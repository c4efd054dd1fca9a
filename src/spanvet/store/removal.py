"""Takes rows out of a table. The files that held them stay until they are vacuumed or purged."""

from __future__ import annotations

from collections.abc import Callable

import polars as pl
import pyarrow as pa

from spanvet.store import by_session
from spanvet.store.folder import Store
from spanvet.store.table import DataFile, Table

_FILES_AT_ONCE = 4  # the table's writers wait meanwhile


def remove(
    table: Table,
    where: pl.Expr,
    among: pl.Series | None = None,
    instead: Callable[[pl.DataFrame], pl.DataFrame] | None = None,
) -> int:
    """Removes the rows for which `where` holds, and returns how many. `instead` makes rows to take their place.

    `among` spares looking at every file: it is named after a column of keys, and has the keys of all such rows.
    """
    removed, seen = 0, set[str]()

    def kept(file: DataFile, is_gone: pl.Series) -> pa.Table:
        if instead:
            rows = by_session.scan(table, [file]).collect()
            return pl.concat([rows.filter(~is_gone), instead(rows.filter(is_gone))]).to_arrow()
        return table.read([]) if is_gone.all() else table.read([file]).filter((~is_gone).to_arrow())

    while table.exists():
        with table.lock:
            table.refresh()  # between two turns, a writer may have moved such rows to another file
            files = table.files if among is None else by_session.holding(table, among.name, among)
            if not (files := [file for file in files if file.name not in seen][:_FILES_AT_ONCE]):
                break
            seen.update(file.name for file in files)
            masks = (by_session.scan(table, [file]).select(where.fill_null(False)).collect() for file in files)
            hit = [(file, mask.to_series()) for file, mask in zip(files, masks, strict=True) if mask.to_series().any()]
            if hit:
                table.commit((kept(file, mask) for file, mask in hit), [file for file, _ in hit])
                removed += sum(int(mask.sum()) for _, mask in hit)
    return removed


def remove_keys(table: Table, keys: pl.Series) -> int:
    """Removes the rows that have one of `keys` in the column of that name."""
    return remove(table, pl.col(keys.name).is_in(keys.implode()), keys)


def outlived(store: Store) -> tuple[int, ...]:
    """The keys of the sessions that retention spared. They are no fair sample of their period, so no rate has them."""
    return tuple(store.read_state("retention").get("outlived", ()))
