"""`spanvet upkeep`."""

from __future__ import annotations

from typing import Any

import click

from spanvet.cli.common import config_option, counted, format_option, print_json, store_option


@click.command("upkeep")
@click.option("--dry-run", is_flag=True, help="Only count what the retention would delete.")
@store_option
@config_option
@format_option()
def command(output_format: str, **options: Any) -> None:
    """Apply the retention, merge small files and clean up, now.

    `spanvet serve` does the same by itself.

    \b
    Example:
      spanvet upkeep --dry-run
    """
    from spanvet.upkeep import run_upkeep

    done = run_upkeep(**options)
    if output_format == "json":
        print_json(done)
        return
    if expired := done.expired:
        logs = f" and {counted(expired.log_records, 'log record')} with no trace" if expired.log_records else ""
        verb = "would delete" if done.dry_run else "deleted"
        click.echo(f"Retention {verb} {counted(expired.sessions, 'session')}{logs}.")
        for reason, count in expired.spared.items():
            click.echo(f"  Spared as {reason}: {count:,}")
    else:
        click.echo("The config has no `retention`, so every session is kept.")
    if not done.dry_run:
        click.echo(f"Merging left {counted(done.files_merged_away, 'file')} fewer. Replaced files stay for an hour.")
