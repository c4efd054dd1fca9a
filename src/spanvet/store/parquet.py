"""How rows become a Parquet file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

# The commit log keeps the range of these columns. It keeps none of any text, which would outlive a delete.
RANGED = ("batch", "revision", "start_ns", "end_ns")
# Columns with many distinct values. A dictionary on them costs time and saves nothing.
_UNIQUE = ("span_id", "record_id", "input", "output", "body", "value")
_ROW_GROUP_BYTES = 8 << 20


def encode(rows: pa.Table) -> pa.Buffer:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink, size = pa.BufferOutputStream(), rows.nbytes
    times = [name for name in rows.schema.names if name.endswith("_ns")]
    repetitive = [path for path in _leaves(rows.schema) if path.rpartition(".")[2] not in (*_UNIQUE, *times)]
    with pq.ParquetWriter(
        sink,
        rows.schema,
        compression="zstd",
        compression_level=3,
        data_page_size=2 << 20,  # as far back as that level looks for repeats
        use_dictionary=repetitive,
        column_encoding=dict.fromkeys(times, "DELTA_BINARY_PACKED"),
        write_statistics=[name for name in (*RANGED, "item") if name in rows.schema.names],
        store_schema=False,
    ) as writer:
        writer.write_table(rows, row_group_size=max(1, rows.num_rows * _ROW_GROUP_BYTES // max(size, 1)))
        writer.add_key_value_metadata({"unpacked_size": str(size)})
    return sink.getvalue()


def _leaves(fields: Any, within: str = "") -> Iterator[str]:
    """The columns' paths, as Parquet spells them."""
    import pyarrow as pa

    for field in fields:
        kind, path = field.type, within + field.name
        if pa.types.is_list(kind):
            kind, path = kind.value_type, f"{path}.list.element"
        yield from _leaves(kind, f"{path}.") if pa.types.is_struct(kind) else [path]


def ranges(rows: pa.Table) -> tuple[dict[str, int], dict[str, int]]:
    """The least and the greatest value of each ranged column."""
    import pyarrow.compute as pc

    ends = {name: pc.min_max(rows[name]).as_py() for name in RANGED if name in rows.schema.names}
    return {name: end["min"] for name, end in ends.items()}, {name: end["max"] for name, end in ends.items()}
