"""Rewrites the pages beside this file from the code. What a page has above MARK is written by hand, and stays."""

import inspect
import json
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import get_args

import click
from pydantic import BaseModel

import spanvet
from spanvet.checks.actions.calls import Action, ExpectedCall
from spanvet.checks.base import TYPES, Check
from spanvet.checks.judges.judge import Judge
from spanvet.checks.text.rule import TextRule
from spanvet.cli import main
from spanvet.cli.schema import json_schema
from spanvet.config import Config
from spanvet.store import Store
from spanvet.store.sql import VIEWS, saved_queries

MARK = "<!-- `python3 run.py docs` generates the rest from the code. -->\n"
FAMILIES = {Action: "Tool calls", TextRule: "Text", Judge: "Judges", Check: "Budgets, facts, combinations and your own"}
SHARED_OPTIONS = ("store", "config", "output_format")
ROWS = {
    "sessions": "A conversation.",
    "production": "A session of real traffic: no test run's, and not the demo's once the store has others.",
    "traces": "A turn.",
    "steps": "A step of a turn. Its `kind` is `agent`, `model`, `tool`, `retrieval` or `step`.",
    "model_calls": "A request to a model.",
    "tool_calls": "A call of a tool.",
    "messages": "A message of the transcript.",
    "scores": "A check's current verdict on a session, a turn or a step.",
    "runs": "A [test run](../runs.md).",
    "trials": "One attempt at a case.",
    "alarms": "A [drift alarm or an objective's alert](../monitoring.md), as of the last `spanvet drift`.",
    "labels": "A record of a [label](../labels.md), a change, an undo or a thumb.",
    "spans": "A span as received.",
    "logs": "A log record as received.",
}


def table(headers, rows):
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (headers, *rows)]
    return "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:]])


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def default_of(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", [], {}) or isinstance(value, BaseModel):
        return ""
    if isinstance(value, timedelta):
        seconds = int(value.total_seconds())
        units = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
        return next(f"`{seconds // size}{unit}`" for unit, size in units.items() if not seconds % size)
    return quoted(value) if isinstance(value, list | tuple) else f"`{json.dumps(value).strip(chr(34))}`"


def models_in(annotation):
    """The settings that may stand under a key, other than checks."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [] if issubclass(annotation, Check) else [annotation]
    return [model for part in get_args(annotation) for model in models_in(part)]


def keys_of(model, schema):
    """A table's row for each key, by the field's name."""
    definition = schema if model is Config else schema["$defs"].get(model.__name__, {})
    if model is Check or not definition:  # the schema has no plain definition of a base
        whole = model.model_json_schema()
        definition = whole.get("$defs", {}).get(model.__name__, whole)
    rows = {}
    for name, field in model.model_fields.items():
        described = definition["properties"][key := field.alias or name]
        meaning = described.get("description", "")
        choices = [choice for form in described.get("anyOf", [described]) for choice in form.get("enum", [])]
        if any(f"`{choice}`" not in meaning for choice in choices):
            meaning += f" One of {quoted(choices)}."
        if name != "type":
            rows[name] = (f"`{key}`", default_of(field), meaning.strip())
    return rows


def settings(rows):
    return [table(("Key", "Default", "Meaning"), rows)] if (rows := list(rows)) else []


def checks():
    schema = json_schema()
    common = keys_of(Check, schema)
    yield from ("## Every check", *settings(common.values()))
    for family, title in FAMILIES.items():
        shared = keys_of(family, schema)
        yield f"## {title}"
        if own := settings(row for name, row in shared.items() if name not in common):
            yield from ("All of these take:", *own)
        call = keys_of(ExpectedCall, schema)
        if family is Action:
            yield from ("Those that look for one kind of call also take:", *settings(call.values()))
        for kind, model in sorted(TYPES.items()):
            if next(base for base in FAMILIES if issubclass(model, base)) is family:
                known = shared | call if issubclass(model, ExpectedCall) else shared
                note = f" It takes {quoted(call)}." * issubclass(model, ExpectedCall)
                yield from (f"### {kind}", f"{inspect.getdoc(model)}{note} In Python: `{model.__name__}`.")
                yield from settings(row for name, row in keys_of(model, schema).items() if row != known.get(name))
    for name in ("sample", "examples"):
        (model,) = models_in(Judge.model_fields[name].annotation)
        yield from (f"## Keys of `{name}`", inspect.getdoc(model), *settings(keys_of(model, schema).values()))


def config():
    schema = json_schema()

    def sections(model, path):
        for name, field in model.model_fields.items():
            for inner in models_in(field.annotation):
                kind = inner.model_fields.get("type")
                yield f"## {path}{name}" + (f" of type {get_args(kind.annotation)[0]}" if kind else "")
                if inner.__doc__ and inner.__doc__ != keys_of(model, schema)[name][2]:
                    yield inspect.getdoc(inner)
                yield from settings(keys_of(inner, schema).values())
                yield from sections(inner, f"{path}{name}.")

    yield from settings(keys_of(Config, schema).values())
    yield from sections(Config, "")


def views():
    with tempfile.TemporaryDirectory() as folder:
        connection = spanvet.connect(Store(folder, create=True).path)
        assert set(ROWS) == set(VIEWS)
        for view, row in ROWS.items():
            columns = connection.sql(f"DESCRIBE {view}").fetchall()
            listed = ", ".join(
                f"`{name}`" + f" ({kind.lower().removesuffix(' with time zone')})" * (kind != "VARCHAR")
                for name, kind, *_ in columns
            )
            yield from (f"## {view}", row, listed)
    rows = [(f"`{name}`", text.partition("\n")[0].removeprefix("-- ")) for name, text in saved_queries().items()]
    yield from ("## Saved queries", table(("`spanvet sql NAME`", "Shows"), rows))


def every_command(group=main, parent=None):
    """The context of each command, those within a group too, in the order of the help."""
    parent = parent or click.Context(group, info_name="spanvet")
    for name in group.list_commands(parent):
        yield (context := click.Context(command := group.get_command(parent, name), parent, name))
        if isinstance(command, click.Group):
            yield from every_command(command, context)


def commands():
    for context in every_command():
        command = context.command
        text, _, examples = inspect.cleandoc(command.help).partition("\b\n")
        options = [option for option in command.params if isinstance(option, click.Option)]
        shared = [f"[{option.get_help_record(context)[0]}]" for option in options if option.name in SHARED_OPTIONS]
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context), *shared])
        rows = [option.get_help_record(context) for option in options if option.name not in SHARED_OPTIONS]
        yield from (f"## {context.command_path.removeprefix('spanvet ')}", text.strip())
        yield f"```text\n{usage}\n\n{examples}\n```"
        if rows:
            yield table(("Option", "Meaning"), ((f"`{flags}`", " ".join(said.split())) for flags, said in rows))


PAGES = {Path(__file__).with_name(f"{parts.__name__}.md"): parts for parts in (checks, config, views, commands)}


def text_of(page):
    return "\n\n".join([page.read_text("utf-8").partition(MARK)[0] + MARK.strip(), *PAGES[page]()]) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(text_of(page), "utf-8")
