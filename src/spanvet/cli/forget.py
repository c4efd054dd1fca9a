"""`spanvet forget`."""

from __future__ import annotations

from typing import Any

import click

from spanvet.cli.common import (
    config_option,
    counted,
    format_option,
    print_json,
    printable,
    service_option,
    store_option,
)
from spanvet.wording import some


@click.command("forget")
@click.argument("sessions", metavar="[SESSION]...", nargs=-1)
@click.option("--user", "users", metavar="ID", multiple=True, help="Forget all sessions of this user. Repeatable.")
@click.option(
    "--user-attribute",
    "user_attributes",
    metavar="NAME",
    multiple=True,
    help="The attribute that holds a user's id, in place of the usual ones. Repeatable.",
)
@service_option
@click.option("--dry-run", is_flag=True, help="Only list the sessions.")
@store_option
@config_option
@format_option()
def command(output_format: str, **options: Any) -> None:
    """Remove sessions, or a user, from every file of the store.

    It cannot be undone. SESSION is the id of a session, or of one of its traces.

    \b
    Example:
      spanvet forget --user u-1042 --dry-run
    """
    from spanvet.upkeep import forget

    done = forget(**options)
    if output_format == "json":
        print_json(done)
        return
    names = some([f"{session['session_id']} ({session['service']})" for session in done.sessions], 20)
    verb = "Would forget" if done.dry_run else "Forgot"
    click.echo(printable(f"{verb} {counted(len(done.sessions), 'session')}{': ' * bool(names)}{names}."))
    if not done.dry_run:
        removed = ", ".join(counted(count, what) for what, count in done.removed.items() if count)
        click.echo(f"Removed {removed or 'no rows'}. Old versions, cached answers and counts of refusals are gone too.")
    click.echo("Out of reach, so see to these yourself:")
    for place in done.out_of_reach:
        click.echo(printable(f"  - {place}"))
