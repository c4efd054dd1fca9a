"""`spanvet export-scores`."""

from __future__ import annotations

from typing import Any

import click

from spanvet.cli.common import config_option, counted, format_option, print_json, store_option


@click.command("export-scores")
@click.option("--url", metavar="URL", help="An OTLP/HTTP receiver, in place of the config's `export`.")
@click.option("--all", "again", is_flag=True, help="Send every current score, even those that were sent before.")
@store_option
@config_option
@format_option()
def command(output_format: str, **options: Any) -> None:
    """Send new scores to a tracing backend.

    Each is a `gen_ai.evaluation.result` event on the span that it judges.

    \b
    Example:
      spanvet export-scores --url http://localhost:14318
    """
    from spanvet.api import export_scores

    done = export_scores(**options)
    if output_format == "json":
        print_json(done)
    else:
        rejected = f" The receiver rejected {done.rejected:,} of them." if done.rejected else ""
        click.echo(f"Sent {counted(done.sent, 'score')}.{rejected}")
