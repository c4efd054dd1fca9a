"""`spanvet backup`."""

from __future__ import annotations

import click

from spanvet.cli.common import counted, format_option, print_json, progress_bar, store_option


@click.command("backup")
@click.argument("destination")
@store_option
@format_option()
def command(destination: str, store: str | None, output_format: str) -> None:
    """Copy the store, even while it receives spans.

    DESTINATION is a new folder, or an s3:// address. The copy is a store. To restore it, copy it back with this
    command.

    \b
    Example:
      spanvet backup /backups/spanvet-2027-01-31
    """
    from spanvet.upkeep import backup

    with progress_bar("Copying") as progress:
        done = backup(destination, store, progress=progress)
    if output_format == "json":
        print_json(done)
    else:
        click.echo(f"Copied {counted(done.files, 'file')}, {done.bytes / 1e6:,.1f} MB, to {done.path}.")
