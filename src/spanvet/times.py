"""Times and durations as people type them."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta

from spanvet.errors import SpanvetError

_UNITS = {
    **dict.fromkeys(["ms", "millisecond"], 0.001),
    **dict.fromkeys(["s", "sec", "second"], 1),
    **dict.fromkeys(["m", "min", "minute"], 60),
    **dict.fromkeys(["h", "hr", "hour"], 3600),
    **dict.fromkeys(["d", "day"], 86400),
    **dict.fromkeys(["w", "week"], 7 * 86400),
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_duration(text: str) -> timedelta:
    """Reads `800ms`, `1.5 s`, `30 minutes` or `7d`."""
    found = re.fullmatch(r"(\d{1,8}(?:\.\d+)?)\s*([a-z]+)", text.strip().lower())
    unit = found and (_UNITS.get(found[2]) or _UNITS.get(found[2].removesuffix("s")))
    if not found or not unit:
        raise SpanvetError(f"{text!r} is not a duration. Write a number and a unit: ms, s, m, h, d or w.")
    return timedelta(seconds=float(found[1]) * unit)


def parse_time(value: str | datetime) -> datetime:
    """Reads an ISO 8601 date or time, in UTC unless it says otherwise, or a duration before now."""
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value.strip())
        except ValueError:
            try:
                return datetime.now(UTC) - parse_duration(str(value).removesuffix(" ago"))
            except (SpanvetError, OverflowError):
                raise SpanvetError(
                    f"{value!r} is not a time. Write 2027-01-31, 2027-01-31T14:00, or a time ago such as 24h or 7d."
                ) from None
    if value.tzinfo and not datetime.min.replace(tzinfo=UTC) <= value <= datetime.max.replace(tzinfo=UTC):
        raise SpanvetError(f"{value.isoformat()} lies outside the years 1 to 9999 in UTC.")
    return value if value.tzinfo else value.replace(tzinfo=UTC)


def to_ns(time: datetime) -> int:
    return max(-(2**63), min((time - _EPOCH) // timedelta(microseconds=1) * 1000, 2**63 - 1))


def from_ns(ns: int) -> datetime:
    return _EPOCH + timedelta(microseconds=ns // 1000)


def iso(time: datetime) -> str:
    return parse_time(time).astimezone(UTC).isoformat().replace("+00:00", "Z")
