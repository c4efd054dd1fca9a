"""Protobuf's wire format, and protobuf to Arrow. Only this module and `census` call ptars."""

from __future__ import annotations

from functools import cache
from typing import Any

import ptars
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool

from spanvet.ingest.otlp import SIGNALS

# Message fields that are left encoded. Arrow types cannot recur as AnyValue does; resources and scopes repeat, so
# they are decoded once each; and records are decoded in a second step, so that a corrupt one can be left out.
_LEFT_ENCODED = {"array_value", "kvlist_value", "resource", "scope", "spans", "log_records"}
# In every signal, the tag of a request's resources; and of a resource's scopes, and of a scope's records.
ENTRY, CHILD = 0x0A, 0x12


def wrapped(tag: int, message: bytes) -> bytes:
    """An encoded message as a field of another."""
    header, size = [tag], len(message)
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + message


def to_arrow(message_type: Any, encoded: pa.Array) -> pa.StructArray:
    """Decodes an array of binary messages of one OTLP type. Raises ValueError if any is corrupt."""
    return _handler(message_type.DESCRIPTOR.full_name).array_to_record_batch(encoded).to_struct_array()


@cache
def _handler(full_name: str) -> Any:
    descriptor = _pool().FindMessageTypeByName(full_name)
    return ptars.HandlerPool([descriptor.file]).get_for_message(descriptor)


@cache
def _pool() -> Any:
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(file: Any) -> None:
        if file.name in added:
            return
        added.add(file.name)
        for dependency in file.dependencies:
            add(dependency)
        copy = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        for field in (field for message in copy.message_type for field in message.field):
            if field.name in _LEFT_ENCODED:
                field.type = field.TYPE_BYTES
                field.ClearField("type_name")
        pool.Add(copy)

    for signal in SIGNALS:
        add(signal.request.DESCRIPTOR.file)
    return pool
