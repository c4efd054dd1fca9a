"""OTLP's JSON encoding, read leniently and handed on as protobuf.

It differs from protobuf's own JSON mapping in its hex ids. Files in the wild also have base64 ids, snake_case
keys, enum names and the field names of early versions.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import orjson
from google.protobuf.message import Error as ProtobufError
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

from spanvet.ingest.decode import Decoded, decode
from spanvet.ingest.otlp import FULL, SIGNALS, TRACES, Limits, Refusals, Signal, TooLarge, Undecodable
from spanvet.ingest.wire import CHILD, ENTRY, wrapped

_EARLY_NAMES = {
    "resource_spans": ["batches"],
    "scope_spans": ["instrumentationLibrarySpans", "instrumentation_library_spans"],
    "scope_logs": ["instrumentationLibraryLogs", "instrumentation_library_logs"],
    "scope": ["instrumentationLibrary", "instrumentation_library"],
}
HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_HALF_ESCAPE = re.compile(rb"(?i)\\ud[89a-f]")
_LONE_HALF = re.compile(rb"(?i)\\ud(?:[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f]\w\w)")
MISREAD = (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError, ProtobufError)

Reader = Callable[[Any], Any]


@dataclass(frozen=True)
class LongList:
    """Stands, in a parsed file, for a list that is too long to hold in memory."""

    parts: Callable[[], Iterator[list[Any]]]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.parts())


def parse(text: bytes) -> Any:
    """Parses JSON. Half of a character, as left by cutting a string short, becomes U+FFFD."""
    if len(text) <= 12 << 20:  # orjson reserves twelve times as much, and crashes if memory then runs out
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(text)
    try:
        if _HALF_ESCAPE.search(text):  # no valid text has the byte ff, so it can stand for an escaped backslash
            text.decode()
            text = _LONE_HALF.sub(rb"\\ufffd", text.replace(b"\\\\", b"\xff")).replace(b"\xff", b"\\\\")
        return json.loads(text.decode("utf-8-sig"), parse_constant=str)
    except json.JSONDecodeError as error:
        raise Undecodable(f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})") from error
    except RecursionError as error:
        raise Undecodable("the JSON is nested too deeply") from error
    except ValueError as error:
        raise Undecodable(f"not valid JSON ({error})") from error


def spellings(name: str) -> list[str]:
    """The keys that stand for a protobuf field."""
    return [name, re.sub("_(.)", lambda found: found[1].upper(), name), *_EARLY_NAMES.get(name, ())]


def holds(signal: Signal, document: Any) -> bool:
    """Whether a parsed document is a request of this signal."""
    if not isinstance(document, dict):
        return False
    # Other programs' files have `batches` too.
    entries = document.get("batches") if signal is TRACES else None
    if isinstance(entries, list) and entries and isinstance(entries[0], dict):
        return not _fields(ResourceSpans.DESCRIPTOR).keys().isdisjoint(entries[0])
    return entries == [] or any(key in document for key in _fields(signal.request.DESCRIPTOR) if key != "batches")


def decode_json(signal: Signal, document: Any, limits: Limits = FULL) -> Decoded:
    for other in SIGNALS:
        if holds(other, document) and not holds(signal, document):
            raise Undecodable(f"the request holds {other.noun}s; send it to {other.path}")
    listed = [document]
    for keys in map(spellings, signal.nesting):
        lists = (item.get(key) for item in listed if isinstance(item, dict) for key in keys)
        listed = list(chain.from_iterable(found for found in lists if isinstance(found, list)))
        if len(listed) > limits.records:  # before they are encoded, which takes far longer
            raise TooLarge(f"the request has more than {limits.records:,} {signal.noun}s; send smaller batches")
    refusals = Refusals(signal.noun)
    request = b"".join(encode(signal, document, refusals))
    del document, listed
    return decode(signal, request, refusals, limits)


def encode(signal: Signal, document: Any, refusals: Refusals) -> Iterator[bytes]:
    """Yields protobuf requests. A fault in a record refuses that record; a fault above the records ends it all."""
    try:
        request, resources = _wrapper(signal.request, document, signal.nesting[0])
        resource_type = type(getattr(request, signal.nesting[0]).add())
        for source in chain.from_iterable(resources):
            for resource in _encode_resource(signal, resource_type, source, refusals):
                yield wrapped(ENTRY, resource)
    except MISREAD as error:
        raise Undecodable(f"not an OTLP JSON request for {signal.noun}s ({error})") from error


def _encode_resource(signal: Signal, kind: Any, source: Any, refusals: Refusals) -> Iterator[bytes]:
    """The resource once; or, if it has a long list, once for each part of that."""
    resource, scope_parts = _wrapper(kind, source, signal.nesting[1])
    scopes, descriptor = getattr(resource, signal.nesting[1]), signal.record.DESCRIPTOR
    described = resource.SerializeToString()
    scope_type = type(scopes.add())
    for part in scope_parts:
        encoded = [described]
        for scope_source in part:
            scope, record_parts = _wrapper(scope_type, scope_source, signal.nesting[2])
            for number, records in enumerate(record_parts):
                if number:
                    yield b"".join(encoded)
                    encoded = [described]
                filled = scope_type()  # a message keeps its memory when it is cleared
                filled.CopyFrom(scope)
                add = getattr(filled, signal.nesting[2]).add
                for record in records:
                    try:
                        add(**_read(descriptor, record))
                    except MISREAD as error:
                        refusals.add_malformed(error, record, "name", "spanId")
                encoded.append(wrapped(CHILD, filled.SerializeToString()))
        yield b"".join(encoded)


def _wrapper(kind: Any, source: Any, children: str) -> tuple[Any, Iterable[list[Any]]]:
    """A request, resource or scope without its children; and those, still unread."""
    fields = _read(kind.DESCRIPTOR, source, unread=children)
    listed = parts(fields.pop(children, []), f"`{spellings(children)[1]}`")
    return kind(**fields), listed


def parts(items: Any, name: str) -> Iterable[list[Any]]:
    """A list, or a long one, as lists that each fit in memory."""
    if not isinstance(items, list | LongList):
        raise Undecodable(f"{name} is not a list")
    return [items] if isinstance(items, list) else items.parts()


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError(f"expected a list, found {type(value).__name__}")
    return value


def _read(descriptor: Any, source: Any, unread: str = "") -> dict[str, Any]:
    if not isinstance(source, dict):
        raise TypeError(f"expected an object for {descriptor.name}, found {type(source).__name__}")
    readers, fields = _fields(descriptor), {}
    for key, value in source.items():
        if value is not None and key in readers:
            name, reader = readers[key]
            try:
                fields[name] = value if name == unread else reader(value)
            except MISREAD as error:
                raise ValueError(f"{key}: {error}"[-200:]) from None
    return fields


@cache
def _fields(descriptor: Any) -> dict[str, tuple[str, Reader]]:
    readers = {}
    for field in descriptor.fields:
        entry = (field.name, _list_of(_reader(field)) if field.is_repeated else _reader(field))
        for key in spellings(field.name):
            readers[key] = entry
    return readers


def _list_of(reader: Reader) -> Reader:
    return lambda items: [reader(item) for item in _listed(items)]


def _reader(field: Any) -> Reader:
    if message := field.message_type:
        return _key_value(message) if message.name == "KeyValue" else lambda value: _read(message, value)
    if enum := field.enum_type:
        return lambda value: enum.values_by_name[value].number if value in enum.values_by_name else integer(value)
    if field.type == field.TYPE_BYTES:
        return _id if field.name.endswith("_id") else _bytes
    if field.type in (field.TYPE_STRING, field.TYPE_BOOL):
        return lambda value: value
    return float if field.type == field.TYPE_DOUBLE else integer


def _key_value(descriptor: Any) -> Reader:
    def read(pair: Any) -> Any:
        try:  # most of any request is attributes that hold a string or an integer
            value = pair["value"]
            if "stringValue" in value:
                return {"key": pair["key"], "value": {"string_value": value["stringValue"]}}
            if "intValue" in value:
                return {"key": pair["key"], "value": {"int_value": integer(value["intValue"])}}
        except MISREAD:
            pass
        return _read(descriptor, pair)

    return read


def integer(value: Any) -> int:
    try:
        if not isinstance(value, float) or value.is_integer():
            return int(value)
    except (ValueError, TypeError):
        pass
    raise ValueError(f"{str(value)[:40]!r} is not an integer")


def _bytes(text: str) -> bytes:
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_" if "-" in text or "_" in text else None)


def _id(text: str) -> bytes:
    """Base64 of 8 or 16 bytes always ends in padding, which hex never does."""
    return _bytes(text) if text.endswith("=") else bytes.fromhex(text)
