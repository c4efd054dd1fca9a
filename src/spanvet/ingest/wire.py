"""Protobuf's wire format, and protobuf to Arrow. This is the only module that calls ptars."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import ptars
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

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
    return decoded(_shallow(message_type.DESCRIPTOR), encoded).to_struct_array()


def decoded(descriptor: Any, encoded: pa.Array) -> pa.RecordBatch:
    """ptars overflows its stack on nested groups, and panics at a huge length, so protobuf's own parser goes first.

    That reads the messages end to end. Up to the first corrupt one, where ptars stops, both see the same fields.
    """
    handler, flat = _readers(descriptor)
    if len(encoded) and encoded.total_values_length:
        start = int.from_bytes(encoded.buffers()[1].slice(4 * encoded.offset, 4), sys.byteorder)
        try:
            flat.FromString(memoryview(encoded.buffers()[2].slice(start, encoded.total_values_length)))
        except DecodeError as error:
            raise ValueError("it is corrupt, or nested too deeply") from error
    return handler.array_to_record_batch(encoded)


@cache
def _readers(descriptor: Any) -> tuple[Any, Any]:
    def flatten(field: Any) -> None:
        """Repeated messages merge and all else is unknown, so that the check takes little memory."""
        field.label = field.LABEL_OPTIONAL
        field.number += 0 if field.type == field.TYPE_MESSAGE else 2000

    handler = ptars.HandlerPool([descriptor.file]).get_for_message(descriptor)
    return handler, message_factory.GetMessageClass(_altered(descriptor, flatten))


@cache
def _shallow(descriptor: Any) -> Any:
    def leave_encoded(field: Any) -> None:
        if field.name in _LEFT_ENCODED:
            field.type = field.TYPE_BYTES
            field.ClearField("type_name")

    return _altered(descriptor, leave_encoded)


def _altered(descriptor: Any, alter: Callable[[Any], None]) -> Any:
    """A copy of a message's descriptor, and of all that it depends on, with each field passed through `alter`."""
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(file: Any) -> None:
        if file.name in added:
            return
        added.add(file.name)
        for dependency in file.dependencies:
            add(dependency)
        copy = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        for field in (field for message in copy.message_type for field in message.field):
            alter(field)
        pool.Add(copy)

    add(descriptor.file)
    return pool.FindMessageTypeByName(descriptor.full_name)
