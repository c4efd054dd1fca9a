"""`spanvet suggest`."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from spanvet.cli.common import (
    config_option,
    counted,
    format_option,
    print_json,
    printable,
    progress_bar,
    store_option,
    traffic_options,
)
from spanvet.wording import percent

if TYPE_CHECKING:
    from spanvet.checks.suggest import Suggestion, Suggestions

_SHOWN_BREAKS = 3


@click.command("suggest")
@click.option(
    "--min-support", default="80%", show_default=True, metavar="SHARE", help="Propose only what holds this often."
)
@traffic_options
@store_option
@config_option
@format_option()
def command(output_format: str, **options: Any) -> None:
    """Propose checks from what good sessions nearly always do.

    A good session is complete, has no error, and has failed none of your checks. The output is YAML for spanvet.yaml.

    \b
    Example:
      spanvet suggest --since 7d > suggested.yaml
    """
    from spanvet.api import suggest

    with progress_bar("Trying checks") as advance:
        found = suggest(progress=advance, **options)
    if output_format == "json":
        print_json(found)
    else:
        click.echo("\n".join(_lines(found)))


def _comment(text: str) -> str:
    """On one line, and with nothing that YAML or a terminal would act on."""
    return "# " + "".join(c if c.isprintable() else "\ufffd" for c in printable(" ".join(text.split())))


def _lines(found: Suggestions) -> Iterator[str]:
    from spanvet.checks.suggest_rules import FEWEST_SESSIONS

    causes = ", ".join(f"{count:,} with {cause}" for cause, count in found.left_out.items())
    yield _comment(
        f"From {counted(found.good_sessions, 'good session')} of {found.sessions:,}."
        + (f" Left out: {causes}." if causes else "")
    )
    for known in (suggestion for suggestion in found.suggestions if suggestion.configured_as):
        yield _comment(f"Already checked by {known.configured_as}: {known.title}.")
    new = [suggestion for suggestion in found.suggestions if not suggestion.configured_as]
    if not new:
        yield _comment(
            f"Nothing to propose: a rule must hold in at least {FEWEST_SESSIONS} good sessions of a service."
        )
        return
    yield _comment("This is what the agent does, which may not be what it should do. Keep the lines that you mean.")
    yield "checks:"
    for index, suggestion in enumerate(new):
        yield from [""] * bool(index)
        yield from (f"  {_comment(line)}" for line in _notes(suggestion))
        yield f"  - {_flow(suggestion.check)}"


def _notes(suggestion: Suggestion) -> Iterator[str]:
    which = f" that call {suggestion.about}" if suggestion.about else ""
    unknown = f"; unknown in {suggestion.unknown:,}" if suggestion.unknown else ""
    others = f" It also fails {suggestion.others_broken:,} of those left out." if suggestion.others_broken else ""
    yield suggestion.title
    yield (
        f"Holds in {suggestion.held:,} of {suggestion.held + suggestion.broken:,} good sessions{which} "
        f"({percent(suggestion.support)}){unknown}.{others}"
    )
    if suggestion.broken:
        more = f" and {suggestion.broken - _SHOWN_BREAKS:,} more" if suggestion.broken > _SHOWN_BREAKS else ""
        yield f"Broken by {', '.join(each.session_id for each in suggestion.broken_by[:_SHOWN_BREAKS])}{more}."


def _flow(settings: dict[str, Any]) -> str:
    from ruamel.yaml import YAML

    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width, yaml.representer.sort_base_mapping_type_on_output = True, 10**9, False
    yaml.dump(settings, text)
    line = text.getvalue().strip()
    return line if line.isprintable() else json.dumps(settings)
