"""Sends scores to an OpenTelemetry backend as `gen_ai.evaluation.result` events, each once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import polars as pl

from spanvet.errors import SpanvetError
from spanvet.monitor.endpoint import Endpoint
from spanvet.store import Store, by_session
from spanvet.store.table import Table

col = pl.col
_PAGE_ROWS = 50_000
_REQUEST_ROWS = 500
_LONGEST_EXPLANATION = 4_000


class Export(Endpoint):
    """An OTLP/HTTP receiver of logs, such as `http://localhost:4318`. An address without a path gets `/v1/logs`."""

    explanations: bool = True
    """False leaves out each score's reason, which may quote the conversation."""

    def address(self) -> str:
        parts = urlsplit(super().address())
        return parts._replace(path=parts.path.rstrip("/") or "/v1/logs").geturl()


@dataclass
class Exported:
    sent: int = 0
    rejected: int = 0  # of those, by a receiver that took the rest


def export(
    store: Store, items: Table, to: Export, *, again: bool = False, is_stopped: Callable[[], bool] = lambda: False
) -> Exported:
    """Sends the current scores that this address has not had, or `again` all. Skips, runs and cases stay here."""
    done = Exported()
    with store.lock("export"):
        after_ns = 0 if again else store.read_state("exported").get(to.identity, 0)
        # A file is written after the scores in it are stamped, though a file system's clock is coarse.
        files = [file for file in store.scores.refresh().files if file.written > after_ns / 1e9 - 5]
        is_wanted = col("run_id").is_null() & col("case_id").is_null() & (col("status") != "skipped")
        new = by_session.scan(store.scores, files).filter(is_wanted, col("scored_ns") > after_ns)
        stamps = new.select("scored_ns").collect().to_series().sort()
        for first in range(0, len(stamps), _PAGE_ROWS):
            page = stamps.slice(first, _PAGE_ROWS)
            scores = _with_spans(new.filter(col("scored_ns").is_between(page[0], page[-1])).collect(), items.refresh())
            for part in scores.sort("scored_ns").iter_slices(_REQUEST_ROWS):
                if is_stopped():
                    return done
                done.rejected += _send(part, to)
                done.sent += len(part)
                store.write_state("exported", store.read_state("exported") | {to.identity: part["scored_ns"][-1]})
    return done


def _with_spans(scores: pl.DataFrame, items: Table) -> pl.DataFrame:
    """Leaves out stale scores. A turn's score goes on its root span, and a session's on that of its last turn."""
    stored = by_session.scan(items, by_session.holding(items, "session_key", scores["session_key"]))
    stored = stored.filter(col("session_key").is_in(scores["session_key"].implode()), ~col("hidden"))
    roots = stored.filter(col("item") == "trace").select("session_key", "trace_id", root="span_id").collect()
    last = roots.unique("session_key", keep="last").select("session_key", last_trace="trace_id")
    current = stored.filter(col("item") == "session").select("fingerprint", "service_version").collect()
    return (
        scores.join(current, on="fingerprint")
        .join(last, on="session_key")
        .with_columns(trace_id=pl.coalesce("trace_id", "last_trace"))
        .join(roots, on=["session_key", "trace_id"])
        .with_columns(span_id=pl.coalesce("span_id", "root"))
    )


def _attributes(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"key": key, "value": {"string_value" if isinstance(value, str) else "double_value": value}}
        for key, value in values.items()
        if value is not None
    ]


def _event(score: dict[str, Any], to: Export) -> dict[str, Any]:
    broke = score["status"] == "error"
    facts = {
        "gen_ai.evaluation.name": score["check_name"],
        "gen_ai.evaluation.score.value": score["score"],
        "gen_ai.evaluation.score.label": None if broke else score["status"],
        "gen_ai.evaluation.explanation": (score["reason"] or "")[:_LONGEST_EXPLANATION] if to.explanations else None,
        "error.type": "_OTHER" if broke else None,
        "gen_ai.conversation.id": score["session_id"],
        "spanvet.check.version": score["check_version"],
        "spanvet.check.level": score["level"],
        "spanvet.weight": score["weight"],
    }
    return {
        "event_name": "gen_ai.evaluation.result",
        "time_unix_nano": score["scored_ns"],
        "observed_time_unix_nano": score["scored_ns"],
        "trace_id": bytes.fromhex(score["trace_id"]),
        "span_id": bytes.fromhex(score["span_id"]),
        "attributes": _attributes(facts),
    }


def _send(scores: pl.DataFrame, to: Export) -> int:
    """Returns how many the receiver rejected."""
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as otlp

    request = otlp.ExportLogsServiceRequest()
    for (service, version), rows in scores.partition_by("service", "service_version", as_dict=True).items():
        request.resource_logs.add(
            resource={"attributes": _attributes({"service.name": service, "service.version": version})},
            scope_logs=[{"scope": {"name": "spanvet"}, "log_records": [_event(row, to) for row in rows.to_dicts()]}],
        )
    try:
        answer = to.post(request.SerializeToString(), {"Content-Type": "application/x-protobuf"})
    except SpanvetError as error:
        raise SpanvetError(f"Scores were not sent to {to.shown}: {error}. They will go with the next export.") from None
    with suppress(DecodeError):  # some backends answer in JSON
        return int(otlp.ExportLogsServiceResponse.FromString(answer).partial_success.rejected_log_records)
    return 0
