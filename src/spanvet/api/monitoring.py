"""Watches live traffic, and sends word of it."""

from __future__ import annotations

from collections.abc import Collection
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from spanvet.api.scoring import evaluate
from spanvet.api.stores import PathLike, Progress, without_demo
from spanvet.errors import SpanvetError
from spanvet.sessions import catch_up
from spanvet.store import Store
from spanvet.times import parse_time, to_ns

if TYPE_CHECKING:
    from spanvet.config import Config
    from spanvet.monitor.alerts import Alerted
    from spanvet.monitor.export import Exported
    from spanvet.monitor.report import Report


def export_scores(
    store: PathLike | None = None, *, config: PathLike | None = None, url: str | None = None, again: bool = False
) -> Exported:
    """Sends the scores that have not gone there yet, or `again` all, to the config's `export` or to `url`."""
    from spanvet.config import load
    from spanvet.monitor.export import Export, export

    opened = Store(store)
    to = load(config, opened).export
    if url is not None:  # the config's headers are meant for its own address
        try:
            to = Export(url=url, explanations=to is None or to.explanations)
        except ValueError:
            raise SpanvetError(
                "The URL must begin with http:// or https://, and have no spaces or user name."
            ) from None
    if to is None:
        raise SpanvetError("There is nowhere to send scores. Give --url, or set `export:` in the config.")
    return export(opened, catch_up(opened), to, again=again)


def drift(
    store: PathLike | None = None,
    *,
    config: PathLike | None = None,
    service: str | None = None,
    until: str | datetime | None = None,
    score: bool = True,
    accept: bool | str | Collection[str] = False,
    progress: Progress | None = None,
) -> Report:
    """What changed in each service, when and why, and how the objectives stand. It fills the view `alarms`.

    It first scores what is unscored, unless `score` is false. `accept` makes the levels of some standing alarms, or
    with True of all, the new normal. With `until`, the report is as of that time, and the view stays as it is.
    """
    from spanvet.config import load

    until_ns, opened = None if until is None else to_ns(parse_time(until)), Store(store)
    if accept and (until or not opened.writable):
        why = "with `until`" if until else f"here, where {opened.path} is read-only"
        raise SpanvetError(f"An alarm cannot be accepted {why}.")
    settings = load(config, opened)
    if score and settings.checks and opened.writable:
        evaluate(store=store, config=config, service=service, gate=False, progress=progress)
    return drift_report(opened, settings, service, until_ns, accept, progress)


def drift_report(
    opened: Store,
    settings: Config,
    service: str | None = None,
    until_ns: int | None = None,
    accept: bool | str | Collection[str] = False,
    progress: Progress | None = None,
) -> Report:
    """`drift` on the scores as they are, for a config that is already loaded."""
    from spanvet.checks import engine
    from spanvet.monitor import drift as reports
    from spanvet.monitor.report_formats import as_json
    from spanvet.store.reports import keep

    items = catch_up(opened, progress)
    selection = without_demo(engine.Selection(until_ns=until_ns, service=service), items)
    job = reports.Job(settings.checks, settings.drift, settings.objectives, settings.embeddings, selection)
    report = reports.run(opened, items, job, [accept] if isinstance(accept, str) else accept)
    if until_ns is None and opened.writable:  # for the pages
        scope = service if service and (engine.has_other_services(items, service) or not report.sessions) else None
        keep(opened, scope, datetime.now(UTC).date(), as_json(report))
    return report


def send_alerts(
    store: PathLike | None = None,
    *,
    config: PathLike | None = None,
    report: bool = False,
    test: bool = False,
    score: bool = True,
    progress: Progress | None = None,
) -> Alerted:
    """Runs `drift`, and sends the config's destinations its new alarms and all alerts that still wait.

    With `report`, they also get its verdict. With `test`, they get a test alert and nothing else.
    """
    from spanvet.config import load
    from spanvet.monitor import alerts, notices

    if not (destinations := load(config).alerts):
        raise SpanvetError(
            f"There is nowhere to send alerts. List destinations under `alerts:` in {config or 'spanvet.yaml'}, "
            "for example\n  - {type: slack, url_env: SLACK_WEBHOOK}"
        )
    if test:
        return alerts.Alerted([alerts.try_out(destination) for destination in destinations])
    found, outbox = (
        drift(store, config=config, score=score, progress=progress),
        alerts.Outbox(Store(store), destinations),
    )
    notices.announce(found, outbox)
    if report:
        outbox.put([notices.summary(found, datetime.now())])
    return alerts.Alerted([outbox.deliver(name) for name in outbox.destinations], found.verdict, found.is_alarming)
