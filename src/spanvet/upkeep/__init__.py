"""Compaction, retention, forgetting and backups. One runs at a time, under the lock `upkeep`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from spanvet import config as configs
from spanvet.api.stores import PathLike, Progress, open_store
from spanvet.errors import SpanvetError
from spanvet.sessions import catch_up
from spanvet.store import Store, copying
from spanvet.store.files import folder_at
from spanvet.store.tidy import if_free, tidy
from spanvet.upkeep import erasing, finding, related, retention
from spanvet.upkeep.retention import Expired

__all__ = ["Backup", "Forgotten", "Upkept", "backup", "finish_forgetting", "forget", "run_upkeep", "unattended_round"]


@dataclass
class Upkept:
    dry_run: bool
    expired: Expired | None  # None without a retention
    files_merged_away: int = 0


@dataclass
class Forgotten:
    dry_run: bool
    sessions: list[dict[str, str]]  # each with its `service` and `session_id`
    removed: dict[str, int] = field(default_factory=dict)
    out_of_reach: list[str] = field(default_factory=list)  # where copies may remain


@dataclass
class Backup:
    path: str
    files: int = 0
    bytes: int = 0


def _writable(store: Store) -> Store:
    if not store.writable:
        raise SpanvetError(f"The store {store.path} is read-only here, and this needs to take its locks.")
    return store


def run_upkeep(store: PathLike | None = None, *, config: PathLike | None = None, dry_run: bool = False) -> Upkept:
    """Applies the config's `retention`, merges small files, and deletes those that were replaced over an hour ago.

    With `dry_run` it only counts what retention would delete.
    """
    opened = _writable(Store(store))
    settings = configs.load(config, opened)
    with opened.lock("upkeep"):
        catch_up(opened)
        age = settings.retention
        done = Upkept(dry_run, retention.apply(opened, settings, age, dry_run=dry_run) if age else None)
        if not dry_run:
            erasing.begin_with_late_turns(opened)
            erasing.finish(opened)
            done.files_merged_away = tidy(opened, thorough=True)
    return done


def unattended_round(store: Store, config: configs.Config) -> None:
    """The worker's upkeep. Late turns of a forgotten session end this worker, and the next removes them."""
    with if_free(store.lock("upkeep")) as is_ours:
        if is_ours:
            tidy(store)
            retention.apply_after_notice(store, config)
            erasing.begin_with_late_turns(store)


def finish_forgetting(store: Store) -> None:
    """Waits for a `forget` that is under way, or finishes one that was cut short."""
    if store.read_state("forgetting"):
        with store.lock("upkeep"):
            erasing.finish(store)


def forget(
    sessions: str | Sequence[str] = (),
    store: PathLike | None = None,
    *,
    users: str | Sequence[str] = (),
    user_attributes: str | Sequence[str] = (),
    service: str | None = None,
    config: PathLike | None = None,
    dry_run: bool = False,
) -> Forgotten:
    """Removes sessions, or all sessions of some users, from every file of the store. It cannot be undone.

    `user_attributes` replace the usual attributes that hold a user's id. If any id is unknown, nothing is removed.
    """
    sessions, users, user_attributes = (
        [given] if isinstance(given, str) else given for given in (sessions, users, user_attributes)
    )
    if not (sessions or users) or not all(one.strip() for one in (*sessions, *users)):
        raise SpanvetError("Name what to forget: the ids of sessions, or a user with --user. No id may be empty.")
    for given in (*sessions, *users, *user_attributes, service or ""):
        if given.encode(errors="replace").decode() != given:
            raise SpanvetError(f"{given!r} is not UTF-8, so nothing in the store has that name.")
    opened = _writable(open_store(store, config))
    with opened.lock("upkeep"):
        if not dry_run:
            erasing.finish(opened)
        doomed = _doomed(opened, sessions, users, user_attributes, service)
        stored = related.traces_with(opened.items(), pl.Series("session_key", doomed.session_keys, pl.Int64))
        names = stored.filter(~pl.col("is_echo")).select("service", "session_id").unique().sort(pl.all())
        done = Forgotten(dry_run, names.to_dicts(), out_of_reach=_out_of_reach(opened, doomed))
        if not dry_run:
            erasing.begin(opened, doomed)
            done.removed = erasing.finish(opened)
    return done


def _doomed(
    store: Store, sessions: Sequence[str], users: Sequence[str], attributes: Sequence[str], service: str | None
) -> finding.Doomed:
    items, doomed = catch_up(store), finding.Doomed()
    unknown = {
        "session or trace": finding.add_sessions(store, items, doomed, sessions, service) if sessions else [],
        "user": finding.add_users(store, doomed, users, attributes, service) if users else [],
    }
    for kind, ids in unknown.items():
        if ids := [one for one in ids if not erasing.was_just_forgotten(store, one)]:
            hint = " If an attribute of your own holds it, name that with --user-attribute." * (kind == "user")
            raise SpanvetError(
                f"No {kind}{f' of {service}' if service else ''} has the id {ids[0]!r}, so nothing was removed.{hint}"
            )
    doomed.widen(items := catch_up(store))
    finding.add_logged(store, items, doomed)
    finding.add_replays(store, items, doomed)
    return doomed


def _out_of_reach(store: Store, doomed: finding.Doomed) -> list[str]:
    files = sorted({file for *_, file in finding.cases_of(store, doomed) if file})
    places = [f"the case file {file}" for file in files]
    places += ["backups, imported files, and the results, reports, labels and cases that were written to other files"]
    places += ["the backends that scores were exported to"] * bool(store.read_state("exported"))
    places += ["alerts that were sent"] * bool(store.read_state("alerts"))
    places += ["the providers of any judge or embedding model that read it"]
    if isinstance(store.path, str):
        places += ["old versions of objects, if the bucket keeps them"]
        places += ["the judges' cache on each other machine, until spanvet next runs a check there"]
    return places


def backup(to: PathLike, store: PathLike | None = None, *, progress: Progress | None = None) -> Backup:
    """Copies the store to a new folder, with all that was acknowledged before the call. The copy is a store."""
    opened, folder = _writable(Store(store)), folder_at(to)
    done = Backup(str(folder.address))
    with opened.lock("upkeep"):
        erasing.finish(opened)
        try:
            for size, left in copying.copy(opened, folder):
                done.files, done.bytes = done.files + 1, done.bytes + size
                if progress:
                    progress(done.files, done.files + left)
        except OSError as error:
            raise SpanvetError(f"Cannot copy the store to {done.path}: {error.strerror}. That is no backup.") from error
    return done
