"""Turns an OTLP protobuf request into rows of the store, leaving out and counting the records that are invalid."""

from __future__ import annotations

import binascii
import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from spanvet.ingest.otlp import FULL, LOGS, TRACES, Limits, Refusals, Signal, TooLarge, Undecodable
from spanvet.ingest.values import attributes, in_parts, plain_map, typed_text
from spanvet.ingest.wire import to_arrow
from spanvet.store.schemas import SCHEMAS

_KINDS = pa.array(["unspecified", "internal", "server", "client", "producer", "consumer"])
_STATUSES = pa.array(["unset", "ok", "error"])
_SCHEMAS = {name: SCHEMAS[name].remove(SCHEMAS[name].get_field_index("batch")) for name in ("spans", "logs")}
_EMPTY = {name: schema.empty_table() for name, schema in _SCHEMAS.items()}
# A value that Arrow must find a type for costs it a search for optional libraries, each time.
_NO_TEXT, _BLANK, _ZERO = pa.scalar(None, pa.string()), pa.scalar("", pa.string()), pa.scalar(0, pa.int32())


@dataclass
class Decoded:
    rows: pa.Table
    refusals: Refusals


def decode(signal: Signal, request: bytes, refusals: Refusals | None = None, limits: Limits = FULL) -> Decoded:
    """The result's refusals are `refusals`, with those of this request added."""
    refusals = refusals or Refusals(signal.noun)
    try:
        records, origins = _unwrap(signal, request, limits)
    except (ValueError, DecodeError) as error:
        raise Undecodable(f"not an OTLP protobuf request for {signal.noun}s ({error})") from error
    try:
        return Decoded(_rows(signal, records, origins, refusals), refusals)
    except (ValueError, DecodeError):
        is_sound = pa.array([_is_sound(signal, record) for record in records.to_pylist()])
    refusals.add("corrupt, not UTF-8, or nested too deeply", is_sound.false_count)
    try:
        return Decoded(_rows(signal, records.filter(is_sound), origins.filter(is_sound), refusals), refusals)
    except (ValueError, DecodeError) as error:
        raise Undecodable(f"the request's {signal.noun}s cannot be decoded ({error})") from error


def _is_sound(signal: Signal, record: bytes) -> bool:
    try:
        signal.record.FromString(record)
    except DecodeError:
        return False
    return True


def _unwrap(signal: Signal, request: bytes, limits: Limits) -> tuple[pa.Array, pa.Table]:
    """The request's records, still encoded, and the resource and scope of each."""
    resources = to_arrow(signal.request, _as_array(request)).field(signal.nesting[0]).values
    scope_lists = resources.field(signal.nesting[1])
    scopes = scope_lists.values
    records = scopes.field(signal.nesting[2])
    if max(len(records.values), len(scopes)) > limits.records:
        raise TooLarge(f"the request has more than {limits.records:,} {signal.noun}s; send smaller batches")
    owners = scope_lists.value_parent_indices()
    copies = np.maximum(pc.list_value_length(records).to_numpy(), 1)
    _check_repeats((_size(resources, "resource")[owners.to_numpy()] + _size(scopes, "scope")) @ copies, limits)
    wrappers = [resources.field("resource").take(owners), resources.field("schema_url").take(owners)]
    wrappers += [scopes.field("scope"), scopes.field("schema_url")]
    described, size = [], 0
    for count, *wrapper in zip(copies.tolist(), *(column.to_pylist() for column in wrappers), strict=True):
        is_small = sum(len(part or "") for part in wrapper) < 16_384
        described.append((_remembered_origin if is_small else _origin)(*wrapper))
        _check_repeats(size := size + count * sum(map(len, described[-1])), limits)  # as JSON it may be far longer
    names = ["service", "resource", "scope_name", "origin"]
    origins = pa.table({name: pa.array([row[i] for row in described], pa.string()) for i, name in enumerate(names)})
    return records.values, origins.take(records.value_parent_indices())


def _as_array(request: bytes) -> pa.Array:
    """Without a copy."""
    ends = np.array([0, len(request)], np.int32)
    return pa.Array.from_buffers(pa.binary(), 1, [None, pa.py_buffer(ends), pa.py_buffer(request)])


def _size(wrappers: pa.StructArray, name: str) -> Any:
    return sum(_lengths(wrappers.field(key)).astype(np.int64) for key in (name, "schema_url"))


def _check_repeats(size: int, limits: Limits) -> None:
    """Each row has a copy of its resource and scope, so a small request could fill the memory."""
    if size > limits.repeated_bytes:
        raise TooLarge("the request's resources are too large to repeat for each of its records; send smaller batches")


def _origin(resource: bytes | None, resource_url: str, scope: bytes | None, scope_url: str) -> tuple[Any, ...]:
    owner, library = Resource.FromString(resource or b""), InstrumentationScope.FromString(scope or b"")
    described = plain_map(owner.attributes)
    owner.ClearField("attributes")
    rest = {
        "scope_version": library.version,
        "scope_attributes": in_parts(plain_map(library.attributes)),
        "scope_dropped_attributes": library.dropped_attributes_count,
        "scope_schema_url": scope_url,
        "resource_schema_url": resource_url,
        **{f"resource_{k}": v for k, v in MessageToDict(owner, preserving_proto_field_name=True).items()},
    }
    service = str(described.get("service.name") or "unknown_service")
    origin = orjson.dumps({k: v for k, v in rest.items() if v})
    return service, orjson.dumps(in_parts(described)), library.name, origin


_remembered_origin = lru_cache(256)(_origin)


def _rows(signal: Signal, encoded: pa.Array, origins: pa.Table, refusals: Refusals) -> pa.Table:
    schema = _SCHEMAS[signal.table]
    rows = _EMPTY[signal.table]
    if not len(encoded):
        return rows
    records = received = to_arrow(signal.record, encoded)
    is_valid, faults = np.ones(len(records), bool), {}
    for reason, is_bad in (_span_faults if signal is TRACES else _log_faults)(records).items():
        faults[reason] = np.flatnonzero(is_bad & is_valid)
        is_valid &= ~is_bad
    if is_valid.any():
        if not is_valid.all():
            records, encoded, origins = records.filter(is_valid), encoded.filter(is_valid), origins.filter(is_valid)
        columns = {
            **dict(zip(origins.column_names, origins.columns, strict=True)),
            **_identified(records),
            **(_span_columns(records) if signal is TRACES else _log_columns(records, encoded, origins)),
        }
        rows = pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema)
    for reason, indices in faults.items():
        if len(indices):
            first = received[indices[0]]
            name = first["name" if signal is TRACES else "event_name"].as_py()
            refusals.add(reason, len(indices), name, first["span_id"].as_py().hex())
    return rows


def _offsets(values: pa.Array) -> Any:
    return np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, values.offset * 4)


def _lengths(values: pa.Array) -> Any:
    """Of binary values or strings; 0 for a missing one."""
    return np.diff(_offsets(values)) if len(values) else np.zeros(0, np.int32)


def _is_zero(ids: pa.Array, size: int) -> Any:
    return pc.equal(ids, pa.scalar(bytes(size), pa.binary())).to_numpy(zero_copy_only=False)


def _is_late(records: pa.StructArray, *fields: str) -> Any:
    return np.any([records.field(name).to_numpy() >= 2**63 for name in fields], axis=0)


def _span_faults(spans: pa.StructArray) -> dict[str, Any]:
    trace_ids, span_ids, parents = (
        spans.field("trace_id"),
        spans.field("span_id"),
        _lengths(spans.field("parent_span_id")),
    )
    return {
        "the trace id must be 16 bytes, not all zero": (_lengths(trace_ids) != 16) | _is_zero(trace_ids, 16),
        "the span id must be 8 bytes, not all zero": (_lengths(span_ids) != 8) | _is_zero(span_ids, 8),
        "the parent span id must be 8 bytes or empty": (parents != 8) & (parents != 0),
        "a time is past the year 2262": _is_late(spans, "start_time_unix_nano", "end_time_unix_nano"),
    }


def _log_faults(logs: pa.StructArray) -> dict[str, Any]:
    return {
        "the trace id must be 16 bytes or empty": ~np.isin(_lengths(logs.field("trace_id")), (0, 16)),
        "the span id must be 8 bytes or empty": ~np.isin(_lengths(logs.field("span_id")), (0, 8)),
        "a time is past the year 2262": _is_late(logs, "time_unix_nano", "observed_time_unix_nano"),
    }


def _hex(ids: pa.Array) -> pa.Array:
    """Ids as lower-case hex. An empty or all-zero id names nothing, and becomes NULL."""
    digits = binascii.hexlify(ids.buffers()[2] or b"")
    text = pa.StringArray.from_buffers(len(ids), pa.py_buffer(_offsets(ids) * 2), pa.py_buffer(digits))
    return pc.if_else(pc.binary_length(pc.ascii_ltrim(text, "0")).cast(pa.bool_()), text, _NO_TEXT)


def _folded(ids: pa.Array) -> pa.Array:
    """Each 16-byte id as one integer."""
    fixed = ids.cast(pa.binary(16))
    halves = np.frombuffer(fixed.buffers()[1], "<i8", 2 * len(fixed), fixed.offset * 16)
    return pa.array(halves[::2] * np.int64(0x5851F42D4C957F2D) + halves[1::2])


def _wide(numbers: pa.Array) -> pa.Array:
    return numbers.cast(pa.int64(), safe=False)


def _named(codes: pa.Array, names: pa.Array) -> pa.Array:
    """An enum's names; a value from a later version of the protocol reads as the default."""
    values = codes.to_numpy()
    return names.take(np.where((values >= 0) & (values < len(names)), values, 0))


def _attributed(records: pa.StructArray) -> dict[str, pa.Array]:
    return {
        "attributes": attributes(records.field("attributes")),
        "dropped_attributes": _wide(records.field("dropped_attributes_count")),
    }


def _identified(records: pa.StructArray) -> dict[str, pa.Array]:
    return {
        "trace_id": _hex(records.field("trace_id")),
        "span_id": _hex(records.field("span_id")),
        "flags": _wide(records.field("flags")),
        **_attributed(records),
    }


def _span_columns(spans: pa.StructArray) -> dict[str, pa.Array]:
    message, code = (pc.struct_field(spans.field("status"), name) for name in ("message", "code"))
    return {
        "trace_key": _folded(spans.field("trace_id")),
        "parent_span_id": _hex(spans.field("parent_span_id")),
        "name": spans.field("name"),
        "kind": _named(spans.field("kind"), _KINDS),
        "start_ns": _wide(spans.field("start_time_unix_nano")),
        "end_ns": _wide(spans.field("end_time_unix_nano")),
        "status": _named(code.fill_null(_ZERO), _STATUSES),
        "status_message": message.fill_null(_BLANK),
        "trace_state": spans.field("trace_state"),
        "events": _nested(spans, "events", _event_columns),
        "links": _nested(
            spans, "links", lambda links: {**_identified(links), "trace_state": links.field("trace_state")}
        ),
        "dropped_events": _wide(spans.field("dropped_events_count")),
        "dropped_links": _wide(spans.field("dropped_links_count")),
    }


def _event_columns(events: pa.StructArray) -> dict[str, pa.Array]:
    return {"time_ns": _wide(events.field("time_unix_nano")), "name": events.field("name"), **_attributed(events)}


def _nested(spans: pa.StructArray, name: str, convert: Any) -> pa.ListArray:
    lists, struct = spans.field(name), _SCHEMAS["spans"].field(name).type.value_type
    if not len(lists.values):
        return pa.ListArray.from_arrays(lists.offsets, pa.nulls(0, struct))
    columns = convert(lists.values)
    return pa.ListArray.from_arrays(
        lists.offsets, pa.StructArray.from_arrays([columns[n] for n in struct.names], struct.names)
    )


def _log_columns(logs: pa.StructArray, encoded: pa.Array, origins: pa.Table) -> dict[str, pa.Array]:
    # Senders encode one record in different ways, so the hash is of its canonical encoding.
    hashes = pa.array(
        [
            hashlib.sha256(LOGS.record.FromString(record).SerializeToString() + resource.encode()).digest()[:16]
            for record, resource in zip(encoded.to_pylist(), origins["resource"].to_pylist(), strict=True)
        ]
    )
    trace_ids = logs.field("trace_id")
    body_type, body = typed_text(logs.field("body"))
    return {
        "trace_key": _folded(pc.if_else(_hex(trace_ids).is_valid(), trace_ids, hashes)),
        "record_id": _hex(hashes),
        "position": pa.array(np.arange(len(logs))),
        "time_ns": _wide(logs.field("time_unix_nano")),
        "observed_ns": _wide(logs.field("observed_time_unix_nano")),
        "event_name": logs.field("event_name"),
        "severity_number": _wide(logs.field("severity_number")),
        "severity_text": logs.field("severity_text"),
        "body_type": body_type,
        "body": body,
    }
