"""`spanvet alerts`."""

from __future__ import annotations

import sys
from typing import Any

import click

from spanvet.cli.common import (
    config_option,
    format_option,
    print_json,
    printable,
    progress_bar,
    score_option,
    store_option,
)


@click.command("alerts")
@click.option("--report", is_flag=True, help="Also send the verdict of the drift report.")
@click.option("--test", is_flag=True, help="Only send each destination a test alert.")
@score_option
@store_option
@config_option
@format_option()
def command(output_format: str, **options: Any) -> None:
    """Look for new alarms, and send the alerts that wait.

    They go to the destinations under `alerts:` in the config. The exit status is 1 while an alarm stands, and 2 if an
    alert could not be sent.

    \b
    Example:
      spanvet alerts --test
    """
    from spanvet.api import send_alerts

    with progress_bar("Scoring") as advance:
        done = send_alerts(progress=advance, **options)
    if output_format == "json":
        print_json(done)
    else:
        if done.verdict:
            click.echo(printable(done.verdict))
        for delivery in done.deliveries:
            click.echo(printable("\n  ".join([str(delivery), *delivery.sent])))
    sys.exit(2 if any(delivery.error for delivery in done.deliveries) else int(done.is_alarming))
