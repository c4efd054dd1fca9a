"""Undoes a request's Content-Encoding, stopping at the size limit."""

from __future__ import annotations

import io

import pyarrow as pa

from spanvet.ingest.otlp import ENCODINGS, TooLarge, Undecodable


def inflate(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding != "identity":
        inflated = io.BytesIO()  # it grows in place, and hands over its bytes without a copy
        try:
            stream = pa.CompressedInputStream(pa.BufferReader(body), ENCODINGS[encoding])
            while inflated.tell() <= limit and (part := stream.read(1 << 18)):
                inflated.write(part)
        except OSError as error:
            raise Undecodable(f"the body is not valid {encoding} ({error})") from error
        body = inflated.getvalue()
    if len(body) > limit:
        raise TooLarge(f"the request inflates to more than {limit >> 20} MiB; send smaller batches")
    return body
