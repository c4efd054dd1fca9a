"""Rules on replies that a program reads: JSON, and required fields."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Literal

import polars as pl
from pydantic import ConfigDict, Field, JsonValue, ValidationInfo, field_validator
from pydantic_core import from_json

from spanvet.checks import values
from spanvet.checks.scope import Scope
from spanvet.checks.text.rule import FENCE, HOLDS, TEXT, TextRule, each_distinct, json_in, listed, unfenced
from spanvet.checks.text.words import Phrases, any_phrase
from spanvet.documents import folder_of, read_text, read_yaml
from spanvet.errors import SpanvetError

col = pl.col


class Json(TextRule):
    """The reply must be valid JSON, and fit a schema or rules on its fields if there are any."""

    model_config = ConfigDict(serialize_by_alias=True)

    type: Literal["json"] = "json"
    json_schema: dict[str, JsonValue] | None = Field(None, alias="schema")
    """A JSON Schema, or the name of a JSON or YAML file that holds one."""
    fields: values.Expectation = Field(default_factory=dict)
    """Rules by path, as for a tool's arguments: `{status: {one_of: [open, closed]}, items[*].price: {min: 0}}`."""
    allow_fence: bool = False
    """Accept JSON inside a Markdown code fence."""

    @field_validator("json_schema", mode="before", json_schema_input_type=dict[str, Any] | str | None)
    @classmethod
    def _valid_schema(cls, schema: Any, info: ValidationInfo) -> Any:
        if isinstance(schema, str | Path):
            schema = _schema_in(folder_of(info) / schema)
        if schema is not None:
            values.matcher({"$": {"schema": schema}})
        return schema

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        rules: list[dict[str, Any]] = [self.fields, {"$": {"schema": self.json_schema}} if self.json_schema else {}]
        matchers = [values.matcher(rule) for rule in rules if rule]

        def judge(text: str) -> tuple[bool, str]:
            try:
                value = from_json(text, allow_inf_nan=False)
            except ValueError as error:
                return False, f"is not JSON: {error}"
            problem = next(filter(None, (differs(value) for differs in matchers)), None)
            return (False, f"is JSON, but {problem}") if problem else (True, "is JSON" + " that fits" * bool(matchers))

        if self.allow_fence:
            return each_distinct(texts.with_columns(text=unfenced(texts["text"])), judge)
        fenced = pl.lit("is in a code fence, so it is not JSON; `allow_fence: true` accepts that")
        return each_distinct(texts, judge).with_columns(
            said=pl.when(~HOLDS & TEXT.str.contains(FENCE)).then(fenced).otherwise("said")
        )


def _schema_in(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(read_text(path)) if path.suffix.lower() == ".json" else read_yaml(path).value
    except SpanvetError as error:
        raise ValueError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"{path} holds no JSON Schema")
    return schema


class RequiredFields(TextRule):
    """The reply must give a value for each field: as a key of its JSON, or on a line such as `Total: 39.90`."""

    type: Literal["required_fields"] = "required_fields"
    fields: Phrases
    """Paths in JSON, such as `items[*].id`, or labels in plain text."""

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        bare = json_in(texts["text"])
        documents = pl.select(pl.when(bare.str.contains(r"^\s*[\[{]")).then(bare)).to_series()
        unlabelled = (pl.when(~TEXT.str.contains(_labelled(name))).then(pl.lit(listed([name]))) for name in self.fields)
        lacking = pl.lit(values.by_distinct(documents, self._lacking)).fill_null(
            pl.concat_str(unlabelled, separator=", ", ignore_nulls=True)
        )
        texts = texts.with_columns(lacking=lacking).with_columns(holds=col("lacking") == "")
        return texts.with_columns(
            said=pl.when(HOLDS)
            .then(pl.lit(f"has {listed(self.fields)}"))
            .otherwise("has no value for " + col("lacking"))
        )

    def _lacking(self, text: str) -> str | None:
        """None if the text is not JSON."""
        if (document := values.parsed(text)) is values.MISSING:
            return None
        places = [found for name in self.fields for found in values.at(document, name) or [(name, None)]]
        return listed([place for place, value in places if _is_empty(value)])


def _is_empty(value: Any) -> bool:
    return value is values.MISSING or value in (None, [], {}) or (isinstance(value, str) and not value.strip())


def _labelled(name: str) -> str:
    """`Name: value`, in bold or not. The value may be on the next line, if that has no label of its own."""
    label = any_phrase([name, name.replace("_", " ").strip() or name], whole_words=True)
    return rf"(?m){label}[*_ ]*[:：][*_ \t\r]*(?:[^\s*_,;]|\n\s*[^\s:：][^\n:：]*$)"
