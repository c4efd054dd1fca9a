"""`spanvet show`."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import click

from spanvet.cli.common import (
    config_option,
    counted,
    format_option,
    plain,
    print_json,
    printable,
    store_option,
    whose_option,
)

if TYPE_CHECKING:
    from spanvet.sessions.objects import Session, Step, Trace

_SHORT = 300
_COLOURS = {"user": "cyan", "assistant": "green", "tool": "yellow", "failed": "red", "fail": "red", "error": "red"}


@click.command("show")
@click.argument("wanted", metavar="SESSION_OR_TRACE_ID")
@whose_option
@click.option("--full", is_flag=True, help="Do not shorten instructions and tool results.")
@store_option
@config_option
@format_option()
def command(
    wanted: str, service: str | None, full: bool, store: str | None, config: str | None, output_format: str
) -> None:
    """Print a session as a transcript, with its scores.

    \b
    Example:
      spanvet show chat-17
    """
    from spanvet.api import get_session

    session = get_session(wanted, store, service=service, config=config)
    scores = scores_of(session, store)
    if output_format == "json":
        # Each turn has its own steps.
        print_json({key: value for key, value in plain(session).items() if key != "steps"} | {"scores": scores})
    else:
        print_session(session, scores, full=full)


def scores_of(session: Session, store: str | None) -> list[dict[str, Any]]:
    from spanvet.api import connect

    columns = ["check_name", "status", "reason", "trace_id", "case_id"]
    query = (
        f"SELECT {', '.join(columns)} FROM scores WHERE session_id = ? AND service = ? ORDER BY check_name, start_time"
    )
    rows = connect(store, views=["scores"]).execute(query, [session.session_id, session.service]).fetchall()
    return [dict(zip(columns, row, strict=True)) for row in rows]


def print_session(session: Session, scores: list[dict[str, Any]], *, full: bool = False) -> None:
    click.secho(printable(f"Session {session.session_id} of {session.service}"), bold=True)
    facts = [
        f"{session.start_time:%Y-%m-%d %H:%M:%S} UTC",
        counted(len(session.traces), "turn"),
        counted(len(session.tool_calls), "tool call"),
    ]
    if session.input_tokens is not None and session.output_tokens is not None:
        facts.append(f"{session.input_tokens:,} tokens in, {session.output_tokens:,} out")
    click.echo(
        ", ".join(
            facts
            + (
                [f"${session.cost_usd:.{4 if session.cost_usd >= 0.001 else 6}f}"]
                if session.cost_usd is not None
                else []
            )
        )
    )
    has_agents = len({step.agent for step in session.tool_calls + session.model_calls}) > 1
    for trace in session.traces:
        note = "" if trace.complete else ", some spans are missing"
        click.secho(f"\nTurn {trace.turn} (trace {trace.trace_id}{_took(trace.duration_ms)}{note})", dim=True)
        _print_turn(trace, has_agents=has_agents, full=full)
    turns = {trace.trace_id: f" (turn {trace.turn})" for trace in session.traces}
    if scores:
        click.echo()
    for score in scores:
        case = f" (case {score['case_id']})" if score["case_id"] else ""
        _say(score["status"], f"{score['check_name']}{case}{turns.get(score['trace_id'], '')}: {score['reason']}")


def _print_turn(trace: Trace, *, has_agents: bool, full: bool) -> None:
    def short(text: str) -> str:
        return text if full or len(text) <= _SHORT else f"{text[:_SHORT]}… ({len(text):,} characters)"

    for message in trace.messages:
        if message.role == "system":
            _say("system", short(message.content))
    if not any(message.role == "user" for message in trace.messages) and trace.input is None:
        _say("user", "(not recorded)")
    for message in trace.messages:
        if message.role == "user":
            _say("user", message.content)
    last_said = ""
    for step in trace.steps:
        by = f"[{step.agent}] " if has_agents and step.agent else ""
        if step.kind == "tool":
            _print_call(
                step, by, short(step.output or step.error or ("" if step.output == "" else "(result not recorded)"))
            )
        elif step.kind == "retrieval":
            _say("retrieval", f"{by}{step.input or step.name}\n→ {short(step.output or '(documents not recorded)')}")
        elif step.kind == "model" and step.failed:
            _say("failed", f"{by}model call: {short(step.error or step.name)}")
        elif step.kind == "model" and step.output:
            _say("assistant", by + (last_said := step.output))
    if trace.output is not None and trace.output.strip() != last_said.strip():
        _say("assistant", trace.output)


def _print_call(call: Step, by: str, outcome: str) -> None:
    notes = _took(call.duration_ms) + (", in parallel" if call.parallel else "")
    arguments = "(arguments not recorded)" if call.input is None else call.input
    _say("tool", f"{by}{call.name} {arguments}" + (f"  ({notes[2:]})" if notes else ""))
    _say("failed" if call.failed else "", f"→ {outcome}")


def _took(duration_ms: float | None) -> str:
    if duration_ms is None:
        return ""
    return f", {duration_ms:.0f} ms" if duration_ms < 1000 else f", {duration_ms / 1000:.1f} s"


def _say(label: str, text: str) -> None:
    click.echo(
        click.style(f"{label:<10}", fg=_COLOURS.get(label)) + textwrap.indent(printable(text), " " * 10).lstrip(" ")
    )
