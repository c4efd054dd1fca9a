"""Reads the files that users write, and reports their mistakes with the file, the line and the valid choices."""

from __future__ import annotations

import ast
import difflib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, SequenceNode

from spanvet.credentials import hosts_only, without_secrets
from spanvet.errors import SpanvetError

MAX_FILE_BYTES = 64 << 20
_MAX_VALUES = 5_000_000  # once YAML's aliases are written out
M = TypeVar("M", bound=BaseModel)


def spelled(word: Any) -> str:
    """A key or a choice, without differences of letter case and separator."""
    text = str(word).strip().lower()
    return text if text.isidentifier() else re.sub(r"[\s-]+", "_", text)


def as_list(given: Any) -> Any:
    """For a setting that takes one value or several."""
    return given if isinstance(given, list | tuple) else [given]


def mistake(text: str, place: str | int) -> ValidationError:
    """An error to raise from a validator, about the key or the list element `place` of the value that it got."""
    error = PydanticCustomError("choice", "{text}", {"text": text})
    return ValidationError.from_exception_data("settings", [InitErrorDetails(type=error, loc=(place,), input=place)])


def not_among(what: str, given: Any, choices: Iterable[str], place: str | int) -> ValidationError:
    """The `mistake` of an unknown key or choice."""
    choices = sorted(choices)
    near = difflib.get_close_matches(spelled(given), choices, 1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    found = f"{what} is missing" if given is None else f"unknown {what} {given!r}"
    return mistake(f"{found}.{hint} Valid: {', '.join(choices)}", place)


def _bare_amount(given: Any) -> Any:
    return given.strip().removeprefix("$") if isinstance(given, str) else given


Dollars = Annotated[
    float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_bare_amount, json_schema_input_type=float | str)
]


class Settings(BaseModel):
    """The base of all that users write. Keys and choices may be in any letter case; an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        hide_input_in_errors=True,
        populate_by_name=True,
        coerce_numbers_to_str=True,
    )

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler, /) -> dict[str, Any]:
        """Describes each field by its docstring. Pydantic would parse their sources on import, in every command."""
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        for name, field in cls.model_fields.items():
            docstrings = next(known for base in cls.__mro__ if name in (known := _docstrings(base)))
            if docstrings[name] and (key := field.alias or name) in properties:
                properties[key]["description"] = docstrings[name]
        return schema

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known, choices_of = {}, _choices(cls)
        for key, value in data.items():
            if (name := spelled(key)) not in choices_of:
                raise not_among("key", key, [field.alias or own for own, field in cls.model_fields.items()], str(key))
            if name in known:
                raise ValueError(f"{key!r} is given twice")
            is_choice = isinstance(value, str) and choices_of[name] and spelled(value) in choices_of[name]
            known[name] = spelled(value) if is_choice else value
        return known


@cache
def _choices(settings: type[Settings]) -> dict[str, list[Any]]:
    """For each key that may be given, the fixed words that it takes, if any."""
    found = {}
    for name, field in settings.model_fields.items():
        options = (field.annotation, *get_args(field.annotation))
        words = [word for option in options if get_origin(option) is Literal for word in get_args(option)]
        found[name] = found[field.alias or name] = words
    return found


@cache
def _docstrings(settings: type) -> dict[str, str | None]:
    """For each field that the class itself declares."""
    found: dict[str, str | None] = dict.fromkeys(inspect.get_annotations(settings))
    body: list[Any] = ast.parse(textwrap.dedent(inspect.getsource(settings))).body
    for field, after in itertools.pairwise(body[0].body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
            found[ast.unparse(field.target)] = inspect.cleandoc(ast.literal_eval(after.value))
    return found


def folder_of(info: ValidationInfo) -> Path:
    """In a validator: the folder against which a relative path is meant."""
    return Path((info.context or {}).get("folder", ".")).absolute()


class _Constructor(SafeConstructor):
    """Leaves as text what YAML would turn into something that no JSON value equals: dates, and ids such as 007."""

    def construct_yaml_int(self, node: Any) -> Any:
        return node.value if re.match(r"0\d|.*_", node.value) else super().construct_yaml_int(node)

    def construct_yaml_str(self, node: Any) -> Any:
        """JSON's escapes write an emoji as two halves."""
        return super().construct_yaml_str(node).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.construct_yaml_str)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_yaml_int)


@dataclass(frozen=True)
class Document:
    """A value read from a file. `line` is where it starts, and `node` its YAML tree if it has one."""

    path: Path
    value: Any
    line: int = 1
    node: Any = None

    def as_model(self, model: type[M]) -> M:
        try:
            return model.model_validate(self.value, context={"folder": self.path.parent})
        except ValidationError as error:
            problems = [f"{self.place(problem['loc'])}: {_plain(problem)}" for problem in error.errors()]
            raise SpanvetError(_discreet("\n".join(list(dict.fromkeys(problems))[:10]))) from None
        except RecursionError:
            raise SpanvetError(f"{self.place(())}: nested too deeply.") from None

    def place(self, keys: Sequence[int | str]) -> str:
        """`file, line N (path.to.key)` for the value at `keys`, or for the nearest one that exists."""
        node, line, value, path = self.node, self.line, self.value, ""
        for key in keys:
            if isinstance(value, list) and isinstance(key, int) and key < len(value):
                value, path = value[key], f"{path}[{key}]"
                node = node.value[key] if isinstance(node, SequenceNode) else None
                line = node.start_mark.line + 1 if node else line
            elif isinstance(value, dict) and (names := [name for name in value if spelled(name) == spelled(key)]):
                value, path = value[names[0]], f"{path}.{names[0]}"
                pairs = [p for p in node.value if p[0].value == str(names[0])] if isinstance(node, MappingNode) else []
                line, node = (pairs[0][0].start_mark.line + 1, pairs[0][1]) if pairs else (line, None)
        return f"{self.path}, line {line}" + (f" ({path.lstrip('.')})" if path else "")

    def item(self, key: int | str) -> Document:
        """An element of a list, or a member of a mapping."""
        node = self.node
        if node is not None:
            node = node.value[key] if isinstance(key, int) else next((v for k, v in node.value if k.value == key), None)
        return Document(self.path, self.value[key], node.start_mark.line + 1 if node else self.line, node)


def _plain(problem: Any) -> str:
    if problem["type"] == "missing":
        return f"{problem['loc'][-1]!r} is missing."
    message = str(problem["msg"]).removeprefix("Value error, ").rstrip(".")
    if problem["type"] in ("choice", "value_error"):
        return f"{message}."
    message = re.sub(r"dictionary( or instance of \w+)?", "mapping of keys to values", message)
    given, message = problem["input"], message.replace("Input should", "should")
    if any(re.search("url|header|key|command|^run$", key) for key in problem["loc"] if isinstance(key, str)):
        return f"{message}."
    nouns: dict[object, str] = {dict: "a mapping", list: "a list"}
    return f"{message}, not {nouns.get(type(given)) or _discreet(repr(given))[:80]}."


def _discreet(message: str) -> str:
    """A mistake is often a secret in the wrong place."""
    return without_secrets(hosts_only(message))


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SpanvetError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SpanvetError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise SpanvetError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error


def read_yaml(path: Path, text: str | None = None) -> Document:
    """With `text`, that is read in place of the file."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        node = yaml.compose(read_text(path) if text is None else text)
        if _size(node, {}) > _MAX_VALUES:
            raise SpanvetError(f"{path} has more than {_MAX_VALUES:,} values once its aliases are written out.")
        value = None if node is None else yaml.constructor.construct_document(node)
    except MarkedYAMLError as error:
        # An unclosed bracket or quote is noticed lines after it began.
        began = error.context_mark and error.context_mark.line != error.problem_mark.line
        context = f" ({error.context} that begins on line {error.context_mark.line + 1})" if began else ""
        problem = _discreet(re.sub(r"(?s) with value .*", "", error.problem))  # of a key that is given twice
        raise SpanvetError(f"{path}, line {error.problem_mark.line + 1}: not valid YAML: {problem}{context}.") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise SpanvetError(f"{path}: not valid YAML: {_discreet(str(error))}") from None
    except RecursionError:
        raise SpanvetError(f"{path}: nested too deeply.") from None
    return Document(path, value, 1, node)


def _size(node: Any, known: dict[int, int]) -> int:
    if id(node) not in known:
        children = node.value if isinstance(node, SequenceNode) else []
        children = [value for _, value in node.value] if isinstance(node, MappingNode) else children
        known[id(node)] = 1 + sum(_size(child, known) for child in children)
    return known[id(node)]
