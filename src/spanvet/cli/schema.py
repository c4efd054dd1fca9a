"""`spanvet schema`."""

from __future__ import annotations

import json
from typing import Any

import click


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of spanvet.yaml, for an editor.

    \b
    Example:
      spanvet schema > spanvet.schema.json
    and as the first line of spanvet.yaml:
      # yaml-language-server: $schema=spanvet.schema.json
    """
    click.echo(json.dumps(json_schema(), indent=2))


def json_schema() -> dict[str, Any]:
    """Wherever a check may stand, its `type` chooses the definition, so that an editor offers only that type's keys."""
    from pydantic.json_schema import GenerateJsonSchema, models_json_schema

    from spanvet.checks.base import TYPES, Check
    from spanvet.checks.judges import JudgeModel
    from spanvet.config import Config
    from spanvet.runs.agent import Agent

    class Generator(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

        def str_schema(self, schema: Any) -> dict[str, Any]:
            """YAML reads `text: 42` as a number, which the config takes as a text."""
            plain = super().str_schema(schema)
            return plain if "pattern" in plain else plain | {"type": ["string", "number"]}

    models = [(model, "validation") for model in (Config, Check, *TYPES.values())]
    references, whole = models_json_schema(models, schema_generator=Generator)  # type: ignore[arg-type]
    definitions = whole["$defs"]

    def name(model: Any) -> str:
        return str(references[model, "validation"]["$ref"]).rpartition("/")[2]

    kinds = [
        {"const": kind, "description": definitions[name(model)]["description"]} for kind, model in sorted(TYPES.items())
    ]
    definitions[name(Check)] = {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"anyOf": kinds}},
        "allOf": [
            {
                "if": {"required": ["type"], "properties": {"type": {"const": kind}}},
                "then": references[model, "validation"],
            }
            for kind, model in sorted(TYPES.items())
        ],
    }
    for model in (Agent, JudgeModel):  # each takes a bare text too
        definitions[model.__name__]["type"] = ["object", "string"]
    config = definitions.pop(name(Config))
    for section in config["properties"].values():
        if section.get("type") in ("array", "object"):  # a heading with nothing under it
            section["type"] = [section["type"], "null"]
    return {"$schema": Generator.schema_dialect, **config, "title": "spanvet.yaml", "$defs": definitions}
