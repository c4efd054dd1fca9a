"""The three tables behind labels, to which rows are only ever added.

`labels` has a record for each verdict, change and undo. `queued` has the items of each queue, in their order. `judged`
keeps what each version of a check said of the labelled subjects, since `scores` has only the current version.
"""

from __future__ import annotations

import json
import time
import unicodedata
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import TYPE_CHECKING, Any

import polars as pl

from spanvet.errors import SpanvetError
from spanvet.ingest.redaction import redactor
from spanvet.store import Store, by_session
from spanvet.store.table import Table
from spanvet.times import from_ns

if TYPE_CHECKING:
    from spanvet.ingest.redaction.texts import Texts

col = pl.col
_ATTRIBUTES = {"session_id": "session.id", "service": "service.name", "labeller": "user.id"}  # of a thumb's columns
OVERALL = "overall"  # in place of a check's name, for a verdict on the whole
FEEDBACK = "feedback"  # the source, and the check's name, of users' thumbs
MAX_NOTE, MAX_NAME, MAX_MODES = 20_000, 200, 30
IS_DECIDED = col("verdict").is_in(["pass", "fail"])
_SMALL_ROWS, _MOST_SMALL_FILES = 20_000, 16
_VERDICTS = {
    **dict.fromkeys(["pass", "passed", "p", "yes", "y", "true", "1", "good", "ok", "correct", "✓", "✔", "👍"], "pass"),
    **dict.fromkeys(["fail", "failed", "f", "no", "n", "false", "0", "bad", "wrong", "incorrect", "✗", "👎"], "fail"),
    **dict.fromkeys(["skip", "skipped", "unsure", "unknown", "error", "?", "-", "n/a", "na"], "skip"),
    **{"1.0": "pass", "1,0": "pass", "1.00": "pass", "0.0": "fail", "0,0": "fail", "0.00": "fail"},
}


@dataclass(frozen=True)
class Label:
    """`session_id` is the session that holds the subject now. It is `outdated` if that has grown since."""

    label_id: str
    check_name: str
    verdict: str | None  # pass, fail or skip; None for a note alone
    note: str | None
    modes: list[str]
    labeller: str
    labelled_at: datetime
    source: str  # direct, queue, import or feedback
    queue: str | None
    position: int | None
    level: str  # session, trace or step; item for what has no spans
    subject: str
    service: str | None
    session_id: str | None
    trace_id: str | None  # of a session, its first
    span_id: str | None
    outdated: bool

    @classmethod
    def of(cls, row: dict[str, Any]) -> Label:
        row = {"outdated": False, **row, "labelled_at": from_ns(row["labelled_ns"]), "modes": row["modes"] or []}
        return cls(*(row[field.name] for field in fields(cls)))


def folded(text: Any) -> str:
    """Without what people type in several ways: letter case, forms of one letter, spacing, and a closing full stop."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split()).removesuffix(".")


def is_verdict(given: Any) -> bool:
    return folded(given) in _VERDICTS


def verdict_of(given: Any) -> str | None:
    if given is None:
        return None
    if not is_verdict(given):
        raise SpanvetError(f"{str(given)[:80]!r} is no verdict. Write pass, fail or skip; yes, no, 1 and 0 do too.")
    return _VERDICTS[folded(given)]


def text_of(what: str, given: Any, most: int = MAX_NAME) -> str | None:
    text = "" if given is None else str(given).strip().encode(errors="replace").decode()
    if len(text) > most:
        raise SpanvetError(f"The {what} has {len(text):,} characters; the most is {most:,}.")
    return text or None


def check_of(given: Any) -> str:
    if (name := text_of("check's name", given) or OVERALL) == FEEDBACK:
        raise SpanvetError(f"The name {FEEDBACK!r} is kept for users' thumbs. Give the check another.")
    return name


def mode_of(given: Any) -> str:
    """Letter case, spacing and separators don't make another mode."""
    return "-".join(folded(text_of("failure mode", given) or "").replace("_", " ").replace("-", " ").split())


def modes_of(given: str | Iterable[str]) -> list[str]:
    """A text may list several, with commas, semicolons or line breaks between them."""
    texts = [given] if isinstance(given, str) else given
    names = (part for text in texts for line in text.splitlines() for part in line.replace(";", ",").split(","))
    modes = list(dict.fromkeys(filter(None, map(mode_of, names))))
    if len(modes) > MAX_MODES:
        raise SpanvetError(f"A label may have {MAX_MODES} failure modes, and this has {len(modes)}.")
    return modes


def scan(table: Table) -> pl.LazyFrame:
    if not table.exists():  # a reader may not be able to create it
        return by_session.schema_of(table).to_frame().lazy()
    return by_session.scan(table, table.refresh().files)


def frame(table: Table, rows: pl.DataFrame | Sequence[dict[str, Any]]) -> pl.DataFrame:
    """With the table's columns: others are dropped, and missing ones are NULL."""
    schema = by_session.schema_of(table)
    if not isinstance(rows, pl.DataFrame):
        return pl.DataFrame(list(rows), schema)
    return rows.select(
        (col(name) if name in rows else pl.lit(None)).cast(kind).alias(name) for name, kind in schema.items()
    )


def require_writable(store: Store) -> None:
    if not store.writable:
        raise SpanvetError(f"Labels cannot be stored: {store.path} is read-only here.")


def append(table: Table, rows: pl.DataFrame) -> None:
    """One commit, which is on disk on return. Small files are swept up when there are many."""
    if rows.is_empty():
        return
    with table.lock:
        small = [file for file in table.refresh().files if file.rows < _SMALL_ROWS]
        swept = small if len(small) >= _MOST_SMALL_FILES else []
        rows = frame(table, rows)
        table.commit(
            [(pl.concat([by_session.scan(table, swept).collect(), rows]) if swept else rows).to_arrow()], swept
        )


def _redacted(row: dict[str, Any], texts: Texts) -> dict[str, Any]:
    """A thumb's ids come from outside, so they are redacted as the attributes of its session are."""
    is_thumb = row.get("source") == FEEDBACK
    keys = {"note": "", "fields": ""} | (_ATTRIBUTES if is_thumb else {})
    row = row | {name: texts.value(row[name], key) for name, key in keys.items() if row.get(name)}
    if is_thumb and row["level"] == "session":
        row["subject"] = json.dumps([row["service"], row["session_id"]])
    return row


def write(store: Store, rows: Sequence[dict[str, Any]]) -> list[Label]:
    """Gives each record its id and its time. The times only grow, even if the clock is set back."""
    require_writable(store)
    if texts := redactor(store).current():
        rows = [_redacted(row, texts) for row in rows]
    with store.labels.lock:
        now = max(time.time_ns(), (scan(store.labels).select(col("labelled_ns").max()).collect().item() or 0) + 1)
        stamped = [{**row, "label_id": uuid.uuid4().hex[:16], "labelled_ns": now + n} for n, row in enumerate(rows)]
        written = frame(store.labels, stamped)
        append(store.labels, written)
    return [Label.of(row) for row in written.iter_rows(named=True)]


def standing(store: Store, where: pl.Expr | None = None) -> pl.DataFrame:
    """The records that are no undo and were not undone, oldest first. By default, all but thumbs."""
    records = scan(store.labels).filter(col("source") != FEEDBACK if where is None else where).collect()
    is_undone = col("label_id").is_in(records["undoes"].drop_nulls().implode())
    return records.filter(col("undoes").is_null(), ~is_undone).sort("labelled_ns")


def latest(records: pl.DataFrame) -> pl.DataFrame:
    """Of standing records, each person's last on each subject and check."""
    return records.unique(["check_name", "subject", "labeller"], keep="last", maintain_order=True)


def settled(records: pl.DataFrame) -> pl.DataFrame:
    """For each check and subject with a verdict, `human`: the majority's, `tie`, or `skip` if nobody could tell."""
    given = latest(records).drop_nulls("verdict")
    counts = given.group_by("check_name", "subject", maintain_order=True).agg(
        passes=(col("verdict") == "pass").sum(), fails=(col("verdict") == "fail").sum()
    )
    human = (
        pl.when(col("passes") > col("fails"))
        .then(pl.lit("pass"))
        .when(col("passes") < col("fails"))
        .then(pl.lit("fail"))
        .when(col("passes") > 0)
        .then(pl.lit("tie"))
        .otherwise(pl.lit("skip"))
    )
    return counts.with_columns(human=human)


def undo(store: Store, label_id: str, labeller: str) -> Label:
    """Adds a record that withdraws another, and returns the withdrawn one."""
    require_writable(store)
    with store.labels.lock:
        found = standing(store, (col("label_id") == label_id) | (col("undoes") == label_id))
        if found.is_empty():
            raise SpanvetError(f"No label has the id {label_id!r}, or it is withdrawn already.")
        row = found.row(0, named=True)
        write(store, [{**row, "undoes": label_id, "labeller": labeller, "verdict": None, "note": None, "modes": None}])
    return Label.of(row)
