"""`spanvet case`."""

from __future__ import annotations

from typing import Any

import click

from spanvet.cli.common import config_option, format_option, print_json, printable, store_option, whose_option


@click.command("case")
@click.argument("session_or_trace_id")
@click.option(
    "--to", metavar="FILE", help="Add the case to this dataset, in YAML or JSON Lines, in place of printing it."
)
@click.option("--id", "case_id", metavar="ID", help="The case's id.  [default: the session's]")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="A tag for the case. Repeatable.")
@whose_option
@store_option
@config_option
@format_option()
def command(output_format: str, **options: Any) -> None:
    """Make a stored session into a test case.

    It has the user's messages, and the tools' results as a recording. `spanvet run` replays it with every tool sealed.

    \b
    Example:
      spanvet case chat-17 --to cases.yaml
    """
    from spanvet.api import make_case
    from spanvet.runs.replay import as_yaml

    case = make_case(**options)
    if output_format == "json":
        print_json(case)
    elif options["to"]:
        click.echo(printable(f"Added {case['id']} to {options['to']}. Say under its `checks` what should happen."))
    else:
        click.echo(as_yaml([case]), nl=False)
