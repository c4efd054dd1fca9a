"""The options, the printing and the files that `run`, `eval` and `compare` share."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spanvet.cli.common import plain, print_table, printable, several
from spanvet.errors import SpanvetError

if TYPE_CHECKING:
    from spanvet.runs.results import Comparison, GateResult, Report

_MOST_CASES = 20

max_drop_option = click.option("--max-drop", metavar="SHARE", help="Gate: the most that may be lost, such as 5%.")
gate_options = several(
    click.option("--min-pass-rate", metavar="SHARE", help="Gate: the least share that is fully right, such as 90%."),
    click.option("--max-cost-usd", metavar="USD", help="Gate: the most that the whole run may cost."),
    click.option(
        "--must-pass", multiple=True, metavar="ID_OR_TAG", help="Gate: cases that must never fail. Repeatable."
    ),
    max_drop_option,
    click.option("--no-gate", is_flag=True, help="Ignore the config's gate."),
    click.option("--baseline", metavar="RUN", help="Compare with this run, this JSON file of results, or `none`."),
)
_FILE = click.Path(dir_okay=False, path_type=Path)
markdown_option = click.option("--markdown", type=_FILE, help="Write a summary for a pull request.")
file_options = several(
    click.option("--junit", type=_FILE, help="Write the results as JUnit XML."),
    markdown_option,
    click.option("--rows", type=_FILE, help="Write a row for each trial, as .csv or .xlsx."),
    click.option("--json", "as_json", type=_FILE, help="Write the results as JSON, which can serve as a baseline."),
)


def taken_gate(options: dict[str, Any]) -> dict[str, Any] | bool:
    """Removes the `gate_options` but for the baseline, and gives them as the API's `gate`."""
    given = {name: options.pop(name) for name in ("min_pass_rate", "max_cost_usd", "must_pass", "max_drop")}
    given = {name: value for name, value in given.items() if value not in (None, ())}
    if options.pop("no_gate"):
        if given:
            raise SpanvetError("--no-gate cannot go with a condition of the gate.")
        return False
    return given


@dataclass(frozen=True)
class Files:
    junit: Path | None = None
    markdown: Path | None = None
    rows: Path | None = None
    as_json: Path | None = None

    @classmethod
    def taken(cls, options: dict[str, Any], read: Sequence[str | None] = ()) -> Files:
        """Removes the `file_options`, and refuses before any work what could not be written after it."""
        files = cls(**{name: options.pop(name) for name in ("junit", "markdown", "rows", "as_json")})
        for path in filter(None, vars(files).values()):
            if any(name and Path(name).resolve() == path.resolve() for name in read):
                raise SpanvetError(f"{path} is read by this command, so results cannot be written there.")
            path.parent.mkdir(parents=True, exist_ok=True)
        if files.rows:
            from spanvet.runs.rows import refuse_unless_free

            refuse_unless_free(files.rows)
        return files

    def write(self, report: Report | None, gate: GateResult | None) -> None:
        from spanvet.runs import junit, markdown, rows

        if self.junit:
            self.junit.write_text(junit.of_report(report, gate), encoding="utf-8")
        if self.markdown and report:
            self.markdown.write_text(markdown.of_report(report), encoding="utf-8", errors="replace")
        if self.rows and report:
            self.rows.write_bytes(rows.of_report(report, self.rows.suffix))
        if self.as_json and report:
            self.as_json.write_text(json.dumps(plain(report), indent=1), encoding="utf-8")


def _line(text: str) -> str:
    return printable(" ".join(text.split()))


def _print_cases(title: str, cases: Sequence[tuple[str, Sequence[str]]], colour: str) -> None:
    if cases:
        click.secho(f"\n{title}", bold=True)
    for label, reasons in cases[:_MOST_CASES]:
        click.secho(f"  {label}", fg=colour)
        for reason in [*reasons[:4], *([f"and {len(reasons) - 4} more"] if len(reasons) > 4 else [])]:
            click.echo(f"    {_line(reason)[:400]}")
    if len(cases) > _MOST_CASES:
        click.echo(f"  and {len(cases) - _MOST_CASES:,} more; --format json has them all")


def print_comparison(comparison: Comparison) -> None:
    from spanvet.runs import phrases

    click.echo("\n".join(phrases.findings(comparison, _line)))
    _print_cases("Broke", [(phrases.change_label(one, _line), one.reasons) for one in comparison.broke], "red")
    _print_cases("Mended", [(phrases.change_label(one, _line), []) for one in comparison.mended], "green")
    if moved := phrases.moved(comparison):
        click.echo()
        rows = [phrases.contrast_row(check, _line) for check in moved]
        print_table(phrases.CONTRAST_HEADERS, rows, numeric=[False, *[True] * 5, False])


def print_gate(gate: GateResult | None) -> None:
    if gate:
        verdict, colour = ("passed", "green") if gate.passed else ("failed", "red")
        click.secho(f"\nThe gate {verdict}.", bold=True, fg=colour)
        for condition in gate.conditions:
            click.echo(
                f"  {'met' if condition.passed else 'NOT MET':<7}  {_line(condition.name)}: {_line(condition.reason)}"
            )


def print_report(report: Report, store: str | None) -> None:
    from spanvet.runs import phrases

    click.secho(phrases.heading(report, _line) + "\n", bold=True)
    for label, value in phrases.figures(report, _line):
        click.echo(f"{label:<18} {value}")
    doubtful = [check for check in report.checks if not check.rate or check.rate.value < 1]
    click.echo(f"{'Checks':<18} {len(report.checks) - len(doubtful):,} of {len(report.checks):,} always pass")
    for noun, tallies in (("tag", report.tags), ("check", doubtful)):
        if tallies:
            click.echo()
            rows = [phrases.tally_row(tally, _line) for tally in tallies]
            print_table([noun, *phrases.TALLY_HEADERS], rows, numeric=[False, True, True, True, False])
    broke = {change.case_id for change in report.comparison.broke} if report.comparison else set()
    failing = [case for case in report.cases if case.status != "pass"]
    unchanged = [(phrases.case_label(case, _line), case.faults()) for case in failing if case.id not in broke]
    _print_cases("Not passed, besides those that broke" if broke else "Not passed", unchanged, "red")
    if report.comparison:
        click.echo()
        print_comparison(report.comparison)
    for note in report.notes:
        click.echo(f"\n{note}")
    trials = (trial for case in failing for trial in case.trials if trial.status != "pass" and not trial.error)
    if trial := next(trials, None):
        words = ["spanvet", "show", trial.session_id, *(["--store", store] if store else [])]
        click.echo(printable(f"\nRead one with: {shlex.join(words)}"))
    print_gate(report.gate)
