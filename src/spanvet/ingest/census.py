"""Counts a request's values before it is decoded. An empty one takes two bytes to send and a hundred to decode.

A bound from the bytes alone settles nearly every request. Only one whose bound is past the limit is counted exactly.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool

from spanvet.ingest.otlp import FULL, Signal, TooLarge, Undecodable
from spanvet.ingest.wire import decoded

_CHUNK_BYTES = 1 << 20
_LEVELS, _NESTED_LEVELS = 6, 16  # above a value, and of the most lists and maps: each level is copied once
_DEPTH = 110  # protobuf refuses what lies deeper
_STORED_AS_JSON = ("ArrayValue", "KeyValueList", "Resource", "InstrumentationScope")
_WIDE_JSON_BYTES = 32 << 20  # one character past U+FFFF makes Python use four bytes for each in its text
_NOT_JSON_MARKS = bytes(set(range(256)) - set(b'",[{'))


def _chunks(data: Any) -> Iterator[Any]:
    view = np.frombuffer(data, np.uint8)
    return (view[start : start + _CHUNK_BYTES] for start in range(0, len(view), _CHUNK_BYTES))


def _as_json(data: Any) -> int:
    """About the length that JSON gives the data. It has short escapes for the bytes 8 to 13."""
    controls = (np.count_nonzero(part < 8) + np.count_nonzero(part - np.uint8(14) < 18) for part in _chunks(data))
    return len(data) + 5 * int(sum(controls))


def _tags(data: Any) -> int:
    """Every message and text begins with a byte that ends in these three bits."""
    return int(sum(np.count_nonzero(part & 7 == 2) for part in _chunks(data)))


def _is_wide(text: bytes) -> bool:
    return any(part.max() >= 0xF0 for part in _chunks(text)) or bool(re.search(rb"\\u[dD][89abAB]", text))


def _too_many() -> TooLarge:
    return TooLarge(f"the request has more than {FULL.values:,} values; send smaller batches")


def check_json(body: bytes) -> None:
    """Each member of an object and each item of a list follows a comma or a bracket."""
    if len(body) <= FULL.values:
        return
    if len(body) > _WIDE_JSON_BYTES and _is_wide(body):
        raise TooLarge(
            f"JSON with characters such as emoji may have {_WIDE_JSON_BYTES >> 20} MiB; send smaller batches"
        )
    count, is_in_text, escape = 0, False, b""
    for start in range(0, len(body), _CHUNK_BYTES):
        part = (escape + body[start : start + _CHUNK_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if part.endswith(b"\\") else b""
        marks = np.frombuffer(part.replace(b'\\"', b"").translate(None, _NOT_JSON_MARKS), np.uint8)
        is_quote = marks == ord('"')
        inside = np.logical_xor.accumulate(is_quote) ^ is_in_text
        is_in_text = bool(inside[-1]) if len(inside) else is_in_text
        if (count := count + int(np.count_nonzero(~(inside | is_quote)))) > FULL.values:
            raise _too_many()


def check_protobuf(signal: Signal, body: bytes) -> None:
    def may_be_past() -> bool:
        return len(body) > FULL.nested_bytes or _tags(body) > FULL.values or _as_json(body) > FULL.nested_bytes

    if len(body) <= min(2 * FULL.values, FULL.nested_bytes // 6) or not may_be_past():
        return
    ends = pa.py_buffer(np.array([0, len(body)], np.int32))
    whole = pa.Array.from_buffers(pa.binary(), 1, [None, ends, pa.py_buffer(body)])
    waiting, values, nested, walked = [(signal.request.DESCRIPTOR, whole, 0, False)], 0, 0, 0
    while waiting:
        kind, messages, depth, is_nested = waiting.pop()
        if kind.name in _STORED_AS_JSON and not is_nested:
            is_nested = True
            if (nested := nested + _as_json(messages.buffers()[2])) > FULL.nested_bytes:
                raise TooLarge(f"the request has more than {FULL.nested_bytes >> 20} MiB of lists and maps")
        walked += messages.nbytes
        if walked > _LEVELS * len(body) + _NESTED_LEVELS * FULL.nested_bytes or depth > _DEPTH:
            raise Undecodable("the request is nested too deeply for its size")
        for field, found in _parts(kind, messages):
            values += len(found) if field.is_repeated else 0
            if max(values, len(found)) > FULL.values:
                raise _too_many()
            if field.message_type and found.total_values_length:
                waiting.append((field.message_type, found, depth + 1, is_nested))


def _parts(kind: Any, messages: pa.Array) -> list[tuple[Any, pa.Array]]:
    """Each field that repeats or is a message, with all its values, still encoded."""
    fields, outline = _outline(kind)
    try:
        columns = decoded(outline, messages).columns if fields else []
    except ValueError as error:
        raise Undecodable(f"the request cannot be decoded ({error})") from error
    return [(field, column.values) for field, column in zip(fields, columns, strict=True)]


@cache
def _outline(kind: Any) -> tuple[list[Any], Any]:
    fields = [field for field in kind.fields if field.message_type or field.is_repeated]
    listed = [{"name": f.name, "number": f.number, "type": f.TYPE_BYTES, "label": "LABEL_REPEATED"} for f in fields]
    file = descriptor_pb2.FileDescriptorProto(name="outline", message_type=[{"name": "Outline", "field": listed}])
    outline = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return fields, outline.message_types_by_name["Outline"]
