"""What `spanvet eval` and `spanvet run` say about their judges' cost."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from spanvet.cli.common import print_json
from spanvet.wording import counted, dollars

if TYPE_CHECKING:
    from spanvet.spending import Bill


def _amount(text: str) -> float:
    try:
        return float(text.removeprefix("$"))
    except ValueError:
        raise ValueError(f"{text!r} is no amount of dollars, such as 2.50.") from None


def judge_options(command: Callable[..., Any]) -> Any:
    estimate = click.option(
        "--estimate", is_flag=True, help="Stop before any judge is asked, and show the likely cost."
    )
    cap = click.option(
        "--max-judge-cost",
        type=_amount,
        metavar="USD",
        help="The most that judges may spend.  [default: the config's]",
    )
    return estimate(cap(command))


class _EstimatedError(Exception):
    """Ends the command once the estimate is known."""


@contextmanager
def judges_told(options: dict[str, Any], output_format: str) -> Iterator[None]:
    """Takes its own out of `options`. What was spent is said even after an error or an interrupt."""
    from spanvet.checks.judges.judging import judging

    only_estimate = options.pop("estimate")

    def tell(bill: Bill, cap: float | None) -> None:
        line = (
            f"Judges are expected to need {_described(bill)}." + (cap is not None) * f" The cap is {dollars(cap or 0)}."
        )
        if only_estimate:
            raise _EstimatedError(bill, line)
        if bill.calls:
            click.echo(line, err=True)

    with judging(options.pop("max_judge_cost"), tell) as terms:
        try:
            yield
        except _EstimatedError as known:
            bill, line = known.args
            print_json(bill) if output_format == "json" else click.echo(line)
            raise click.exceptions.Exit from None
        finally:
            if terms.spent and (terms.spent.calls or terms.spent.reused):
                click.echo(f"Judges made {_described(terms.spent)}.", err=True)


def _described(bill: Bill) -> str:
    about = "about " * bool(bill.estimated)
    cost = "at an unknown price (see `prices`)" if bill.cost_usd is None else f"for {about}{dollars(bill.cost_usd)}"
    tokens = f" with {about}{bill.input_tokens:,} input and {bill.output_tokens:,} output tokens, {cost}"
    reused = f"; the cache has {counted(bill.reused, 'answer')}"
    return counted(bill.calls, "call") + tokens * bool(bill.calls) + reused * bool(bill.reused)
