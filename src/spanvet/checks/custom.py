"""Checks written as Python functions."""

from __future__ import annotations

import asyncio
import hashlib
import inspect
import itertools
import json
import marshal
import numbers
import re
import sys
import threading
import traceback
import types
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, overload

import numpy as np
import polars as pl
from pydantic import (
    Field,
    PlainSerializer,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from spanvet.checks.base import VERDICTS
from spanvet.checks.own import KEYS, OwnCheck
from spanvet.checks.scope import Scope
from spanvet.credentials import without_secrets
from spanvet.documents import as_list, folder_of, mistake, read_text, spelled
from spanvet.errors import SpanvetError
from spanvet.sessions.objects import Session, Step, Trace, sessions_of

Function = Callable[[Any], Any]
_Verdict = tuple[str, float | None, str, list[str] | None]
_REASON_CHARACTERS = 2000
_AWAITED_AT_ONCE = 512


@dataclass(frozen=True)
class Result:
    """What a function returns to give a reason. `outcome` is a bool or a score; `evidence`, the steps that show it."""

    outcome: bool | float | Literal["unknown", "skipped"]
    reason: str = ""
    evidence: Sequence[Step] = ()

    @classmethod
    def unknown(cls, reason: str) -> Result:
        """The spans can't tell."""
        return cls("unknown", reason)

    @classmethod
    def skipped(cls, reason: str) -> Result:
        """The check does not apply."""
        return cls("skipped", reason)


def _name(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


class PythonCheck(OwnCheck):
    """Runs a function of yours on each session, turn or step."""

    type: Literal["python"] = "python"
    function: Annotated[Function, PlainSerializer(_name), WithJsonSchema({"type": "string", "pattern": r"\.py:\w+$"})]
    """The file and the function in it, as `checks.py:is_polite`."""
    min_score: float = Field(0.5, ge=0, le=1)
    """If the function returns a score: the least that passes."""
    uses: list[Path] = Field(default_factory=list, exclude=True)
    """Other files that the function depends on. Editing one has the sessions scored again."""
    concurrency: int = Field(8, ge=1, le=_AWAITED_AT_ONCE, exclude=True)
    """How many calls of an async function run at once."""
    timeout_seconds: float = Field(60, gt=0, exclude=True)
    """How long one call of an async function may take."""

    _source: str = PrivateAttr()

    @model_validator(mode="before")
    @classmethod
    def _from_function(cls, data: Any, info: ValidationInfo) -> Any:
        """The function's name, docstring and annotation, and its decorator's settings, are the defaults."""
        if not isinstance(data, dict):
            return data
        data = {spelled(key): value for key, value in data.items()}
        function = data.get("function")
        if isinstance(function, str):
            function = _named(function, folder_of(info))
        if isinstance(function, PythonCheck):
            data = {name: getattr(function, name) for name in function.model_fields_set} | data
            function = function.function
        if not callable(function):
            return data
        level = _level(function)
        if level and spelled(data.setdefault("level", level)) != level:
            raise ValueError(f"{_name(function)} takes a {level.title()}, so its level cannot be {data['level']}")
        uses = data.get("uses", [])
        data["uses"] = [folder_of(info) / name for name in as_list(uses)]
        return {"name": _name(function), "description": inspect.getdoc(function), **data, "function": function}

    @model_validator(mode="after")
    def _with_source(self) -> PythonCheck:
        """Read now, since the files may change while the function that was loaded does not."""
        if not hasattr(self, "_source"):
            try:
                used = [hashlib.sha256(path.read_bytes()).hexdigest() for path in self.uses]
            except OSError as error:
                raise mistake(f"cannot read {error.filename}: {error.strerror}", "uses") from None
            self._source = "\n".join([_described(self.function), *used])
        return self

    def __call__(self, subject: Any) -> Any:
        """Calls the function, as a unit test of it would."""
        return self.function(subject)

    def source(self) -> str:
        return self._source

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        with redirect_stdout(sys.stderr):  # a stray print must not spoil `--format json`
            return super().evaluate(scope)

    def judge(self, scope: Scope, items: pl.DataFrame) -> pl.DataFrame:
        found = [VERDICTS.to_frame()]
        subjects = _objects(scope, items)
        while batch := dict(itertools.islice(subjects, _AWAITED_AT_ONCE)):
            returned = {number: self._called(subject) for number, subject in batch.items()}
            if pending := {number: value for number, value in returned.items() if inspect.isawaitable(value)}:
                future = asyncio.run_coroutine_threadsafe(self._awaited(list(pending.values())), _loop())
                try:
                    returned |= zip(pending, future.result(), strict=True)
                finally:
                    future.cancel()
            rows = [(number, *self._verdict(value)) for number, value in returned.items()]
            found.append(pl.DataFrame(rows, VERDICTS, orient="row"))
        return pl.concat(found)

    def _called(self, subject: Any) -> Any:
        try:
            return self.function(subject)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return error

    async def _awaited(self, pending: list[Awaitable[Any]]) -> list[Any]:
        slots = asyncio.Semaphore(self.concurrency)

        async def one(call: Awaitable[Any]) -> Any:
            async with slots:
                try:
                    async with asyncio.timeout(self.timeout_seconds) as limit:
                        return await call
                except (Exception, SystemExit) as error:
                    return TimeoutError(f"no result after {self.timeout_seconds:g} s") if limit.expired() else error

        return await asyncio.gather(*map(one, pending), return_exceptions=True)

    def _verdict(self, returned: Any) -> _Verdict:
        name = _name(self.function)
        if isinstance(returned, BaseException):
            return "error", None, _reason(f"{name} raised {_explained(returned, file_of(self.function))}"), None
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        result = returned if isinstance(returned, Result) else Result(*returned) if is_pair else Result(returned)
        outcome, reason, evidence = result.outcome, result.reason, result.evidence
        is_whole = (
            isinstance(reason, str) and isinstance(evidence, Sequence) and all(isinstance(s, Step) for s in evidence)
        )
        if is_whole and isinstance(outcome, bool | np.bool_):
            status, score, said = "pass" if outcome else "fail", float(outcome), f"returned {outcome}"
        elif is_whole and isinstance(outcome, numbers.Real) and 0 <= float(outcome) <= 1:
            score = float(outcome)
            status, said = "pass" if score >= self.min_score else "fail", f"scored {score:g}; {self.min_score:g} passes"
        elif is_whole and isinstance(outcome, str) and outcome in ("unknown", "skipped"):
            status, score, said = outcome, None, f"said {outcome}"
        else:
            wanted = "True, False, a score from 0 to 1, or a Result with a text as its reason and steps as its evidence"
            return "error", None, _reason(f"{name} returned {returned!r:.80}, not {wanted}"), None
        return status, score, _reason(reason or f"{name} {said}"), [step.span_id for step in evidence] or None


@overload
def check(function: Function, /) -> PythonCheck: ...
@overload
def check(**settings: Any) -> Callable[[Function], PythonCheck]: ...
def check(function: Function | None = None, /, **settings: Any) -> Any:
    """Makes a check of a function that takes a `Session`, a `Trace` or a `Step`, and may be async.

    It returns a bool, a score from 0 to 1, one of them with a reason, or a `Result`. `settings` are those of any
    check, such as `name`, `kind` and `when`, and those of `PythonCheck`.
    """
    if function is None:
        return lambda function: check(function, **settings)
    if not callable(function):
        raise SpanvetError(f"@spanvet.check takes its settings by name, as in @spanvet.check(name={function!r}).")
    folder = Path(file_of(function)).parent
    try:
        return PythonCheck.model_validate({**settings, "function": function}, context={"folder": folder})
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{key}: " for key in first["loc"][-1:])
        raise SpanvetError(
            f"@spanvet.check on {_name(function)}: {where}{first['msg'].removeprefix('Value error, ')}."
        ) from None


def checks_in(path: Path) -> list[PythonCheck]:
    """Runs a file, and returns the checks that `@spanvet.check` made in it or that it imports."""
    found = {id(value): value for value in vars(_module(path)).values() if isinstance(value, PythonCheck)}
    if not found:
        raise ValueError(f"{path} has no function with @spanvet.check")
    return list(found.values())


def _named(reference: str, folder: Path) -> Any:
    file, _, name = reference.rpartition(":")
    if not file.lower().endswith(".py"):
        raise mistake(f"{reference!r} does not name a file and a function, as checks.py:is_polite does", "function")
    function = getattr(_module(folder / file), name, None)
    if not callable(function):
        raise mistake(f"{file} has no function {name!r}", "function")
    return function


def _module(path: Path) -> types.ModuleType:
    try:
        name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]}"
        return run_file(name, path.resolve(), read_text(path))
    except SpanvetError as error:
        raise ValueError(str(error)) from None
    except (Exception, SystemExit) as error:
        raise ValueError(f"{path.name} raised {_explained(error, str(path.resolve()))}") from None


@cache
def run_file(name: str, path: Path, source: str) -> types.ModuleType:
    """As the module `name`, once for each text that the file has had. It can import the files beside it."""
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(__file__=str(path), __source__=source)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with redirect_stdout(sys.stderr):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _level(function: Function) -> str | None:
    signature = inspect.signature(function)
    try:
        (parameter,) = signature.bind(None).arguments
    except TypeError:
        raise ValueError(f"{_name(function)} must take one argument: a Session, a Trace or a Step") from None
    annotation = signature.parameters[parameter].annotation
    name = getattr(annotation, "__name__", str(annotation)).strip("'\"").rpartition(".")[2]
    if annotation is inspect.Parameter.empty or name == "Any":
        return None
    if name not in ("Session", "Trace", "Step"):
        raise ValueError(f"{_name(function)} must take a Session, a Trace or a Step, not {name}")
    return name.lower()


def file_of(function: Function) -> str:
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "")


def _described(function: Any) -> str:
    """The text of a function's whole file, with its helpers and constants, and the values that it holds."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):  # a partial, a bound method or an object that can be called
        inner = getattr(function, "func", None) or getattr(function, "__func__", None) or type(function).__call__
        held = [getattr(function, name, None) for name in ("args", "keywords")]
        held.append(getattr(getattr(function, "__self__", function), "__dict__", None))
        return _spelled_out(held) + (_described(inner) if inner is not type(inner).__call__ else "")
    try:
        source = "".join(inspect.findsource(function)[0])
    except OSError:  # typed at a prompt
        source = f"{function.__code__.co_names} {marshal.dumps(function.__code__, 2).hex()}"
    held = [function.__defaults__, function.__kwdefaults__, inspect.getclosurevars(function).nonlocals]
    return f"{function.__qualname__} {function.__code__.co_firstlineno} {_spelled_out(held)}\n{source}"


def _spelled_out(value: Any) -> str:
    """The same in every process: no address of an object, and no order of a set."""

    def other(item: Any) -> Any:
        return sorted(map(repr, item)) if isinstance(item, set | frozenset) else re.sub(r" at 0x\w+", "", repr(item))

    return json.dumps(value, default=other, skipkeys=True)


def _explained(error: BaseException, file: str) -> str:
    """An error, with the last line of the user's file that it passed."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f" ({Path(file).name}, line {lines[-1]})" if lines else ""
    return without_secrets(f"{type(error).__name__}: {error}").removesuffix(": ") + place


def _reason(text: str) -> str:
    return text[:_REASON_CHARACTERS].encode(errors="replace").decode()


def _by_turn(items: pl.DataFrame) -> pl.DataFrame:
    """Where several traces make up a turn, one item for the whole turn stands before all their steps."""
    if not items["continued"].any():
        return items
    is_trace = pl.col("item") == "trace"
    items = items.with_columns(
        row=pl.when(is_trace).then(pl.col("row").min().over("item", "session_key", "turn")).otherwise("row")
    )
    return pl.concat([items.filter(~is_trace), Scope.of(items, "trace").subjects.select(items.columns)]).sort("row")


def _objects(scope: Scope, items: pl.DataFrame) -> Iterator[tuple[int, Session | Trace | Step]]:
    key = KEYS[scope.level]
    known = {row[1:]: row[0] for row in scope.subjects.select("subject", "service", *key).iter_rows()}
    for session in sessions_of(_by_turn(items)):
        parts: Any = {"session": [session], "trace": session.traces, "step": session.steps}[scope.level]
        for part in parts:
            if (number := known.get((session.service, *(getattr(part, name) for name in key)))) is not None:
                yield number, part


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a client that a check keeps is tied to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="spanvet-checks", daemon=True).start()
    return loop
