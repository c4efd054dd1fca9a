"""`spanvet compare`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from spanvet.cli.common import format_option, plain, print_json, store_option
from spanvet.cli.results import markdown_option, max_drop_option, print_comparison, print_gate


@click.command("compare")
@click.argument("before", default="previous")
@click.argument("after", default="latest")
@max_drop_option
@markdown_option
@store_option
@format_option()
def command(
    before: str, after: str, max_drop: str | None, markdown: Path | None, store: str | None, output_format: str
) -> None:
    """Compare two runs, case by case.

    Each is a run's id or the start of one, `latest`, `previous`, or a file that `spanvet run --json` wrote. By
    default the latest run is compared with the one before it. The exit status is 1 if --max-drop is exceeded.

    \b
    Example:
      spanvet compare main.json latest --max-drop 5%
    """
    from spanvet.api import compare
    from spanvet.runs.gate import Gate
    from spanvet.runs.markdown import of_comparison

    gate = Gate().overridden({} if max_drop is None else {"max_drop": max_drop})
    comparison = compare(before, after, store)
    verdict = gate.on_comparison(comparison)
    if markdown:
        markdown.write_text(of_comparison(comparison), encoding="utf-8", errors="replace")
    if output_format == "json":
        print_json(plain(comparison) | {"gate": verdict})
    else:
        print_comparison(comparison)
        print_gate(verdict)
    if verdict and not verdict.passed:
        sys.exit(1)
