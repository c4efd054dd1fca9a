"""Redacts Arrow columns. RE2 sifts whole columns, and Python reads each distinct value that is left."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanvet.ingest.redaction.texts import Texts
from spanvet.store.schemas import ATTRIBUTES

# Text that spanvet itself wrote. Every other column of text is redacted, so a new one is safe from the start.
_OWN = {"trace_id", "span_id", "parent_span_id", "record_id", "kind", "status", "body_type"}
_OWN |= {"run_id", "case_version", "dataset_version", "git_commit", "prompt_hash", "spanvet_version"}
_KEYS = {"service": "service.name"}  # the attribute that a column repeats
_BYTES, _SCALARS = pa.array(["bytes"], pa.string()), pa.array(["int", "double", "bool"], pa.string())
_STRING = pa.scalar("string", pa.string())


def redacted(table: str, rows: pa.Table, texts: Texts) -> pa.Table:
    columns = {name: rows[name].combine_chunks() for name in rows.column_names}
    new = {name: _column(name, column, texts) for name, column in columns.items() if name != "body"}
    if table == "logs":
        keys = pa.repeat(pa.scalar("", pa.string()), rows.num_rows)
        new["body_type"], new["body"] = _typed(keys, columns["body_type"], columns["body"], texts)
    return pa.Table.from_arrays([new[name] for name in columns], schema=rows.schema)


def _column(name: str, column: pa.Array, texts: Texts) -> pa.Array:
    if name in _OWN or not len(column):
        return column
    if pa.types.is_string(column.type):
        distinct = column.dictionary_encode()
        values, key = distinct.dictionary, _KEYS.get(name, "")
        wanted = values.is_valid() if texts.may_hide(key) else _suspects(values, texts)
        new = _changed(values, wanted, lambda text: texts.value(text, key))
        return column if new is values else new.take(distinct.indices)
    if pa.types.is_list(column.type):
        column = pa.concat_arrays([column]) if column.offset else column
        values, mask = _column(name, column.values, texts), column.is_null() if column.null_count else None
        return pa.ListArray.from_arrays(column.offsets, values, column.type, mask=mask)
    if column.type == ATTRIBUTES.value_type:
        keys, types, values = column.flatten()
        fields = [_column("key", keys, texts), *_typed(keys, types, values, texts)]
    elif pa.types.is_struct(column.type):
        fields = [_column(*field, texts) for field in zip(column.type.names, column.flatten(), strict=True)]
    else:
        return column
    return pa.StructArray.from_arrays(fields, fields=list(column.type))


def _suspects(values: pa.Array, texts: Texts) -> pa.Array:
    return reduce(pc.or_, (pc.match_substring_regex(values, pattern) for pattern in texts.maybe)).fill_null(False)


def _changed(values: pa.Array, wanted: pa.Array, change: Callable[[str], str]) -> pa.Array:
    old = values.filter(wanted).to_pylist()
    new = list(map(change, old))
    return values if new == old else pc.replace_with_mask(values, wanted, pa.array(new, pa.string()))


def _typed(keys: pa.Array, types: pa.Array, values: pa.Array, texts: Texts) -> tuple[pa.Array, pa.Array]:
    """The types and the texts of OTLP values. A number that is redacted becomes a string."""
    names, distinct = keys.dictionary_encode(), values.dictionary_encode()
    is_hidden = pa.array([texts.may_hide(key or "") for key in names.dictionary.to_pylist()], pa.bool_())
    wanted = pc.or_kleene(is_hidden.take(names.indices), _suspects(distinct.dictionary, texts).take(distinct.indices))
    wanted = pc.and_(pc.or_kleene(wanted, pc.is_in(types, _BYTES)), values.is_valid()).fill_null(False)
    if not wanted.true_count:
        return types, values
    some_types, some = types.filter(wanted), values.filter(wanted)
    kinds = some_types.dictionary_encode()
    codes = distinct.indices.filter(wanted).to_numpy().astype("int64") * len(names.dictionary)
    codes = (codes + names.indices.filter(wanted).fill_null(0).to_numpy()) * 16 + kinds.indices.to_numpy()
    _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    readers: dict[str, Callable[[str, str], str]] = {
        "bytes": texts.binary,
        "array": texts.structure,
        "map": texts.structure,
    }
    cases = zip(*(column.take(first).to_pylist() for column in (keys.filter(wanted), some_types, some)), strict=True)
    new = pa.array([readers.get(kind, texts.value)(text, key or "") for key, kind, text in cases], pa.string())
    new = new.take(inverse)
    is_changed = pc.not_equal(new, some)
    if not is_changed.true_count:
        return types, values
    new_types = pc.if_else(pc.and_(is_changed, pc.is_in(some_types, _SCALARS)), _STRING, some_types)
    return pc.replace_with_mask(types, wanted, new_types), pc.replace_with_mask(values, wanted, new)
