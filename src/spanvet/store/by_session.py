"""Polars access to the tables that keep each session's rows in one file and change by swapping files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import cast

import polars as pl

from spanvet.store.files import Address
from spanvet.store.table import DataFile, Table, storage_options

_FILE_BYTES = 48 << 20
_SMALL_ROWS = 8_000
_MOST_SMALL_FILES = 8


def schema_of(table: Table) -> pl.Schema:
    return cast(pl.DataFrame, pl.from_arrow(table.schema.empty_table())).schema


def scan(table: Table, files: Iterable[DataFile]) -> pl.LazyFrame:
    return scan_paths(*[file.path for file in files] or [table.empty_file])


def scan_paths(*paths: Address, path_as: str | None = None) -> pl.LazyFrame:
    return pl.scan_parquet(
        list(map(str, paths)),
        glob=False,
        hive_partitioning=False,
        include_file_paths=path_as,
        storage_options=storage_options(paths[0]),
        credential_provider=None,
    )


def holding(table: Table, column: str, keys: pl.Series) -> list[DataFile]:
    return table.holding(column, keys.drop_nulls().unique().to_numpy())


def swap(table: Table, old: Sequence[DataFile], rows: pl.DataFrame, progress: Mapping[str, int] | None = None) -> None:
    """Replaces the files `old` by `rows`, in one commit."""
    _commit(table, old, rows, (), progress)


def replace(table: Table, keys: pl.Series, rows: pl.DataFrame, progress: Mapping[str, int] | None = None) -> None:
    """Replaces the sessions with these keys by `rows`, in one commit. It holds one large file in memory at a time."""

    def others(files: Sequence[DataFile]) -> pl.DataFrame:
        return scan(table, files).filter(~pl.col("session_key").is_in(keys.implode())).collect()

    old = holding(table, "session_key", keys)
    small = _small(table, old)
    carried = (others([file]) for file in old if file not in small)
    _commit(table, old, pl.concat([others(small), rows]), carried, progress)


def _small(table: Table, files: Iterable[DataFile]) -> list[DataFile]:
    return [file for file in files if file.rows < _SMALL_ROWS and table.unpacked_size(file) < _FILE_BYTES // 8]


def _commit(
    table: Table,
    old: Sequence[DataFile],
    rows: pl.DataFrame,
    carried: Iterable[pl.DataFrame],
    progress: Mapping[str, int] | None,
) -> None:
    """Small files are swept up when there are many."""
    if len(small := [file for file in _small(table, table.files) if file not in old]) >= _MOST_SMALL_FILES:
        rows, old = pl.concat([scan(table, small).collect(), rows]), [*old, *small]
    table.commit((part.to_arrow() for part in chain(carried, _split(rows))), old, progress)


def _split(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Cuts rows into files by age. The newest sessions get a file of their own: they are the likeliest to change."""
    texts = [pl.col(name).str.len_bytes().fill_null(0) for name in ("input", "output", "reason") if name in rows]
    sessions = (
        rows.group_by("session_key")
        .agg(pl.col("start_ns").max(), size=(pl.sum_horizontal(texts).cast(pl.Int64) + 200).sum(), rows=pl.len())
        .sort("start_ns", "session_key")
    )
    is_recent = (pl.col("rows").cum_sum(reverse=True) <= _SMALL_ROWS // 2) & (pl.col("rows").sum() > _SMALL_ROWS)
    files = sessions.select(
        "session_key", file=pl.when(is_recent).then(-1).otherwise(pl.col("size").cum_sum() // _FILE_BYTES)
    )
    places = rows.select("session_key").join(files, on="session_key", how="left", maintain_order="left")["file"]
    return (rows.filter(places == place) for place in places.unique(maintain_order=True))
