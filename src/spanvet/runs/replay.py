"""Makes a stored session into a case: its user's messages, and its tool calls as a recording."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from spanvet import placeholders
from spanvet.checks.values import MISSING, parsed
from spanvet.credentials import MASK
from spanvet.documents import read_text, read_yaml, spelled
from spanvet.errors import SpanvetError
from spanvet.runs.dataset import Case
from spanvet.sessions.objects import Session, Step
from spanvet.store.durable import replace_text


def case_of(session: Session, case_id: str | None = None, tags: Sequence[str] = ()) -> tuple[dict[str, Any], list[str]]:
    """The case as a dataset holds it, and what the user should know of it."""
    asked: dict[int, str | None] = {}
    for trace in session.traces:
        asked[trace.turn] = trace.input if asked.get(trace.turn) is None else asked[trace.turn]
    messages = [text for text in asked.values() if text is not None]
    if not messages:
        raise SpanvetError(
            f"The spans of {session.session_id} do not hold what the user said. `spanvet doctor` says how to record it."
        )
    calls = session.tool_calls
    recording = [_recorded(call) for call in calls if call.failed or call.result is not None]
    replayed = json.dumps([messages, recording])
    notes = [
        note
        for applies, note in (
            (not session.complete, "Some spans of the session are missing, so turns or tool calls may be too."),
            (len(messages) < len(asked), "Turns in which the spans show no message of the user are left out."),
            (len(recording) < len(calls), "Tool calls whose result the spans don't hold are left out."),
            (MASK in replayed, f"Some values were masked, and are replayed as {MASK}."),
            (re.search(placeholders.PATTERN, replayed), "Some values were redacted, and are replayed as placeholders."),
        )
        if applies
    ]
    case = {
        "id": case_id or session.session_id,
        **({"input": messages[0]} if len(messages) == 1 else {"turns": [{"input": text} for text in messages]}),
        **({"tags": list(tags)} if tags else {}),
        "date": session.start_time.date().isoformat(),
        "metadata": {"from_session": session.session_id, "from_service": session.service},
        "checks": [],
        "recording": recording,
    }
    Case.model_validate(case)
    return case, notes


def _recorded(call: Step) -> dict[str, Any]:
    arguments = {} if call.input is None else {"args": call.arguments}
    if call.failed:
        return {"tool": call.name, **arguments, "error": call.error or call.result or "the call failed"}
    value = parsed(call.result)
    return {
        "tool": call.name,
        **arguments,
        "result": call.result if value is MISSING or isinstance(value, str) else value,
    }


def as_yaml(cases: list[dict[str, Any]]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 100_000
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(json.loads(json.dumps(cases)), text)  # without aliases
    return text.getvalue()


def append(path: Path, case: dict[str, Any]) -> None:
    """Adds a case to the end of a dataset, and leaves its other lines as they are."""
    suffix = path.suffix.lower()
    if suffix not in (".yaml", ".yml", ".jsonl", ".ndjson"):
        raise SpanvetError(f"A recording does not fit in {path.name}. Name a file that ends in .yaml or .jsonl.")
    before = read_text(path) if path.exists() else ""
    before += "\n" if before and not before.endswith("\n") else ""
    if suffix in (".jsonl", ".ndjson"):
        others, after = [parsed(line) for line in before.split("\n")], f"{before}{json.dumps(case)}\n"
    else:
        others, after = _with_case(path, before, case)
    if any(isinstance(other, dict) and str(other.get("id")) == case["id"] for other in others):
        raise SpanvetError(f"{path} already has a case {case['id']!r}. Give this one another with --id.")
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_text(path.resolve(), after)


def _with_case(path: Path, before: str, case: dict[str, Any]) -> tuple[list[Any], str]:
    """The cases that the text has, and the text with one more."""

    def listed(text: str) -> Any:
        document = read_yaml(path, text)
        keys = [key for key in document.value if spelled(key) == "cases"] if isinstance(document.value, dict) else []
        return document.item(keys[0]) if keys else document

    old, lines = listed(before), before.splitlines(keepends=True)
    place, indent = len(lines), 0
    if isinstance(old.value, list) and not old.node.flow_style:
        place, indent = old.node.end_mark.line, old.node.start_mark.column
    added = "".join(" " * indent + line for line in as_yaml([case]).splitlines(keepends=True))
    after = "".join([*lines[:place], added, *lines[place:]])
    try:
        is_whole = isinstance(old.value, list | None) and listed(after).value == [*(old.value or []), case]
    except SpanvetError:
        is_whole = False
    if not is_whole:
        raise SpanvetError(f"Cannot add to {path}: its cases are no list with a `-` before each. Name another file.")
    return old.value or [], after
