"""Matches a JSON value against what a user expects of it.

An expectation maps paths (`address.city`, `items[0].id`, `items[*].id`, or `$` for the whole) to rules. A rule is a
mapping of conditions, such as `{contains: Amazon}`, or else a literal, whose objects may lack keys that the value has.
"""

from __future__ import annotations

import difflib
import json
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any

import polars as pl
from pydantic import AfterValidator, JsonValue
from pydantic_core import from_json

from spanvet import placeholders
from spanvet.credentials import MASK
from spanvet.documents import mistake, spelled

Matcher = Callable[[Any], str | None]  # says how a value differs, or None if it matches
_Rule = Callable[[Any, str], str | None]  # the same, given the value's path
MISSING: Any = object()
_BOUNDS = {
    "min": (operator.ge, "at least"),
    "max": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
CONDITIONS = ("equals", "contains", "pattern", "one_of", "range", *_BOUNDS, "schema", "absent", "ignore_case")
# What other tools call their conditions. Taken for keys of an object, these would silently never match.
_FOREIGN = re.compile(
    r"\$?(eq|ne|[gl]te?|in|not(_\w+)?|regexp?|matches|(starts|ends)_?with|(greater|less)_than|m..imum|exists|between)"
)
_OPEN = re.compile(
    rf"{placeholders.PATTERN}.*, expected (to match|to contain|at least|at most|above|below) "
    rf"|does not fit the schema: .*{placeholders.PATTERN}"
)
_SHOWN_CHARACTERS = 80
_encode = json.JSONEncoder(ensure_ascii=False).encode


def parsed(text: str | None) -> Any:
    """The value of a JSON text, with whole numbers of any size; MISSING if it is not JSON."""
    try:
        return MISSING if text is None else from_json(text, allow_inf_nan=False)
    except ValueError:
        return MISSING


def shown(value: Any) -> str:
    """A value as JSON, cut to fit in a reason."""
    text = _encode(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 1]}…"


def canonical(value: Any, *, ignore_case: bool = False) -> str:
    """The same text for equal JSON values: the order of keys is free and 1 is 1.0, but true is not 1."""
    if isinstance(value, str):
        return repr(value.casefold() if ignore_case else value)
    if isinstance(value, dict):
        return f"{{{','.join([f'{key!r}:{canonical(value[key], ignore_case=ignore_case)}' for key in sorted(value)])}}}"
    if isinstance(value, list):
        return f"[{','.join([canonical(item, ignore_case=ignore_case) for item in value])}]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


@lru_cache(4096)
def _keys(path: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^.\[\]]+", re.sub(r"^\$(?=$|[.\[])", "", path)))


def _below(path: str, key: str | int) -> str:
    return f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}" if path else key


def at(value: Any, path: str, base: str = "") -> list[tuple[str, Any]]:
    """Each place that `path` names, with its value or MISSING. A key that is spelled like the whole path wins."""
    if isinstance(value, dict) and path in value:
        return [(_below(base, path), value[path])]
    found = [(base, value)]
    for key in _keys(path):
        found = [child for place, parent in found for child in _children(parent, key, place)]
    return found


def _children(parent: Any, key: str, place: str) -> list[tuple[str, Any]]:
    if isinstance(parent, dict):
        return [(_below(place, name), parent.get(name, MISSING)) for name in (parent if key == "*" else [key])]
    if isinstance(parent, list) and key == "*":
        return [(_below(place, index), item) for index, item in enumerate(parent)]
    if isinstance(parent, list) and re.fullmatch("-?[0-9]{1,9}", key):
        return [(_below(place, int(key)), parent[int(key)] if -len(parent) <= int(key) < len(parent) else MISSING)]
    return [(_below(place, key), MISSING)]


def _differs(value: Any, path: str, expected: str) -> str:
    return f"{path or 'the value'} is {'missing' if value is MISSING else shown(value)}, expected {expected}"


def _holds(test: Callable[[Any], Any], expected: str) -> _Rule:
    return lambda value, path: None if value is not MISSING and test(value) else _differs(value, path, expected)


def _difference(wanted: Any, value: Any, path: str) -> str | None:
    """The first place in which two values are not exactly equal."""
    if isinstance(wanted, dict) and isinstance(value, dict):
        places = [(key, wanted.get(key, MISSING), value.get(key, MISSING)) for key in {**wanted, **value}]
    elif isinstance(wanted, list) and isinstance(value, list) and len(wanted) == len(value):
        places = [(index, item, value[index]) for index, item in enumerate(wanted)]
    elif wanted == value and isinstance(wanted, bool) == isinstance(value, bool):
        return None
    else:
        return _differs(value, path, "none" if wanted is MISSING else shown(wanted))
    return next(filter(None, (_difference(item, got, _below(path, key)) for key, item, got in places)), None)


def _all(rules: list[_Rule]) -> _Rule:
    if len(rules) == 1:
        return rules[0]
    return lambda value, path: next(filter(None, (rule(value, path) for rule in rules)), None)


def _member(path: str, rule: _Rule, any_element: bool) -> _Rule:
    def check_any(value: Any, base: str) -> str | None:
        problems = []
        for place, found in at(value, path, base):
            if not (problem := rule(found, place)):
                return None
            problems.append(problem)
        return max(problems, key=is_open, default=f"{_below(base, path)} has no element")

    def check(value: Any, base: str) -> str | None:
        for place, found in at(value, path, base):
            if problem := rule(found, place):
                return problem
        return None

    return check_any if any_element and "*" in path else check


def _rule(spec: Any, any_element: bool = False) -> _Rule:
    if isinstance(spec, list):
        length = _holds(lambda value: isinstance(value, list) and len(value) == len(spec), shown(spec))
        return _all(
            [length, *(_member(str(index), _rule(item, any_element), False) for index, item in enumerate(spec))]
        )
    if not isinstance(spec, dict):
        return lambda value, path: _difference(spec, value, path)
    given = {spelled(key): item for key, item in spec.items()}
    others = [key for key in spec if spelled(key) not in CONDITIONS]
    if spec and not others:
        ignore_case = _typed(given.pop("ignore_case", False), bool, "`ignore_case` is true or false")
        if not given or (given.get("absent") and len(given) > 1):
            raise ValueError("`ignore_case` needs a condition beside it, and `absent: true` can have none")
        return _all([_condition(name, operand, ignore_case) for name, operand in given.items()])
    if spec and (len(others) < len(spec) or all(map(_looks_like_condition, given))):
        raise ValueError(
            f"{others[0]!r} is not a condition. Valid: {', '.join(CONDITIONS)}. "
            f"For an object with such keys, write {{equals: {{...}}}} or a path that ends in .{others[0]}"
        )
    is_object = _holds(lambda value: isinstance(value, dict), f"an object like {shown(spec)}")
    return _all([is_object, *(_member(path, _rule(item, any_element), any_element) for path, item in spec.items())])


@lru_cache(4096)
def _looks_like_condition(key: str) -> bool:
    return bool(_FOREIGN.fullmatch(key) or difflib.get_close_matches(key, CONDITIONS, 1, 0.85))


def _typed(operand: Any, kind: Any, demand: str) -> Any:
    if not isinstance(operand, kind) or (isinstance(operand, bool) and kind is not bool) or operand == []:
        raise ValueError(f"{demand}, not {shown(operand)}")
    return operand


def _condition(name: str, operand: Any, ignore_case: bool) -> _Rule:
    match name:
        case "equals" if not ignore_case:
            return lambda value, path: _difference(operand, value, path)
        case "equals" | "one_of":
            options = [operand] if name == "equals" else _typed(operand, list, "`one_of` takes a list of values")
            allowed = {canonical(option, ignore_case=ignore_case) for option in options}
            expected = shown(operand) if name == "equals" else f"one of {shown(operand)}"
            return _holds(lambda value: canonical(value, ignore_case=ignore_case) in allowed, expected)
        case "contains":
            return _all(
                [_contains(part, ignore_case) for part in (operand if isinstance(operand, list) else [operand])]
            )
        case "pattern":
            finds = searcher("(?i)" * ignore_case + _typed(operand, str, "`pattern` takes a text"))
            return _holds(lambda value: (text := _text(value)) is not None and finds(text), f"to match {operand}")
        case "range":
            if len(_typed(operand, list, "`range` takes [least, most]")) != 2:
                raise ValueError(f"`range` takes [least, most], not {shown(operand)}")
            ends = [_bound("min", operand[0]), _bound("max", operand[1])]
            if type(operand[0]) is str or type(operand[1]) is str or operand[0] <= operand[1]:
                return _all(ends)
            raise ValueError(f"nothing lies in the range {shown(operand)}; the least comes first")
        case "schema":
            return _schema(_typed(operand, dict, "`schema` takes a JSON Schema"))
        case "absent" if _typed(operand, bool, "`absent` is true or false"):
            return lambda value, path: None if value is MISSING or value is None else _differs(value, path, "none")
        case "absent":
            return _holds(lambda value: value is not None, "a value")
    return _bound(name, operand)


def _text(value: Any) -> str | None:
    return str(value) if type(value) in (str, int, float) else None


def _contains(part: Any, ignore_case: bool) -> _Rule:
    fold = str.casefold if ignore_case else str
    is_element = _rule({"equals": part, "ignore_case": True} if ignore_case and isinstance(part, str) else part)
    needle = _text(part)

    def test(value: Any) -> bool:
        if isinstance(value, list):
            return any(is_element(item, "") is None for item in value)
        return needle is not None and (text := _text(value)) is not None and fold(needle) in fold(text)

    return _holds(test, f"to contain {shown(part)}")


def _bound(name: str, limit: Any) -> _Rule:
    """Numbers count when written as text too, and ISO dates compare by day."""
    compare, words = _BOUNDS[name]
    date = re.compile(r"\d{4}-\d\d-\d\d")
    number = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)
    if isinstance(limit, str) and date.fullmatch(limit):
        return _holds(lambda v: isinstance(v, str) and date.match(v) and compare(v[:10], limit), f"{words} {limit}")
    _typed(limit, int | float, "a bound is a number, or a date such as 2027-01-31")

    def test(value: Any) -> bool:
        value = float(value) if isinstance(value, str) and len(value) < 100 and number.fullmatch(value) else value
        return type(value) in (int, float) and compare(value, limit)

    return _holds(test, f"{words} {limit}")


@lru_cache(1024)
def _validator(schema: str, syntax: Any = "ecma262") -> Any:
    """It fetches nothing, and its patterns run in linear time."""
    import jsonschema_rs

    linear = jsonschema_rs.RegexOptions(syntax=syntax)
    try:
        return jsonschema_rs.validator_for(schema, offline=True, pattern_options=linear, validate_formats=True)
    except jsonschema_rs.ValidationError as error:
        if error.message.endswith('"regex"'):
            raise ValueError(
                f"{error.instance} is not a valid pattern. Look-around and back-references are not supported"
            ) from None
        raise ValueError(f"not a valid JSON Schema, or one that refers outside itself: {error.message}") from None


def searcher(pattern: str) -> Callable[[str], bool]:
    """Whether a text contains a match, in linear time. The syntax is that of Polars: Rust's `regex`."""
    return _validator(_encode({"pattern": pattern}), "engine").is_valid  # type: ignore[no-any-return]


def _schema(schema: dict[str, Any]) -> _Rule:
    validator = _validator(_encode(schema))

    def check(value: Any, path: str) -> str | None:
        if value is MISSING:
            return _differs(value, path, "to fit the schema")
        if validator.is_valid(value):
            return None
        try:
            validator.validate(value)
        except ValueError as error:
            for key in error.instance_path:  # type: ignore[attr-defined]
                path = _below(path, key)
            said = error.message  # type: ignore[attr-defined]
        said = said if len(said) <= 200 else f"{said[:80]}…{said[-119:]}"
        return f"{path or 'the value'} does not fit the schema: {said}"

    return check


def matcher(expected: Mapping[str, Any], *, exact: bool = False, any_element: bool = False) -> Matcher:
    """Compiles an expectation. With `exact` it is one literal, with no paths and no conditions, and nothing may differ.

    With `any_element`, one of the values that a `*` stands for is enough.
    Call it in a validator, where a bad rule becomes a mistake at its path.
    """
    if exact:
        return lambda value: _difference(expected, value, "")
    rules = []
    for path, spec in expected.items():
        try:
            rules.append(_member(path, _rule(spec, any_element), any_element))
        except ValueError as error:
            raise mistake(str(error), path) from None
    whole = _all(rules)
    return lambda value: whole(value, "")


def _compiles(expected: dict[str, JsonValue]) -> dict[str, JsonValue]:
    matcher(expected)
    return expected


# The type of a setting that holds an expectation.
Expectation = Annotated[dict[str, JsonValue], AfterValidator(_compiles)]


def is_open(problem: str) -> bool:
    """Whether a difference hangs on characters that masking or redaction has replaced."""
    return MASK in problem or _OPEN.search(problem) is not None


def by_distinct(texts: pl.Series, function: Callable[[str], Any], dtype: Any = pl.String) -> pl.Series:
    """`function` of each text, called once for each distinct one. NULL stays NULL."""
    distinct = texts.drop_nulls().unique()
    results = pl.Series([function(text) for text in distinct.to_list()], dtype=dtype)
    places = texts.to_frame("text").join(
        distinct.to_frame("text").with_row_index(), on="text", how="left", maintain_order="left"
    )
    return results.gather(places["index"]).alias(texts.name)
