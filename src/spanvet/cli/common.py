"""The options and the ways of printing that the commands share."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from spanvet.cells import plain as plain
from spanvet.wording import counted as counted

_Decorator = Callable[[Any], Any]


def several(*options: _Decorator) -> _Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


store_option = click.option(
    "--store", metavar="DIR", help="The store's folder, or its s3:// address.  [default: SPANVET_STORE, or .spanvet]"
)
config_option = click.option("--config", metavar="FILE", help="The settings.  [default: spanvet.yaml]")
service_option = click.option("--service", metavar="NAME", help="Only the sessions of this service.")
whose_option = click.option("--service", metavar="NAME", help="Whose session it is, if several services use the id.")
traffic_options = several(
    service_option,
    click.option(
        "--since", metavar="TIME", help="Only sessions that started then or later: 2027-01-31, or 24h for a day ago."
    ),
    click.option("--until", metavar="TIME", help="Only sessions that started before then."),
)
score_option = click.option(
    "--score/--no-score", default=True, show_default=True, help="Whether to score what is unscored first."
)
sheet_option = click.option("--sheet", metavar="NAME", help="Which sheet of a workbook.")


def format_option(*others: str) -> _Decorator:
    choices = click.Choice(["text", "json", *others], case_sensitive=False)
    return click.option(
        "--format", "output_format", type=choices, default="text", show_default=True, help="What to print."
    )


def printable(text: str) -> str:
    """Text from spans, with no control character left that a terminal would obey."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "\ufffd", text.replace("\r\n", "\n"))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: Sequence[bool] = ()) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(printable(header), justify="right" if numeric and numeric[index] else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    # Into a pipe or a file, lines are never wrapped.
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as drawn:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in drawn.get().rstrip("\n").split("\n")))


def print_json(value: Any) -> None:
    click.echo(json.dumps(plain(value), indent=2 if sys.stdout.isatty() else None))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A function to report progress to. The bar shows on a terminal's standard error, once there is some."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield advance
    finally:
        bar.stop()
