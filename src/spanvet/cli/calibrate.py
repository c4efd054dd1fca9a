"""`spanvet calibrate`."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import click

from spanvet.cli.common import (
    config_option,
    format_option,
    print_json,
    print_table,
    printable,
    score_option,
    store_option,
    traffic_options,
)
from spanvet.cli.judging import judge_options, judges_told
from spanvet.cli.label_queue import labels_of
from spanvet.errors import SpanvetError
from spanvet.wording import counted, percent, points, some

if TYPE_CHECKING:
    from spanvet.labels.calibration import Calibration, Figures
    from spanvet.stats.rates import Rate

_SAMPLES = {"random": "random sample", "other": "other labels"}


@click.command("calibrate")
@click.argument("check", required=False)
@click.option(
    "--version", "versions", multiple=True, metavar="ID", help="Only this rubric version. Twice compares two."
)
@click.option("--by", metavar="COLUMN", help="Figures for each value of a column of imported labels, or of `service`.")
@click.option(
    "--width",
    default="10%",
    show_default=True,
    metavar="SHARE",
    help="The wanted width of the corrected rate's interval.",
)
@click.option(
    "--show", type=click.IntRange(0), default=10, show_default=True, metavar="N", help="How many disagreements to list."
)
@score_option
@traffic_options
@judge_options
@store_option
@config_option
@format_option()
def command(check: str | None, show: int, score: bool, output_format: str, **options: Any) -> None:
    """Measure a judge against labels, and correct its rate.

    CHECK may be left out if only one has labels. It is run only on the labelled items that it has not seen.
    --service, --since and --until pick the traffic whose rate is corrected.

    \b
    Example:
      spanvet calibrate helpful
    """
    labels = labels_of(options)
    names = [check] if check else labels.labelled_checks()
    if len(names) != 1:
        several = f"Several checks have labels. Name one: {', '.join(names)}."
        raise SpanvetError(several if names else "Nobody has given a verdict yet. Start with `spanvet label next`.")
    with judges_told(options, output_format):
        found = labels.calibrate(names[0], judge=score, **options)
    if output_format == "json":
        print_json(found)
    else:
        _print_calibration(found, show)


def _print_calibration(found: Calibration, show: int) -> None:
    click.secho(printable(f"{found.check}: people have settled {counted(found.labelled, 'item')}."), bold=True)
    if found.figures:
        click.echo()
        _print_figures(found)
    if found.between_people is not None:
        click.echo(f"\nTwo people who label the same item agree {percent(found.between_people)} of the time.")
    for contrast in found.contrasts:
        change = contrast.agreement
        lines = [
            f"\nFrom {contrast.before} to {contrast.after}, on {counted(contrast.items, 'item')} "
            f"({_SAMPLES[contrast.sample]}): agreement {points(change.value)} points, "
            f"between {points(change.low)} and {points(change.high)}."
        ]
        changed = (("Now agree", contrast.mended), ("Now differ", contrast.broke))
        click.echo(printable("\n".join(lines + [f"  {what}: {some(items)}" for what, items in changed if items])))
    for version in found.versions:
        said = [f"Its pass rate is {percent(version.raw.value)}."] if version.raw else []
        said += [version.corrected.summary] if version.corrected else []
        said += [f"Left out as its own examples: {version.examples:,}."] * bool(version.examples)
        said += [f"Left out for want of its pass or fail: {version.without_verdict:,}."] * bool(version.without_verdict)
        if said:
            click.echo(printable(f"\n{version.version}: {' '.join(said)}"))
    _print_disagreements(found, show)
    for note in found.notes:
        click.echo(printable(f"\n{note}"))


def _print_figures(found: Calibration) -> None:
    def shown(rate: Rate | None, form: str, limits: str) -> str:
        return "-" if rate is None else f"{rate.value:{form}} ({rate.low:{limits}} to {rate.high:{limits}})"

    def row(one: Figures) -> list[str]:
        is_current = any(version.is_current for version in found.versions if version.version == one.version)
        return [
            one.version + " (current)" * is_current,
            ", ".join(filter(None, [_SAMPLES[one.sample], one.group])),
            f"{one.items:,}",
            shown(one.agreement, ".2%", ".0%"),
            shown(one.kappa, ".4f", ".2f"),
            *(shown(rate, ".1%", ".0%") for rate in (one.sensitivity, one.specificity)),
        ]

    headers = ["version", "on", "items", "agreement", "kappa", "sensitivity", "specificity"]
    print_table(headers, map(row, found.figures), numeric=[False, False, *[True] * 5])
    click.echo("\nIntervals are for 95%. Sensitivity: passes what people pass. Specificity: fails what people fail.")


def _print_disagreements(found: Calibration, show: int) -> None:
    own = [one for one in found.disagreements if one.version == found.versions[-1].version]
    if own and show:
        click.secho(printable(f"\n{counted(len(own), 'disagreement')} with {own[0].version}"), bold=True)
    for one in own[:show]:
        turn = f" (trace {one.trace_id})" if one.trace_id else ""
        click.echo(printable(f"  {one.item}{turn}: people {one.human}, judge {one.judge}"))
        for who, text in (("note", one.note), ("judge", one.reason)):
            if text:
                click.echo(printable(f"    {who}: {textwrap.shorten(text, 300)}"))
    if len(own) > show > 0:
        click.echo(f"  and {len(own) - show:,} more; --show lists them")
