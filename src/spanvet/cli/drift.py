"""`spanvet drift`."""

from __future__ import annotations

import shlex
import shutil
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spanvet.cli.common import (
    config_option,
    format_option,
    print_table,
    printable,
    progress_bar,
    score_option,
    service_option,
    store_option,
)
from spanvet.errors import SpanvetError

if TYPE_CHECKING:
    from spanvet.monitor.report import Alarm, Report

_COLOURS = {"worse": "red", "changed": "yellow", "better": "green", "steady": "green"}


@click.command("drift")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--accept", is_flag=True, help="Make the levels of the alarms ID, or of all that stand, the new normal.")
@service_option
@click.option(
    "--until", metavar="TIME", help="The report as it would have been then. It leaves the view `alarms` alone."
)
@score_option
@click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    metavar="FILE",
    help="Also write the report to a .html, .md or .json file. Repeatable.",
)
@store_option
@config_option
@format_option("markdown", "html")
def command(ids: tuple[str, ...], accept: bool, outputs: tuple[str, ...], output_format: str, **options: Any) -> None:
    """Find what changed in production, when, and why.

    It watches the checks' pass rates, tools, tokens, cost and latency, and the objectives. The exit status is 1 while
    an alarm stands.

    \b
    Example:
      spanvet drift -o report.html
    """
    from spanvet.api import drift
    from spanvet.monitor.report_formats import FORMATS

    if ids and not accept:
        raise click.UsageError(f"Unexpected argument {ids[0]!r}. An alarm's id goes with --accept.")
    files = {Path(output): Path(output).suffix.lower().removeprefix(".") for output in outputs}
    for path, ending in files.items():
        if ending not in FORMATS:
            raise SpanvetError(f"Cannot tell the format of {path}. End its name with .html, .md or .json.")
    with progress_bar("Scoring") as advance:
        report = drift(accept=ids or accept, progress=advance, **options)
    for path, ending in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(FORMATS[ending](report), encoding="utf-8")
    if output_format == "text":
        print_report(report, options["store"], options["config"])
    else:
        click.echo(FORMATS["md" if output_format == "markdown" else output_format](report).encode(), nl=False)
    sys.exit(1 if report.is_alarming else 0)


def _say(text: str, indent: int = 0, **style: Any) -> None:
    text = " " * indent + " ".join(printable(text).split())
    if sys.stdout.isatty():
        text = textwrap.fill(text, min(shutil.get_terminal_size().columns, 120), subsequent_indent=" " * indent)
    click.secho(text, **style)


def print_report(report: Report, store: str | None, config: str | None, *, brief: bool = False) -> None:
    """`brief` leaves out the table of all metrics, and the alarms that are over."""
    from spanvet.monitor import report_words as words

    several = len(report.services) > 1
    _say(report.verdict, bold=True, fg=_COLOURS.get(report.state))
    for line in [words.coverage(report), *report.notes] if report.sessions else report.notes:
        _say(line)
    for lead, others in report.groups():
        _print_group(lead, others, store, config, several=several)
    if report.objectives:
        click.echo()
        rows = [
            [*[o.service] * several, o.name, o.state, words.amount(o.rate), words.burn(o), words.budget(o)]
            for o in report.objectives
        ]
        print_table([*["service"] * several, "objective", "state", "pass rate", "burn, 24 h", ""], rows)
    for alert in report.objective_alerts:
        _say(f"{f'{alert.service}, ' * several}{words.when(alert.raised)}: {alert.summary}", fg="red")
    if brief:
        return
    for service in report.services:
        click.echo()
        own = [metric for metric in report.metrics if metric.service == service]
        rows = [
            [
                *(m.name, m.state, words.amount(m.baseline, m.unit), words.amount(m.recent, m.unit)),
                words.remark(replace(m, corrected=None)),
            ]
            for m in own
        ]
        headers = [f"metric of {service}" if several else "metric", "state", "normal", "recent", ""]
        print_table(headers, rows, numeric=[False, False, True, True, False])
        for metric in own:
            if metric.corrected:
                _say(f"{metric.name}, recent: {metric.corrected.summary}")
    if past := words.past(report):
        click.secho("\nThe latest alarms to end", bold=True)
    for alarm in past:
        _say(f"{f'{alarm.service}, ' * several}{alarm.state} on {words.when(alarm.ended)}: {alarm.summary}", 2)


def _print_group(lead: Alarm, others: list[Alarm], store: str | None, config: str | None, *, several: bool) -> None:
    from spanvet.monitor import report_words as words

    def run(*arguments: str) -> str:
        options = ["--store", store] if store else []
        options += ["--config", config] if config and arguments[0] == "drift" else []
        return shlex.join(["spanvet", *arguments, *options, *["--service", lead.service] * several])

    click.echo()
    _say(
        f"{lead.direction.capitalize()}{f' in {lead.service}' * several}: {lead.summary}",
        bold=True,
        fg=_COLOURS[lead.direction],
    )
    _say(lead.explanation, 2)
    _say(words.timing(lead), 2)
    for other in others:
        _say(f"With it ({other.direction}): {other.summary}", 2)
    for title, examples in (("Before", lead.examples_before[-1:]), ("After", lead.examples_after[:1])):
        for example in examples:
            shown = textwrap.shorten(example.reason or words.amount(example.value, lead.unit), 120)
            _say(f"{title}: {example.url or run('show', example.session_id)} ({shown})", 2)
    _say(f"If this is meant to be: {run('drift', '--accept', lead.id)}", 2)
