"""What a sealed tool gives in place of running: a case's stub, or a recorded result."""

import base64
import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from spanvet.credentials import MASK

# As in a dataset: `args`, and one of `result`, `error` and `timeout`. A recorded one has its `tool`.
Answer = dict[str, Any]
_MAX_UNPACKED_BYTES = 8 << 20


class Stubs:
    """Those of one trial. With a `folder`, every process of the trial knows which have been used."""

    def __init__(self, given: Mapping[str, Any] | None = None, folder: Path | None = None) -> None:
        self.given, self.folder = given or {}, folder
        self._used: dict[str, object] = {}

    @classmethod
    def written(cls, given: Mapping[str, Any], folder: Path) -> "Stubs":
        folder.mkdir()
        (folder / "stubs.json").write_text(json.dumps(given), "utf-8")
        return cls(given, folder)

    @classmethod
    def read(cls, folder: Path) -> "Stubs":
        """A process that has outlived its run finds none."""
        with suppress(FileNotFoundError):
            return cls(json.loads((folder / "stubs.json").read_bytes()), folder)
        return cls()

    @cached_property
    def packed(self) -> str:
        """For a header."""
        return base64.urlsafe_b64encode(zlib.compress(json.dumps(self.given).encode(), 9)).decode()

    @classmethod
    def unpacked(cls, packed: str) -> "Stubs":
        text = zlib.decompressobj().decompress(base64.urlsafe_b64decode(packed), _MAX_UNPACKED_BYTES)
        return cls(dict(json.loads(text)))

    @property
    def is_replay(self) -> bool:
        return "recording" in self.given

    def take(self, tool: str, arguments: dict[str, Any], defaults: dict[str, Any]) -> tuple[str, Answer] | None:
        """The first unused answer that fits a call, or else the last that fits; and where it is from."""
        arguments = defaults | arguments
        stubs = enumerate(self.given.get("stubs", {}).get(tool, ()))
        calls = [(index, call) for index, call in enumerate(self.given.get("recording", ())) if call["tool"] == tool]
        place = list(self.given.get("stubs", {})).index(tool) if tool in self.given.get("stubs", {}) else None
        for source, fitting in (
            ("stub", {f"{place}-{index}": stub for index, stub in stubs if _meets(stub.get("args"), arguments)}),
            ("recording", {str(i): call for i, call in calls if _is_same(call.get("args"), arguments, defaults)}),
            ("recording", {str(i): call for i, call in calls if _is_alike(call.get("args"), arguments, defaults)}),
        ):
            if fitting:
                *earlier, last = fitting
                return source, fitting[next(filter(self._claim, earlier), last)]
        return None

    def _claim(self, name: str) -> bool:
        if self.folder is None:
            return self._used.setdefault(name, token := object()) is token
        try:
            (self.folder / name).touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            return False
        return True


def _meets(conditions: dict[str, Any] | None, arguments: dict[str, Any]) -> bool:
    if not conditions:
        return True
    from spanvet.checks.values import matcher

    return matcher(conditions)(arguments) is None


def _is_same(recorded: Any, arguments: dict[str, Any], defaults: dict[str, Any]) -> bool:
    return isinstance(recorded, dict) and defaults | recorded == arguments


def _is_alike(recorded: Any, arguments: dict[str, Any], defaults: dict[str, Any]) -> bool:
    """Arguments that were recorded without their names stand for the only one."""
    if isinstance(recorded, dict):
        return _differs_in_wording(defaults | recorded, arguments)
    return recorded is None or any(_differs_in_wording(recorded, value) for value in arguments.values())


def _differs_in_wording(recorded: Any, given: Any) -> bool:
    """A model words a sentence anew each time. Another id or number is another call, whose result we don't have."""
    if isinstance(recorded, dict) and isinstance(given, dict):
        return all(_differs_in_wording(recorded.get(key), given.get(key)) for key in recorded | given)
    if isinstance(recorded, list) and isinstance(given, list):
        return len(recorded) == len(given) and all(map(_differs_in_wording, recorded, given))
    if isinstance(recorded, str) and isinstance(given, str) and min(len(recorded.split()), len(given.split())) > 2:
        return True
    return recorded == MASK or str(recorded).casefold() == str(given).casefold()
