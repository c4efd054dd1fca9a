"""Finds the sessions whose text has some words: in messages, tool calls and their results, errors, or an id."""

from __future__ import annotations

import re
from functools import lru_cache

import polars as pl

from spanvet.errors import SpanvetError
from spanvet.store.by_session import scan_paths
from spanvet.web.snapshot import Snapshot
from spanvet.web.transcript import Text

col = pl.col
MOST_TERMS, MOST_CHARACTERS = 8, 500
_TEXTS = ["input", "output", "error"]
_MOST_EXCERPT_FILES = 6
_BEFORE, _AFTER = 40, 120


def _terms(words: str) -> tuple[str, ...]:
    """Each word, or phrase in quotes, as a pattern. JSON may hold a letter beyond ASCII as an escape."""
    found = [phrase or word for phrase, word in re.findall(r'["“]([^"”]+)["”]|(\S+)', words)]
    if len(found) > MOST_TERMS or len(words) > MOST_CHARACTERS:
        raise SpanvetError(
            f"A search has at most {MOST_TERMS} words and {MOST_CHARACTERS} characters. Words in quotes count as one."
        )
    patterns = (r"\s+".join("".join(map(_letter, word)) for word in term.split()) for term in found if term.strip())
    return tuple(f"(?i){pattern}" for pattern in patterns)


def _letter(letter: str) -> str:
    if letter.isascii():
        return letter if letter.isalnum() else rf"\x{ord(letter):02x}"
    spelt = (form.encode("utf-16-be", "replace").hex(" ", 2).split() for form in {letter.lower(), letter.upper()})
    escapes = sorted("".join(rf"\\u{unit}" for unit in units) for units in spelt)
    return f"(?:{'|'.join([letter, *escapes])})"


@lru_cache(16)
def _found_so_far(terms: tuple[str, ...]) -> dict[str, pl.Series]:
    """By file, the keys of its sessions that have the terms. While spans arrive, only new files are searched."""
    return {}


def _search(paths: list[str], terms: tuple[str, ...]) -> dict[str, pl.Series]:
    names = pl.when(col("item") == "session").then("session_id").when(col("item") == "trace").then("trace_id")
    texts = [*map(col, _TEXTS), names.when(col("kind") == "tool").then("name")]
    hits = {
        str(place): pl.any_horizontal(text.str.contains(term) for text in texts) for place, term in enumerate(terms)
    }
    items = scan_paths(*paths, path_as="path")
    rows = items.select("session_key", "path", "hidden", **hits).filter(pl.any_horizontal(*hits), ~col("hidden"))
    sessions = rows.group_by("session_key").agg(col("path").first(), col(*hits).any()).filter(*hits)
    found = sessions.collect(engine="streaming")
    by_path = {path: part["session_key"] for (path,), part in found.partition_by("path", as_dict=True).items()}
    return {path: by_path.get(path, found["session_key"].clear()) for path in paths}


def sessions_with(data: Snapshot, words: str) -> pl.Series:
    """The keys of those that have every term, in any letter case."""
    if not (terms := _terms(words)):
        return data.sessions["session_key"]
    paths, kept = list(map(str, data.item_files)), _found_so_far(terms)
    found = dict(kept)
    if new := [path for path in paths if path not in found]:
        found |= _search(new, terms)
        kept.clear()
        kept.update({path: found[path] for path in paths})
    return pl.concat(found[path] for path in paths)


def excerpts(data: Snapshot, sessions: pl.DataFrame, words: str) -> dict[int, Text]:
    """By key: the text around the first term. There are none for sessions that lie all over the store."""
    files = sessions["file"].unique().to_list()
    if not (terms := _terms(words)) or not 0 < len(files) <= _MOST_EXCERPT_FILES:
        return {}
    items = scan_paths(*files).filter(~col("hidden"))
    texts = items.filter(col("session_key").is_in(sessions["session_key"].implode())).select(
        "session_key", text=pl.coalesce(pl.when(col(name).str.contains(terms[0])).then(name) for name in _TEXTS)
    )
    found = {}
    for key, text in texts.drop_nulls().unique("session_key", keep="first").collect().rows():
        if hit := re.search(terms[0], text):
            before = text[max(0, hit.start() - _BEFORE) : hit.start()]
            before = f"…{before}" if hit.start() > _BEFORE else before
            excerpt = before + text[hit.start() : hit.end() + _AFTER]
            found[key] = Text(excerpt, [one.span() for term in terms for one in re.finditer(term, excerpt)])
    return found
