"""The config's `redact:` section."""

from __future__ import annotations

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, field_validator, model_validator

from spanvet import personal_data, placeholders
from spanvet.documents import Document, Settings, as_list, mistake, not_among, read_yaml, spelled
from spanvet.errors import SpanvetError
from spanvet.ingest.redaction.rules import Rules

Kind = Literal[personal_data.Kind, "secret"]
_KINDS: tuple[str, ...] = get_args(Kind)
_SYNONYMS = {"e_mail": "email", "credit_card": "card", "ip": "ip_address"}
# "name" and the others are what a pattern written as a record of fields would be taken for.
_NO_LABELS = (
    *_KINDS,
    placeholders.BY_KEY,
    placeholders.DIGITS,
    "name",
    "label",
    "pattern",
    "regex",
    "replace",
    "replacement",
)
_MAX_RULES = 500


def _listed(value: Any) -> Any:
    """One name, or several with commas between them."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [] if value is None else value


def _is_key(rule: str) -> str:
    if not any(map(str.isalnum, rule)):
        raise ValueError(f"{rule!r} names no key. Write a name such as `password`, or a pattern such as `*_email`")
    if found := re.search(r"[\\^$|()\[\]+?]|^\.\*", rule):
        raise ValueError(f"{rule!r} has {found[0]!r}, but a key is a name in which only `*` stands for other text")
    return rule.strip()


def _problem_with(pattern: Any) -> str | None:
    import re2

    from spanvet.ingest.redaction.plain import compiled

    if isinstance(pattern, str) and re.match("\\w+:\u00a0", pattern):
        return "the colon after the label is followed by a no-break space. Type a plain one"
    if not isinstance(pattern, str) or "\b" in pattern:
        return "the pattern is missing, or YAML has read it as something else. Put it in single quotes"
    try:
        return "the pattern matches an empty text. Use + in place of *" if compiled(pattern).search("") else None
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").partition(":")[0]
        return f"not a regular expression ({cause}). There is no look-around and no back-reference"


class Redact(Settings):
    """What is replaced by a placeholder before it is stored."""

    kinds: list[Kind] = Field(default_factory=list)
    """Built-in kinds of data, or `all`."""
    keys: list[Annotated[str, AfterValidator(_is_key)]] = Field(default_factory=list, max_length=_MAX_RULES)
    """Names of attributes and of keys within JSON, whose values go. `*` stands for any text."""
    patterns: list[dict[str, str]] = Field(default_factory=list, max_length=_MAX_RULES)
    """Regular expressions, in a list or each under a label for its placeholders."""

    @model_validator(mode="before")
    @classmethod
    def _kinds_alone(cls, value: Any) -> Any:
        if isinstance(value, bool) or (isinstance(value, str) and spelled(value) in ("on", "off", "yes", "no", "none")):
            raise ValueError(
                "say what to redact, as in `redact: {kinds: all}`. "
                "To stop redacting, remove the section and run `spanvet redact --reset`"
            )
        return {"kinds": value} if isinstance(value, str | list) else value

    @field_validator("kinds", mode="before", json_schema_input_type=Literal[Kind, "all"] | list[Kind])
    @classmethod
    def _known_kinds(cls, value: Any) -> Any:
        if not isinstance(given := _listed(value), list | tuple):
            return given
        kinds: list[str] = []
        for place, kind in enumerate(given):
            word = spelled(kind)
            word = re.sub(r"(_number|_address|s|_numbers|_addresses)$", "", word) if word not in _KINDS else word
            if (word := _SYNONYMS.get(word, word)) not in (*_KINDS, "all"):
                raise not_among("kind", kind, (*_KINDS, "all"), place)
            kinds += _KINDS if word == "all" else [word]
        return list(dict.fromkeys(kinds))

    @field_validator("keys", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return _listed(value)

    @field_validator("patterns", mode="before", json_schema_input_type=str | list[str] | dict[str, str] | None)
    @classmethod
    def _labelled(cls, value: Any) -> Any:
        labelled = []
        for place, one in enumerate([] if value is None else as_list(value)):
            for label, pattern in one.items() if isinstance(one, dict) else [("text", one)]:
                where = str(label) if one is value else place
                if not re.fullmatch(placeholders.LABEL, spelled(label)) or spelled(label) in _NO_LABELS:
                    raise mistake(
                        f"{label!r} cannot label a pattern. Write a word of your own, as in `customer: 'K-\\d+'`", where
                    )
                if problem := _problem_with(pattern):
                    raise mistake(problem, where)
                labelled.append({spelled(label): pattern})
        return labelled

    @property
    def rules(self) -> Rules:
        return Rules(tuple(self.kinds), tuple(self.keys), tuple(pair for one in self.patterns for pair in one.items()))


class _Section(Settings):
    redact: Redact | None = None


def rules_in(config: Path, text: bytes | None = None) -> Rules:
    """A config's rules. Of its other sections, only the names are looked at."""
    try:
        document = read_yaml(config, None if text is None else text.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise SpanvetError(f"{config}: not UTF-8 text. Save the file as UTF-8.") from None
    own = document.value
    if isinstance(own, dict):
        for key, value in own.items():
            inner = [spelled(name) for name in value] if isinstance(value, dict) else []
            if spelled(key) in Redact.model_fields or "redact" in inner:
                raise SpanvetError(
                    f"{document.place([key])}: `redact:` must begin its line, with its rules indented below it."
                )
        own = {key: value for key, value in own.items() if difflib.get_close_matches(spelled(key), ["redact"], 1, 0.7)}
    section = Document(config, own or {}, node=document.node).as_model(_Section).redact
    return section.rules if section else Rules()
