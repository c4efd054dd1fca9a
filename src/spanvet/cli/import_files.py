"""`spanvet import`."""

from __future__ import annotations

import sys

import click

from spanvet.cli.common import config_option, counted, format_option, print_json, printable, progress_bar, store_option

_NOTES_SHOWN = 10


@click.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@store_option
@config_option
@format_option()
def command(paths: tuple[str, ...], store: str | None, config: str | None, output_format: str) -> None:
    """Add spans from files or folders.

    Reads OTLP (protobuf, JSON, JSON Lines), Jaeger and Tempo JSON, and OpenAI-style chat logs, plain, gzip or zstd.
    `-` is standard input. What the store already has is not added again. If something cannot be read, it is named,
    the rest is kept, and the exit status is 2.

    \b
    Example:
      spanvet import exports/ traces.jsonl.gz
    """
    from spanvet.api import import_files

    with progress_bar("Importing") as advance:
        imported = import_files(paths, store, config=config, progress=advance)
    for note in imported.skipped[:_NOTES_SHOWN]:
        click.echo(printable(f"Passed over {note}"), err=True)
    if len(imported.skipped) > _NOTES_SHOWN:
        click.echo(f"Passed over {counted(len(imported.skipped) - _NOTES_SHOWN, 'more file')}.", err=True)
    for problem in imported.problems:
        click.echo(printable(problem), err=True)
    if output_format == "json":
        print_json(imported)
    else:
        added = counted(imported.spans, "span") + (
            f" and {counted(imported.logs, 'log record')}" if imported.logs else ""
        )
        again = f" Already stored: {imported.duplicates:,}." if imported.duplicates else ""
        refused = f" Refused: {imported.refused:,}." if imported.refused else ""
        click.echo(f"Added {added} from {counted(imported.files, 'file')}.{again}{refused}")
    if imported.problems:
        sys.exit(2)
