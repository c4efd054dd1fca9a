"""OTLP's typed values as a type name and a text, from which the value can be restored."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValueList

from spanvet.store.schemas import ATTRIBUTES

_PART = 100_000


def plain(value: AnyValue) -> Any:
    """A value as JSON holds it. Bytes and numbers that are not finite keep their OTLP wrapper, and so their type."""
    match value.WhichOneof("value"):
        case "string_value":
            return value.string_value
        case "kvlist_value":
            return in_parts(plain_map(value.kvlist_value.values))
        case "array_value":
            return in_parts([plain(item) for item in value.array_value.values])
        case "int_value":
            return value.int_value
        case "bool_value":
            return value.bool_value
        case "double_value":
            number = value.double_value
            return number if math.isfinite(number) else {"doubleValue": str(number)}
        case "bytes_value":
            return {"bytesValue": base64.b64encode(value.bytes_value).decode()}
    return None


def in_parts(whole: list[Any] | dict[str, Any]) -> Any:
    """For orjson, which reserves up to 512 bytes for each item of a list or a map, and crashes without them."""
    if len(whole) <= _PART:
        return whole
    items, kind = iter(whole.items() if isinstance(whole, dict) else whole), type(whole)
    parts = [orjson.dumps(kind(islice(items, _PART))) for _ in range(0, len(whole), _PART)]
    return orjson.Fragment(parts[0][:1] + b",".join(part[1:-1] for part in parts) + parts[0][-1:])


def plain_map(pairs: Any) -> dict[str, Any]:
    return {pair.key: plain(pair.value) for pair in pairs}


def _each_distinct(render: Callable[[Any], str | bytes]) -> Callable[[pa.Array], pa.Array]:
    def convert(values: pa.Array) -> pa.Array:
        encoded = values.dictionary_encode()
        return pa.array([render(value) for value in encoded.dictionary.to_pylist()], pa.string()).take(encoded.indices)

    return convert


def _cast(values: pa.Array) -> pa.Array:
    return values.cast(pa.string())


def _double(values: pa.Array) -> pa.Array:
    """Whole numbers keep a decimal point, so that JSON made from the text has the same type."""
    return pc.replace_substring_regex(_cast(values), r"^(-?\d+)$", r"\1.0")


# The field of AnyValue, its name in the store, and how a column of it becomes text.
_TYPES: list[tuple[str, str, Callable[[pa.Array], pa.Array]]] = [
    ("string_value", "string", _cast),
    ("int_value", "int", _cast),
    ("double_value", "double", _double),
    ("bool_value", "bool", _cast),
    ("bytes_value", "bytes", _each_distinct(base64.b64encode)),
    (
        "array_value",
        "array",
        _each_distinct(lambda v: orjson.dumps(in_parts([plain(x) for x in ArrayValue.FromString(v).values]))),
    ),
    (
        "kvlist_value",
        "map",
        _each_distinct(lambda v: orjson.dumps(in_parts(plain_map(KeyValueList.FromString(v).values)))),
    ),
]
_NAMES = pa.array([*(name for _, name, _ in _TYPES), "empty"])


def typed_text(values: pa.StructArray) -> tuple[pa.Array, pa.Array]:
    """The type and the text of each decoded AnyValue."""
    columns = dict(zip(values.type.names, values.flatten(), strict=True))
    types = np.full(len(values), len(_TYPES), np.int8)
    texts: list[pa.Array] = []
    for index, (field, _, convert) in reversed(list(enumerate(_TYPES))):
        column = columns[field]
        if column.null_count < len(column):
            types[column.is_valid().to_numpy(zero_copy_only=False)] = index
            texts.insert(0, convert(column))
    return _NAMES.take(types), pc.coalesce(*texts) if texts else pa.nulls(len(values), pa.string())


def attributes(lists: pa.ListArray) -> pa.ListArray:
    """Decoded lists of KeyValue, in the store's form."""
    pairs = lists.values
    if not len(pairs):
        return pa.ListArray.from_arrays(lists.offsets, pa.array([], ATTRIBUTES.value_type))
    columns = [pairs.field("key"), *typed_text(pairs.field("value"))]
    return pa.ListArray.from_arrays(lists.offsets, pa.StructArray.from_arrays(columns, ATTRIBUTES.value_type.names))
