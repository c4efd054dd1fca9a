"""Removes what is doomed from every file. Each step may be repeated, so a run that was cut short is simply run again.

The order keeps jobs that are under way from writing the text back. The worker ends first. Then the spans and the items
go, so that no job can read them any more. Only when the other commands' jobs have ended does what they write go too.
"""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import polars as pl

from spanvet.labels import records
from spanvet.sessions import catch_up
from spanvet.store import Store, banned, removal, tidy
from spanvet.upkeep import finding, related
from spanvet.upkeep.finding import Doomed

col = pl.col
_LATE_SECONDS = 86_400
_JOB_LOCK = re.compile(r"(scoring-.+|drift)\.lock")
_REMOVED = "(removed with a forgotten session)"
State = dict[str, Any]


def begin(store: Store, doomed: Doomed) -> None:
    """From here on the worker stops, and whoever next holds the lock `upkeep` finishes the job."""
    store.write_state("forgetting", asdict(doomed))


def finish(store: Store) -> dict[str, int]:
    """Hold the lock `upkeep`, and not `worker`. Returns how much was removed of each kind."""
    if not (pending := store.read_state("forgetting")):
        return {}
    doomed = Doomed(**pending)
    with store.lock("worker"):
        drafts = [entry.name for entry in tidy.leftovers(store, with_locks=False)]
        removed = _from_traffic(store, doomed)
        for name in store.folder.children():
            if job := _JOB_LOCK.fullmatch(name):
                with store.lock(job[1]):
                    pass
        removed |= _from_results(store, doomed)
        _from_states(store, doomed)
        store.clear_caches()
        removed |= _whole_files(store, doomed)
        for name in drafts:  # any that is still there is a dead writer's
            store.folder.delete(name)
        store.write_state("forgetting", {})
    return removed


def _from_traffic(store: Store, doomed: Doomed) -> dict[str, int]:
    with catch_up(store).lock:  # no trace may join a session between here and its removal
        items = catch_up(store)
        doomed.widen(items)
        begin(store, doomed)
        keys = pl.Series("trace_key", doomed.trace_keys, pl.Int64)
        for table in (store.spans, store.logs):
            banned.ban(table.refresh(), np.array(doomed.trace_keys, np.int64))
        store.drain()
        removed = {"span": removal.remove_keys(store.spans, keys), "log record": removal.remove_keys(store.logs, keys)}
        if doomed.record_ids:
            removed["log record"] += removal.remove(store.logs, col("record_id").is_in(doomed.record_ids))
        removal.remove(
            items, col("session_key").is_in(doomed.session_keys) | col("trace_key").is_in(keys.implode()), keys
        )
        for table in (store.spans, store.logs, items):
            table.purge()
    for table in tidy.outdated_items(store):
        with table.lock:
            tidy.drop(store, table)
    return removed


def _from_results(store: Store, doomed: Doomed) -> dict[str, int]:
    is_named, is_traced = doomed.is_named(), col("trace_id").is_in(doomed.trace_ids)
    is_item = col("subject").is_in([f"item:{session}" for session in doomed.session_ids])
    is_thumb = (col("source") == records.FEEDBACK) & col("labeller").is_in(doomed.users)
    is_thumb &= finding.may_be_of(doomed.service)
    anywhere = [session for service, session in doomed.names if service is None]
    is_judged = col("subject").str.head(32).is_in(doomed.trace_ids) | is_item | col("session_id").is_in(anywhere)

    def blank(queued: pl.DataFrame) -> pl.DataFrame:
        """A queue counts on its positions, so the item stays as one whose spans are gone."""
        kept = queued.select("queue_id", "position", "weight", "level")
        return records.frame(store.queued, kept.with_columns(subject=pl.format("gone:{}.{}", "queue_id", "position")))

    removed = {
        "score": removal.remove(store.scores, col("session_key").is_in(doomed.session_keys) | is_named),
        "trial record": removal.remove(store.trials, is_named),
        "label": removal.remove(store.labels, is_named | is_traced | is_item | is_thumb),
        "queued item": removal.remove(store.queued, is_named | is_traced, instead=blank),
        "kept verdict": removal.remove(store.judged, is_judged),
    }
    for table in (store.scores, store.trials, store.labels, store.queued, store.judged):
        if table.exists():
            table.purge()
    return removed


def _from_states(store: Store, doomed: Doomed) -> None:
    ids = {*doomed.session_ids, *doomed.trace_ids, *doomed.users}
    labels = set(records.scan(store.labels).select("label_id").collect().to_series())
    cases = finding.cases_of(store, doomed)

    def names_one(value: object) -> bool:
        """As a whole: `chat-12` does not name `chat-1`."""
        if isinstance(value, dict | list):
            return any(map(names_one, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and any(
            re.search(rf"(?<![A-Za-z0-9]){re.escape(one)}(?![A-Za-z0-9])", value) for one in ids if one in value
        )

    def alarm(row: State) -> State:
        return row | {"causes": [], "summary": _REMOVED} if names_one([row.get("causes"), row["summary"]]) else row

    def alert(entry: State) -> State:
        said = entry["alert"]
        title = _REMOVED if names_one(said["title"]) else said["title"]
        return entry | {"alert": said | {"title": title, "text": _REMOVED, "alarms": []}} if names_one(said) else entry

    def change(name: str, lock: str, changed: Callable[[State], State]) -> None:
        with store.lock(lock):
            if (state := store.read_state(name)) and (after := changed(state)) != state:
                store.write_state(name, after)

    def proposals(state: State) -> State:
        """They quote the notes of labels."""
        return state | {"proposed": {k: one for k, one in state["proposed"].items() if labels >= set(one["label_ids"])}}

    change("alarms", "drift", lambda state: state | {"rows": list(map(alarm, state["rows"]))})
    change("alerts", "alerts", lambda state: state | {"open": list(map(alert, state["open"]))})
    change("modes", "modes", proposals)
    change("examples", "examples", lambda s: {k: [i for i in s[k] if ids.isdisjoint([i, i.lower()])] for k in s})
    change("cases", "cases", lambda state: {"made": [made for made in state["made"] if made not in cases]})
    change("refused", "refused", lambda _: {})  # a reason may quote the request


def _whole_files(store: Store, doomed: Doomed) -> dict[str, int]:
    """Those that cannot be searched for one session, or can be made again."""
    damaged = [f"journal/{name}" for name in store.journal.damaged()]
    with store.lock("reports"):
        _remember(store, doomed)
        reports = [entry.name for entry in store.folder.list("reports/")]
        for name in (*reports, *damaged):
            store.folder.delete(name)
    (store.scratch / "demo-report.html").unlink(missing_ok=True)
    return {"drift report": len(reports), "damaged journal segment": len(damaged)}


def _remember(store: Store, doomed: Doomed) -> None:
    """The state `forgotten` has the keys of `sessions` and hashes of `ids`, each with when it was first forgotten."""
    now, ids = time.time(), [*doomed.session_ids, *doomed.trace_ids, *doomed.users]
    new = {"sessions": map(str, doomed.session_keys), "ids": map(_digest, ids)}
    recent = {kind: dict.fromkeys(names, now) | _recent(store, kind) for kind, names in new.items()}
    store.write_state("forgotten", {"at": now, **recent})


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]


def _recent(store: Store, kind: str) -> dict[str, float]:
    known = store.read_state("forgotten").get(kind, {})
    return {name: at for name, at in known.items() if at > time.time() - _LATE_SECONDS}


def was_just_forgotten(store: Store, name: str) -> bool:
    return _digest(name) in _recent(store, "ids")


def begin_with_late_turns(store: Store) -> None:
    """A conversation that goes on repeats what was forgotten in each prompt. Hold the lock `upkeep`."""
    state, recent = store.read_state("forgotten"), {kind: _recent(store, kind) for kind in ("sessions", "ids")}
    if state and state | recent != state:
        store.write_state("forgotten", state | recent)
    if recent["sessions"] and not store.read_state("forgetting"):
        keys = pl.Series("session_key", map(int, recent["sessions"]), pl.Int64)
        if late := related.traces_with(store.items().refresh(), keys)["session_key"].unique().to_list():
            begin(store, Doomed(session_keys=late))
