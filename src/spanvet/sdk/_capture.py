"""Turn the application's values into attribute text: masked, bounded, and without touching them."""

import dataclasses
import datetime
import decimal
import enum
import functools
import itertools
import json
import math
import pathlib
import re
import uuid
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from spanvet.credentials import MASK, Secrets

MAX_VALUE_CHARS = 1_000_000
_MAX_DEPTH = 40
_MAX_OBJECT_DEPTH = 2  # of objects with no declared fields: a client or a connection leads on to the whole program
_MAX_ARRAY_CELLS = 10_000
_NODE_CHARS = 8
# When nine tenths of the room are used, the rest goes to short forms of what follows, so that one huge argument
# does not push out the small ones after it.
_SHORT_TEXT, _SHORT_LIST = 200, 20
_SCRUB_MARGIN = 4096  # a secret that straddles a cut is still recognised
_SHORTEST_ECHO = 6
_MAX_HIDDEN_VALUES = 40  # that are looked at inside one masked value
_SHORTEST_KEY_LOOK = 19  # a shorter field name cannot be an API key, and is not searched

_PAIRS = re.compile(r'\[\s*\[\s*"')
_AS_TEXT = (uuid.UUID, decimal.Decimal, pathlib.PurePath, datetime.timedelta, complex, range)
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def well_formed(text: str) -> str:
    """Replace lone surrogates, which protobuf refuses."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def parsed(value: Any) -> Any:
    """The data in a JSON object or array given as text; any other value as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


class Capture:
    """Copies the values of one span. A secret that was masked by name is also masked where a later value repeats it."""

    truncated = False
    _echoes: frozenset[str] = frozenset()

    def __init__(self, secrets: Secrets | None, limit: int) -> None:
        self.secrets = secrets
        self.limit = limit

    def text(self, value: object, *, by_name: bool = True, newest_first: bool = False) -> str:
        """A string as plain text, anything else as JSON, in at most `limit` characters.

        With `newest_first`, a list that is too long loses its beginning instead of its end.
        """
        room = self.limit
        while True:
            copier = Copier(self, room, by_name=by_name)
            copy = copier.copy(value[::-1])[::-1] if newest_first and isinstance(value, list) else copier.copy(value)
            text = copy if isinstance(copy, str) else _dumps(copy)
            if len(text) <= self.limit or not room:
                return well_formed(text)
            room //= 2  # escapes made it longer than counted

    def hide(self, value: object) -> str:
        if not isinstance(value, str):
            for secret in self._secrets_in(value):
                self.hide(secret)
        elif len(value) >= _SHORTEST_ECHO and value != MASK and len(self._echoes) < 100:
            self._echoes |= {value}
        return MASK

    def _secrets_in(self, masked: object) -> Iterator[str]:
        """The texts near the top of a masked value, less fields with a harmless name, such as a login's `user`."""
        found = [(masked, True)]
        for value, is_secret in itertools.islice(found, _MAX_HIDDEN_VALUES):  # it grows meanwhile
            if isinstance(value, str):
                if is_secret:
                    yield value
            elif isinstance(value, list | tuple):
                found += [(item, is_secret) for item in value[:_MAX_HIDDEN_VALUES]]
            elif self.secrets:
                fields = value.plain if type(value) is StandIn else _declared_fields(value) or value
                items = itertools.islice(fields.items(), _MAX_HIDDEN_VALUES) if isinstance(fields, dict) else ()
                found += [(item, isinstance(key, str) and self.secrets.named(key, item)) for key, item in items]

    def share_echoes(self, other: "Capture", text: str) -> None:
        """Both come to mask the secrets that either knows and `text` repeats."""
        repeated = {secret for secret in self._echoes | other._echoes if secret in text}
        self._echoes |= repeated
        for secret in repeated:
            other.hide(secret)

    def scrub(self, text: str) -> str:
        if self.secrets is None:
            return text
        for secret in self._echoes:
            text = text.replace(secret, MASK)
        return self.secrets.scrub(text)


class Copier:
    """Copies values into plain JSON data until its room is used up."""

    def __init__(self, capture: Capture, room: int, *, by_name: bool = True) -> None:
        self._capture = capture
        self._secrets = capture.secrets if by_name else None
        self._room = room
        self._reserve = room // 10
        self._harmless_keys: set[str] = set()
        self._path: list[int] = []
        self._object_depth = 0

    def has_room(self, items_so_far: int) -> bool:
        """Whether a list of this length may grow. If not, the span is marked as truncated."""
        if self._room > (0 if items_so_far < _SHORT_LIST else self._reserve):
            return True
        self._capture.truncated = True
        return False

    def spend(self, chars: int) -> None:
        self._room -= chars

    def copy(self, value: Any) -> Any:
        self._room -= _NODE_CHARS
        kind = type(value)
        if kind is str:
            return self._string(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() < 4096 else "<int>"
        if kind is float:
            return value if math.isfinite(value) else repr(value)
        if id(value) in self._path:
            return "<cycle>"
        if len(self._path) >= _MAX_DEPTH:
            self._capture.truncated = True
            return "<too deep>"
        self._path.append(id(value))
        try:
            return self._mapping(value) if kind is dict else self._list(value) if kind is list else self._other(value)
        except Exception:  # the application's own __repr__ or __iter__, or a change by another thread
            return f"<{kind.__name__}>"
        finally:
            self._path.pop()

    def _string(self, text: str) -> str:
        if len(text) <= _SHORT_TEXT < self._room - self._reserve and text[:1] not in "{[":
            clean = self._capture.scrub(text)
            if clean is text:  # by far the most usual case
                self._room -= len(text)
                return text
        room = max(self._room - self._reserve, min(self._room, _SHORT_TEXT), 0)
        head = text[: room + _SCRUB_MARGIN]
        clean = self._capture.scrub(self._mask_json(head) if head[:1] in "{[" else head)
        if len(clean) > room or len(head) < len(text):
            self._capture.truncated = True
            clean = self._shorten_json(text, room) or clean[:room] + "…"
        self._room -= len(clean)
        return clean

    def _mask_json(self, text: str) -> str:
        """Mask by name inside JSON that came as text. Text without a secret keeps its spelling."""
        may_hold_one = self._secrets is not None and (_PAIRS.match(text) or self._secrets.may_name_one(text))
        if not may_hold_one or (data := parsed(text)) is text:
            return text
        masked = _dumps(Copier(self._capture, _NODE_CHARS * 2 * len(text)).copy(data))
        return masked if MASK in masked else text

    def _shorten_json(self, text: str, room: int) -> str | None:
        """JSON that came as text stays JSON when it is cut."""
        if len(text) > 20 * MAX_VALUE_CHARS or (data := parsed(text)) is text:
            return None
        return _dumps(Copier(self._capture, room).copy(data))

    def _mapping(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        copy: dict[str, Any] = {}
        for key, value in mapping.items():
            if self._room <= self._reserve and not self.has_room(len(copy)):
                break
            self._room -= _NODE_CHARS
            if type(key) is str and key in self._harmless_keys:
                self._room -= len(key)
                copy[key] = self.copy(value)
                continue
            name = self._name(key)
            is_secret = self._secrets is not None and self._secrets.named(name, value)
            copy[name] = self._capture.hide(value) if is_secret else self.copy(value)
        return copy

    def _name(self, key: object) -> str:
        if type(key) is str and len(key) < _SHORTEST_KEY_LOOK:
            self._room -= len(key)
            if self._secrets is None or self._secrets.is_harmless(key):
                self._harmless_keys.add(key)
            return key
        name = self.copy(key)
        return name if isinstance(name, str) else _dumps(name)

    def _list(self, items: Iterable[Any]) -> list[Any]:
        copy: list[Any] = []
        for item in items:
            if self._room <= self._reserve and not self.has_room(len(copy)):
                break
            # A list of two that stands by itself is more likely two names, as in `columns=["pin", "city"]`.
            masked = self._secret_pair(item) if type(item) is list and len(item) == 2 else None
            copy.append(masked or self.copy(item))
        return copy

    def _secret_pair(self, pair: Sequence[Any]) -> list[Any] | None:
        """Headers and query parameters often come as (name, value). None unless the name is a secret's."""
        name, value = pair
        if self._secrets is not None and isinstance(name, str) and self._secrets.named(name, value):
            return [self.copy(name), self._capture.hide(value)]
        return None

    def _other(self, value: Any) -> Any:
        kind: Any = type(value)
        if (plain := value.plain if kind is StandIn else stand_in(value)) is not NotImplemented:
            return self._mapping(plain) if type(plain) is dict else self.copy(plain)
        if isinstance(value, Mapping):
            return self._mapping(value)
        if isinstance(value, Sequence | Set):
            masked = self._secret_pair(value) if isinstance(value, tuple) and len(value) == 2 else None
            return masked or self._list(value)
        if hasattr(kind, "shape"):  # arrays and data frames
            is_small = hasattr(kind, "tolist") and math.prod(value.shape) <= _MAX_ARRAY_CELLS
            return self.copy(value.tolist() if is_small else repr(value))
        if isinstance(value, Iterable | AsyncIterable) or callable(value):  # reading may use it up, or run a query
            return f"<{kind.__name__}>"
        if kind.__repr__ is not object.__repr__:
            return self._string(repr(value))
        if kind.__str__ is not object.__str__:
            return self._string(str(value))
        return self._plain_object(value)

    def _plain_object(self, value: object) -> Any:
        public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        if not public or self._object_depth >= _MAX_OBJECT_DEPTH:
            return f"<{type(value).__name__}>"
        self._object_depth += 1
        try:
            return self._mapping(public)
        finally:
            self._object_depth -= 1


@dataclasses.dataclass(eq=False, slots=True)
class StandIn:
    """Takes the place of an object, even as a key or in a set."""

    plain: Any


def stand_in(value: Any) -> Any:
    """What is recorded for an object that is a single value or has declared fields. Otherwise NotImplemented."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (int, float)):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return f"<{len(value)} bytes>"
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, _AS_TEXT):
        return str(value)
    if (fields := _declared_fields(value)) is None:
        return NotImplemented
    return fields["root"] if len(fields) == 1 and "root" in fields else fields


@functools.lru_cache(maxsize=1024)
def _dataclass_fields(kind: type) -> tuple[str, ...] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return tuple(field.name for field in dataclasses.fields(kind) if field.repr)


def _declared_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, pydantic model, named tuple or database row, less those kept out of its repr."""
    kind: Any = type(value)
    if (names := _dataclass_fields(kind)) is not None:
        return {name: getattr(value, name, None) for name in names}
    if hasattr(kind, "__pydantic_fields__"):
        shown = {name for name, field in kind.__pydantic_fields__.items() if field.repr and not field.exclude}
        return {name: item for name, item in vars(value).items() if name in shown} | (value.__pydantic_extra__ or {})
    if hasattr(kind, "_asdict"):
        return dict(value._asdict())
    if kind.__module__ == "sqlite3" and kind.__name__ == "Row":
        return dict(value)
    return None
