"""`spanvet eval`."""

from __future__ import annotations

import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

from spanvet.cli.common import (
    config_option,
    counted,
    format_option,
    print_json,
    print_table,
    printable,
    progress_bar,
    store_option,
    traffic_options,
)
from spanvet.cli.judging import judge_options, judges_told
from spanvet.cli.results import Files, file_options, gate_options, print_gate, print_report, taken_gate
from spanvet.errors import SpanvetError
from spanvet.wording import percent

if TYPE_CHECKING:
    from spanvet.checks.summary import CheckSummary, Summary


@click.command("eval")
@click.option("--cases", metavar="FILE", help="Score the sessions that these cases name, each with its own checks too.")
@click.option("--verdict", metavar="COLUMN", help="With --cases: take each trial's outcome from this column instead.")
@traffic_options
@click.option("--sample", default="100%", metavar="SHARE", help="Score only this share of the sessions, such as 10%.")
@click.option("--ray", metavar="ADDRESS", help="Run the checks on the Ray cluster at HOST:PORT, or at auto.")
@judge_options
@gate_options
@file_options
@store_option
@config_option
@format_option()
def command(output_format: str, **options: Any) -> None:
    """Score stored sessions with the config's checks.

    Only what is new or changed is scored. The scores go into the `scores` view. The exit status is 1 if the gate
    fails.

    \b
    Example:
      spanvet eval --since 7d
    """
    from spanvet.api import evaluate

    gate, files = taken_gate(options), Files.taken(options, [options["cases"]])
    if not options["cases"] and (files.markdown or files.rows or files.as_json):
        raise SpanvetError("--markdown, --rows and --json list cases, so they need --cases.")
    with judges_told(options, output_format), progress_bar("Scoring") as advance:
        summary = evaluate(progress=advance, gate=gate, **options)
    files.write(summary.report, summary.gate)
    if output_format == "json":
        print_json(summary)
    elif summary.report:
        print_report(summary.report, options["store"])
    else:
        print_summary(summary, options["store"])
        print_gate(summary.gate)
    if summary.gate and not summary.gate.passed:
        sys.exit(1)


def print_summary(summary: Summary, store: str | None) -> None:
    click.echo(f"{counted(summary.sessions, 'session')}, {summary.sessions_scored:,} scored now.\n")
    statuses = [
        s for s in summary.checks[0].counts if s in ("pass", "fail") or any(c.counts[s] for c in summary.checks)
    ]
    rows = [
        [
            check.name,
            check.level,
            percent(check.rate.value) if check.rate else "-",
            f"{percent(check.rate.low)} to {percent(check.rate.high)}" if check.rate else "-",
            *(f"{check.counts[status]:,}" for status in statuses),
        ]
        for check in summary.checks
    ]
    print_table(["check", "level", "pass rate", "95% interval", *statuses], rows, numeric=[False, False, *[True] * 7])
    for check in summary.checks:
        _print_findings(check, has_sessions=summary.sessions > 0)
    if not summary.sessions:
        click.echo("\nNo stored session matches. `spanvet doctor` says what has arrived.")
    elif example := next((example for check in summary.checks for example in check.examples), None):
        words = ["spanvet", "show", example.session_id, *(["--store", store] if store else [])]
        click.echo(printable(f"\nRead one with: {shlex.join(words)}"))


def _print_findings(check: CheckSummary, *, has_sessions: bool) -> None:
    if check.unscored:
        click.echo(
            printable(
                f"\n{check.name}: the spending cap left {counted(check.unscored, 'session')} unscored. Those that were "
                "scored are the earliest, so there is no rate. Repeat the command to go on, or get a rate for less "
                "with --sample."
            )
        )
    elif has_sessions and not any(count for status, count in check.counts.items() if status != "skipped"):
        cause = (
            "its filter or its `when` matches no session, or it needs a gold answer"
            if check.counts["skipped"]
            else f"no {check.level} matches it"
        )
        click.echo(printable(f"\n{check.name} checked nothing: {cause}."))
    if check.corrected:
        click.echo(printable(f"\n{check.name}: {check.corrected.summary}"))
    if check.unweighted:
        left_out = counted(check.unweighted, "verdict")
        click.echo(printable(f"\n{check.name}: the rate leaves out {left_out} on sessions that sampling by trace cut."))
    if check.examples:
        click.secho(printable(f"\n{check.name}"), bold=True)
    reasons: set[str] = set()
    for example in check.examples:
        if example.status == "fail" or example.reason not in reasons:
            click.echo(printable(f"  {example.status:<7} {example.session_id}: {' '.join(example.reason.split())}"))
        reasons.add(example.reason)
