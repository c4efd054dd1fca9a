"""The commands of `spanvet label` for error analysis, and for what a model drafts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from spanvet.cli.common import format_option, print_json, print_table, printable
from spanvet.cli.label_queue import labels_of, who_and_where
from spanvet.wording import counted, percent, some

if TYPE_CHECKING:
    from spanvet.labels.modes import Analysis

_BARS, _CURVE_WIDTH = " ▁▂▃▄▅▆▇█", 60
_to_option = click.option(
    "--to", required=True, metavar="FILE", help="A new .yaml, .jsonl, .csv or .xlsx file for the drafts."
)


@click.command("modes")
@click.option("--check", metavar="NAME", help="Only the labels for this check.")
@click.option("--propose", is_flag=True, help="Send the notes that have no mode to the config's judge, to sort them.")
@click.option("--accept", multiple=True, metavar="MODE", help="Tag the items of a proposal. Repeatable.")
@click.option("--reject", multiple=True, metavar="MODE", help="Drop a proposal. Repeatable.")
@click.option(
    "--merge", nargs=2, multiple=True, metavar="OLD NEW", help="Count one mode as another, or rename it. Repeatable."
)
@who_and_where
@format_option()
def modes(check: str | None, output_format: str, **options: Any) -> None:
    """Count failure modes.

    It also shows whether reading on still finds new ones.

    \b
    Example:
      spanvet label modes --merge wrong-item wrong-order
    """
    labels = labels_of(options)
    if options["accept"]:
        labels.accept_modes(*options["accept"])
    if options["reject"]:
        labels.reject_modes(*options["reject"])
    for old, new in options["merge"]:
        labels.merge_modes(old, new)
    if options["propose"]:
        labels.propose_modes(check)
    (print_json if output_format == "json" else _print_analysis)(labels.modes(check))


def _print_analysis(found: Analysis) -> None:
    untagged = f" {found.untagged:,} failed and have no mode yet." * bool(found.untagged)
    click.echo(f"{counted(found.sessions, 'session')} read, {counted(len(found.modes), 'failure mode')}.{untagged}")
    if found.modes:
        click.echo()
        rows = ([mode.name, f"{mode.sessions:,}", some(mode.examples), mode.description or ""] for mode in found.modes)
        print_table(["mode", "sessions", "such as", ""], rows, numeric=[False, True, False, False])
        shown = found.curve[:: -max(1, -(-len(found.curve) // _CURVE_WIDTH))][::-1]
        curve = "".join(_BARS[-(-known * (len(_BARS) - 1) // len(found.modes))] for known in shown)
        click.echo(f"\nModes known as reading went on: {curve}")
        advice = "Reading on is unlikely to find many more" if found.is_saturated else "Keep reading"
        click.echo(f"{advice}: {counted(found.since_last_new, 'tagged session')} since the last new mode.")
        if found.chance_of_new:
            click.echo(f"The next tagged session has a chance of about {percent(found.chance_of_new)} to bring one.")
    for proposal in found.proposals:
        click.secho(printable(f"\nProposed by {proposal.model}: {proposal.name}"), bold=True)
        click.echo(
            printable("\n".join([f"  {proposal.description}", *(f"  - {' '.join(n.split())}" for n in proposal.notes)]))
        )
    if found.proposals:
        click.echo("\nA proposal counts only after `spanvet label modes --accept MODE`.")


@click.command("draft-gold")
@click.argument("dataset")
@_to_option
@click.option(
    "--source", "sources", multiple=True, metavar="FILE", help="A text with facts to answer from. Repeatable."
)
@who_and_where
@format_option()
def draft_gold(output_format: str, **options: Any) -> None:
    """Have the config's judge draft missing gold answers.

    \b
    Example:
      spanvet label draft-gold cases.csv --to gold.csv --source policy.md
    """
    drafted, left = labels_of(options).draft_gold(**options)
    if output_format == "json":
        print_json({"file": options["to"], "drafted": drafted, "not_drafted": left})
        return
    for case_id, why in left.items():
        click.echo(printable(f"{case_id}: no draft, as {why}."))
    _say_drafted(len(drafted), "gold answer", options["to"])


@click.command("draft-cases")
@click.argument("mode")
@_to_option
@click.option("--count", type=int, default=10, show_default=True, metavar="N", help="How many cases to draft.")
@who_and_where
@format_option()
def draft_cases(output_format: str, **options: Any) -> None:
    """Have the config's judge draft cases for a failure mode.

    \b
    Example:
      spanvet label draft-cases wrong-order --to new.yaml
    """
    drafted = labels_of(options).draft_cases(**options)
    if output_format == "json":
        print_json({"file": options["to"], "drafted": drafted})
    else:
        _say_drafted(len(drafted), "case", options["to"])


def _say_drafted(count: int, noun: str, path: str) -> None:
    where = f" in {path}. A draft counts only once you have approved it there" * bool(count)
    click.echo(printable(f"Drafted {counted(count, noun)}{where}."))


COMMANDS = (modes, draft_gold, draft_cases)
