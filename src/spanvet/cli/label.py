"""`spanvet label`, and its commands for single labels and for files."""

from __future__ import annotations

from typing import Any

import click

from spanvet.cli import label_modes, label_queue
from spanvet.cli.common import format_option, print_json, print_table, printable, sheet_option, whose_option
from spanvet.cli.label_queue import check_option, labels_of, who_and_where
from spanvet.wording import counted

_only_check_option = click.option(
    "--check", metavar="NAME", help="Only those for this check; `feedback` for users' thumbs."
)


@click.group("label")
def command() -> None:
    """Give people's verdicts, notes and failure modes.

    \b
    Examples:
      spanvet label next --check helpful
      spanvet label add chat-17 fail --note "Refunded the wrong order"
      spanvet label import labels.xlsx
    """


@command.command("add")
@click.argument("session_or_trace_id")
@click.argument("verdict", required=False)
@check_option
@click.option("--note", metavar="TEXT", help="What you noticed.")
@click.option("--mode", "modes", multiple=True, metavar="NAME", help="A failure mode. Repeatable.")
@click.option("--turn", type=click.IntRange(1), metavar="N", help="Label one turn of the session.")
@click.option("--step", type=click.IntRange(1), metavar="N", help="Label one step of the turn.")
@click.option("--span", "span_id", metavar="ID", help="Label the step that has this span.")
@whose_option
@who_and_where
@format_option()
def add(output_format: str, modes: tuple[str, ...], **options: Any) -> None:
    """Label one session, turn or step as pass, fail or skip.

    \b
    Example:
      spanvet label add chat-17 fail --note "Refunded the wrong order" --mode wrong-order
    """
    label = labels_of(options).add(modes=modes or None, **options)
    if output_format == "json":
        print_json(label)
    else:
        what = "turn" if label.level == "trace" else label.level
        click.echo(printable(f"Stored {label.label_id}: {label.check_name} of the {what}, by {label.labeller}."))


@command.command("undo")
@click.argument("label_id")
@who_and_where
@format_option()
def undo(label_id: str, output_format: str, **options: Any) -> None:
    """Withdraw a label.

    It stays in the history. `spanvet label list` shows the ids.

    \b
    Example:
      spanvet label undo 3fa2c1d09b7e4c58
    """
    label = labels_of(options).undo(label_id)
    if output_format == "json":
        print_json(label)
    else:
        click.echo(printable(f"Withdrew {label.labeller}'s label on {label.session_id or label.subject}."))


@command.command("list")
@click.argument("session_or_trace_id", required=False)
@_only_check_option
@whose_option
@who_and_where
@format_option()
def listing(output_format: str, **options: Any) -> None:
    """List the labels that stand: all, or one session's.

    \b
    Example:
      spanvet label list chat-17
    """
    labels = labels_of(options).current(**options)
    if output_format == "json":
        print_json(labels)
        return
    rows = (
        [
            *(label.label_id, label.session_id or label.subject, label.level, label.check_name),
            (label.verdict or "") + " (outdated)" * label.outdated,
            *(", ".join(label.modes), label.labeller, " ".join((label.note or "").split())),
        ]
        for label in labels
    )
    print_table(["id", "session", "level", "check", "verdict", "modes", "by", "note"], rows)


@command.command("import")
@click.argument("file")
@click.option("--check", metavar="NAME", help="What the verdicts are on, in place of a column `check`.")
@click.option("--random", is_flag=True, help="The labelled rows are a random sample, so they may feed estimates.")
@click.option("--verdict", metavar="COLUMN", help="The column with people's verdicts.")
@click.option("--judge", metavar="COLUMN", help="The column with an outside judge's verdicts.")
@click.option("--judge-version", metavar="NAME", help="A name for that judge.  [default: its column's]")
@click.option("--session", metavar="COLUMN", help="The column with each row's session.")
@click.option(
    "--id", "ids", multiple=True, metavar="COLUMN", help="For items without spans: what names one. Repeatable."
)
@sheet_option
@who_and_where
@format_option()
def import_sheet(file: str, output_format: str, **options: Any) -> None:
    """Read labels from a CSV, Excel or Parquet file.

    It may hold an outside judge's verdicts too.

    \b
    Example:
      spanvet label import review.xlsx --check helpful
    """
    found = labels_of(options).import_sheet(file, **options)
    if output_format == "json":
        print_json(found)
        return
    known = f", and had {found.unchanged:,} already" * bool(found.unchanged)
    lines = [f"Stored {counted(found.labels, 'label')} for {', '.join(found.checks)}{known}."]
    lines += [f"Read {counted(found.judge_verdicts, 'verdict')} of an outside judge."] * bool(found.judge_verdicts)
    lines.append("Columns: " + ", ".join(f"{name} as {role}" for name, role in found.columns.items()) + ".")
    if not found.queues and "queue" not in found.columns.values():
        lines.append("They correct no rate. If they are a random sample, import them again with --random.")
    click.echo(printable("\n".join(lines)))


@command.command("export")
@click.argument("file")
@_only_check_option
@click.option("--queue", metavar="NAME", help="In place of labels: this queue's open items, to fill in and import.")
@who_and_where
@format_option()
def export(file: str, output_format: str, **options: Any) -> None:
    """Write the labels to a new .csv, .tsv or .xlsx file.

    \b
    Example:
      spanvet label export labels.csv
    """
    rows = labels_of(options).export(file, **options)
    if output_format == "json":
        print_json({"file": file, "rows": rows})
    else:
        click.echo(printable(f"Wrote {counted(rows, 'row')} to {file}."))


for _other in (*label_queue.COMMANDS, *label_modes.COMMANDS):
    command.add_command(_other)
