"""Which sessions a sample holds. The rule is the same on every machine, and a smaller sample lies inside a larger."""

from __future__ import annotations

import hashlib

from spanvet.errors import SpanvetError

SCALE = 2**56  # of OpenTelemetry's randomness `rv` and threshold `th`; a sampler keeps what has rv >= th


def randomness(session_id: str) -> int:
    """The first 14 hex digits of the id's SHA-256, which a Collector can work out too."""
    return int.from_bytes(hashlib.sha256(session_id.encode(errors="replace")).digest()[:7])


def threshold(share: float) -> int:
    """The least randomness that a sample of this share keeps."""
    return SCALE - max(1, round(share * SCALE))


def draw(session_id: str) -> float:
    """A session's place between 0 and 1. It is in every sample whose share is larger than that."""
    return ((SCALE - 1 - randomness(session_id)) >> 3) / 2**53


def share_in(written: object) -> float | None:
    """Reads `10%` or `0.1`. None for what is no share."""
    text = str(written).strip()
    try:
        value = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return value if 0 <= value <= 1 else None


def parse_share(share: str | float) -> float:
    """The size of a sample, which is never 0."""
    if not (value := share_in(share)):
        raise SpanvetError(
            f"{str(share).strip()!r} is not a share of sessions. Write one above 0 and up to 100%, such as 10% or 0.1."
        )
    return value
