"""`spanvet demo`."""

from __future__ import annotations

import itertools
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from spanvet.cli.common import format_option, plain, print_json, store_option
from spanvet.credentials import hosts_only

if TYPE_CHECKING:
    from spanvet.store import Store

_QUERY = """SELECT check_name, count(*) AS sessions, min(reason) AS example
FROM scores WHERE status = 'fail' AND service = '{}' GROUP BY 1 ORDER BY 2 DESC"""


@click.command("demo")
@click.option(
    "--base-url", metavar="URL", help="A real OpenAI-compatible endpoint. Its key is read from OPENAI_API_KEY."
)
@click.option("--model", default="gpt-4o-mini", show_default=True, metavar="NAME", help="The model to ask for.")
@click.option(
    "--sessions",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="How many customers.  [default: 420, or 10 with --base-url]",
)
@store_option
@format_option()
def command(base_url: str | None, model: str, sessions: int | None, store: str | None, output_format: str) -> None:
    """Trace an example agent, and find its bad release.

    It needs no key and no network: by default the agent's model is a script, and its weeks of traffic are made up.
    In a terminal it ends by serving the web pages.

    \b
    Example:
      spanvet demo
    """
    from spanvet.api import DEMO_SERVICE, connect, drift, evaluate, get_session
    from spanvet.cli.drift import print_report
    from spanvet.cli.evaluate import print_summary
    from spanvet.cli.show import print_session, scores_of
    from spanvet.cli.sql import print_result
    from spanvet.demo import EXAMPLE, run_agent
    from spanvet.monitor.report_formats import as_html
    from spanvet.store import Store

    numbers, config = itertools.count(1), EXAMPLE / "spanvet.yaml"

    def heading(text: str) -> None:
        click.secho(f"\n{next(numbers)}. {text}", bold=True, err=output_format == "json")

    opened, sessions = Store(store, create=True), sessions or (10 if base_url else 420)
    setting = (
        f"Its model is {model} at {hosts_only(base_url)}."
        if base_url
        else "Its model is a script, with mistakes planted in it. The three weeks that this covers are made up too."
    )
    heading(f"A support agent answers {sessions} made-up customers, and spanvet receives its spans.\n   {setting}")
    run_agent(opened, sessions, model, base_url)
    summary = evaluate(store=store, config=config, service=DEMO_SERVICE)
    report, page = drift(store, config=config, service=DEMO_SERVICE, score=False), opened.scratch / "demo-report.html"
    report.notes.append("This is spanvet's demo. Its traffic is made up.")
    page.write_text(as_html(report), encoding="utf-8")
    if output_format == "json":
        print_json(plain(summary) | {"drift": report})
        return
    heading("Three checks score every session (spanvet eval).")
    click.echo(config.read_text("utf-8"))
    print_summary(summary, store)
    if example := next((example for check in summary.checks for example in check.examples), None):
        heading("One of those sessions (spanvet show).")
        session = get_session(example.session_id, store, service=DEMO_SERVICE)
        print_session(session, scores_of(session, store))
    heading("The scores are a table (spanvet sql).")
    click.echo(f"{_QUERY.format(DEMO_SERVICE)}\n")
    print_result(connect(store), _QUERY.format(DEMO_SERVICE))
    option = f" --store {shlex.quote(store)}" if store else ""
    click.echo(f"\nTry `spanvet sql failures{option}`, or read the agent in {EXAMPLE}.")
    heading("Did anything change? (spanvet drift)")
    print_report(report, store, str(config), brief=True)
    click.echo(f"\nThe whole report, with charts: {page.as_uri()}")
    if sys.stdin.isatty() and sys.stdout.isatty():
        heading("The same, and every session, in a browser (spanvet serve).")
        _serve_pages(opened, config)


def _serve_pages(store: Store, config: Path) -> None:
    """On a free port, which no agent's spans are sent to."""
    from spanvet.api import DEMO_SERVICE
    from spanvet.checks.engine import has_other_services
    from spanvet.cli.serve import stop_on_signal
    from spanvet.ingest.server import Server
    from spanvet.web import CASES_FILE, Pages

    # The example's checks must not be taken for those of a real agent.
    is_alone = not has_other_services(store.items().refresh(), DEMO_SERVICE)
    pages = Pages(store.path, config if is_alone else None, cases=Path(CASES_FILE).absolute())
    stopped = stop_on_signal()
    with pages, Server(store, http_port=0, grpc_port=0, pages=pages) as server:
        query = "" if is_alone else f"?service={DEMO_SERVICE}"
        click.echo(f"Open http://127.0.0.1:{server.http_port}/{query} and press Ctrl-C here when you are done.")
        while not stopped.wait(0.5):  # Polars has the system resume a wait that Ctrl-C interrupts
            pass
