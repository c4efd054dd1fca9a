"""The commands of `spanvet label` that make queues and work through them."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from spanvet.cli.common import (
    config_option,
    format_option,
    print_json,
    print_table,
    printable,
    several,
    store_option,
    traffic_options,
)
from spanvet.errors import SpanvetError
from spanvet.wording import counted, some

if TYPE_CHECKING:
    from spanvet.labelling import Labels
    from spanvet.labels.queue import Item, Queue

_KEYS = "[p]ass  [f]ail  [s]kip   first a [n]ote or [m]odes   [u]ndo  [q]uit"
_VERDICTS = {"p": "pass", "f": "fail", "s": "skip"}

who_and_where = several(
    click.option("--as", "labeller", metavar="NAME", help="Who you are.  [default: SPANVET_LABELLER, or your login]"),
    store_option,
    config_option,
)
check_option = click.option(
    "--check", default="overall", show_default=True, metavar="NAME", help="What the verdicts are on."
)


def labels_of(options: dict[str, Any]) -> Labels:
    """Takes the options of `who_and_where` out of `options`."""
    from spanvet.labelling import Labels

    return Labels(options.pop("store"), config=options.pop("config"), labeller=options.pop("labeller", None))


@click.command("queue")
@click.argument("name", required=False)
@check_option
@click.option(
    "--kind",
    type=click.Choice(["random", "failures", "disagreements"]),
    default="random",
    show_default=True,
    help="Which items it holds.",
)
@click.option("--size", type=int, default=100, show_default=True, metavar="N", help="The most items.")
@click.option(
    "--level",
    type=click.Choice(["session", "trace", "step"]),
    help="What gets a verdict.  [default: the check's, or session]",
)
@click.option(
    "--labellers",
    type=int,
    default=1,
    show_default=True,
    metavar="N",
    help="How many people are asked about each item.",
)
@traffic_options
@who_and_where
@format_option()
def new_queue(output_format: str, **options: Any) -> None:
    """Draw a queue of items to label.

    Only a random queue feeds estimates.

    \b
    Example:
      spanvet label queue --check helpful --since 7d --size 150
    """
    queue = labels_of(options).new_queue(**options)
    if output_format == "json":
        print_json(_described(queue))
    else:
        _announce(queue)


def _described(queue: Queue) -> dict[str, Any]:
    return {"name": queue.name, "check": queue.plan.check, "kind": queue.plan.kind, **vars(queue.progress())}


def _announce(queue: Queue) -> None:
    plan = queue.plan
    stands_for = f", which stand for about {plan.population:,.0f}" if plan.kind == "random" else ""
    click.echo(printable(f"The queue {plan.name} has {counted(plan.size, 'item')}{stands_for}."))


@click.command("queues")
@who_and_where
@format_option()
def queues(output_format: str, **options: Any) -> None:
    """List the queues, and how far each has got.

    \b
    Example:
      spanvet label queues
    """
    rows = [_described(queue) for queue in labels_of(options).queues()]
    if output_format == "json":
        print_json(rows)
    elif rows:
        print_table(
            list(rows[0]), ([str(cell) for cell in row.values()] for row in rows), numeric=[False] * 3 + [True] * 5
        )
    else:
        click.echo("There is no queue yet. `spanvet label next` draws one.")


@click.command("next")
@click.argument("name", metavar="[QUEUE]", required=False)
@click.option("--check", metavar="NAME", help="The latest open queue of this check, or else a new random one.")
@click.option("--skipped", is_flag=True, help="Go through the items that were skipped, or on which people are tied.")
@who_and_where
def work(name: str | None, check: str | None, skipped: bool, **options: Any) -> None:
    """Label a queue in the terminal, one key for each verdict.

    By default it is the latest that is open.

    \b
    Example:
      spanvet label next --check helpful
    """
    labels = labels_of(options)
    fitting = [labels.queue(name)] if name else [one for one in labels.queues() if check in (None, one.plan.check)]
    queue = next((one for one in fitting[::-1] if (one.skipped() if skipped else one.progress().left)), None)
    if queue is None and not fitting and not skipped:
        _announce(queue := labels.new_queue(check or "overall"))
    if queue is None:
        click.echo("Nothing is left to label. `spanvet label queue` draws more.")
        return
    _Sitting(labels, queue, queue.skipped() if skipped else None).run()
    progress = queue.progress()
    click.echo(
        printable(f"\n{queue.name}: {progress.done:,} of {progress.size:,} done, {progress.left:,} left for you.")
    )
    if progress.skipped and queue.plan.kind == "random":
        click.echo(f"{progress.skipped:,} unsettled, which widens a corrected rate. --skipped shows them again.")


class _Sitting:
    def __init__(self, labels: Labels, queue: Queue, positions: list[int] | None) -> None:
        self._labels, self._queue, self._positions = labels, queue, positions
        self._asks = labels.question(queue.plan.check)

    def run(self) -> None:
        item = self._next()
        while item:
            item = self._ask(item)

    def _next(self) -> Item | None:
        if self._positions is None:
            return self._queue.next()
        return self._queue.item(self._positions.pop(0)) if self._positions else None

    def _ask(self, item: Item) -> Item | None:
        """Returns the item to show next."""
        self._show(item)
        note, modes = (item.own.note or "", ", ".join(item.own.modes)) if item.own else ("", "")
        while (key := _key()) != "q":
            if key == "n":
                note = click.prompt("Note", note, show_default=bool(note))
            elif key == "m":
                click.echo(
                    printable(f"In use: {some([mode.name for mode in self._labels.modes().modes], 20) or 'none'}")
                )
                modes = click.prompt("Failure modes, with commas between", modes, show_default=bool(modes))
            elif key == "u":
                if earlier := self._queue.undo():
                    return earlier
                click.echo("You have no answer here to undo.")
            elif key in _VERDICTS:
                try:
                    judge = self._queue.answer(item.position, _VERDICTS[key], note, modes, subject=item.subject).judge
                except SpanvetError as error:
                    click.secho(printable(str(error)), fg="red")
                    return self._queue.item(item.position)
                said = f" The check: {judge.status}. {judge.reason or ''}" if judge else ""
                click.secho(printable(f"You: {_VERDICTS[key]}.{said}"), bold=True)
                return self._next()
            if key.strip():
                click.echo(_KEYS)
        return None

    def _show(self, item: Item) -> None:
        from spanvet.cli.show import print_session

        click.secho(f"\n{'─' * 20} {item.position:,} of {self._queue.plan.size:,} {'─' * 20}", dim=True)
        print_session(item.session, [], full=True)
        grown = " It has grown since it was labelled." * item.has_grown
        click.secho(printable(f"\n{self._queue.plan.check}, of {item.focus}?{grown}"), bold=True)
        click.echo(printable("\n".join([*self._asks, _KEYS])))


def _key() -> str:
    """The end of the input ends the work."""
    try:
        return (click.getchar() if sys.stdin.isatty() else sys.stdin.read(1) or "q").lower()
    except EOFError:
        return "q"


COMMANDS = (new_queue, queues, work)
