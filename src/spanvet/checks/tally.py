"""Adds up the current scores of real traffic, at a cost that follows what is new and not the size of the store.

Files never change, so the sums over one file of sessions stand until a file of scores that bears on them comes or goes.
They are kept in the store's scratch folder, and hold only numbers and the names of files and checks.
"""

from __future__ import annotations

import hashlib
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import polars as pl

from spanvet.checks import sums
from spanvet.checks.engine import Selection
from spanvet.checks.pieces import chunks
from spanvet.store import Store, by_session
from spanvet.store.files import LocalFolder
from spanvet.store.table import DataFile, Table

col = pl.col
EXAMPLES = 3
_MOST_KEPT = 64
_APART = ["file", "part"]
_TIMES = {status: f"first_{status}" for status in sums.FAULTS}
_ROWS = pl.Schema(
    {
        **dict.fromkeys(["file", "check_name"], pl.String()),
        "part": pl.Boolean(),
        **dict.fromkeys([*sums.STATUSES, "unweighted", "sessions"], pl.Int64()),
        **dict.fromkeys(["passed", "decided", "squares", "pp", "pd", "dd"], pl.Float64()),
        **dict.fromkeys(_TIMES.values(), pl.List(pl.Int64)),
        "sources": pl.List(pl.String),  # the files of scores
    }
)


def current(scores: Table, sessions: pl.DataFrame, versions: Sequence[tuple[str, str]]) -> pl.LazyFrame:
    """The verdicts of these checks' versions on sessions as they now are, outside runs, each with its `source` file."""
    files = by_session.holding(scores, "session_key", sessions["session_key"])
    wanted = pl.LazyFrame(versions, {"check_name": pl.String, "check_version": pl.String}, orient="row")
    return (
        by_session.scan_paths(*[file.path for file in files] or [scores.empty_file], path_as="source")
        .filter(col("run_id").is_null(), col("status").is_not_null())
        .join(sessions.lazy(), on=["session_key", "fingerprint"])
        .join(wanted, on=["check_name", "check_version"], how="semi")
    )


@dataclass(frozen=True)
class Tally:
    """Of the sessions that a selection picks. An expression on session items may stand for it, but nothing is kept.

    `part` sorts the sessions in two. With `by_worst`, they are also counted by their worst verdict.
    """

    store: Store
    items: Table
    versions: Mapping[str, str]  # by the check's name
    among: Selection | pl.Expr
    part: pl.Expr | None = None
    by_worst: bool = False

    def of_checks(self, *, part: bool | None = None) -> pl.DataFrame:
        """As `sums.over_units` gives them."""
        rows = self._rows.filter(col("check_name").is_not_null(), part is None or col("part") == part)
        return rows.drop(*_APART, *_TIMES.values(), "sessions", "sources").group_by("check_name").sum()

    def of_sessions(self) -> dict[str, float]:
        """The number of `sessions` and, with `by_worst`, the totals of `sums.worst_verdicts`."""
        rows = self._rows.filter(col("check_name").is_null())
        return rows.select(col("sessions", *sums.STATUSES, "passed", "decided").sum()).row(0, named=True)

    def first_faults(self) -> pl.LazyFrame:
        """Scores that include each check's earliest of each status that is a fault."""
        times = self._rows.unpivot(list(_TIMES.values()), index=["file", "check_name"]).explode("value")
        first = times.filter(col("value").rank("min").over("check_name", "variable") <= EXAMPLES)
        names = set(first["file"])
        is_wanted = col("start_ns").is_in(first["value"].implode()) & col("status").is_in(sums.FAULTS)
        parts = list(chunks([file for file in self.items.files if file.name in names], with_text=False)) or [[]]
        return pl.concat(self._scores(self._sessions(files)).filter(is_wanted) for files in parts)

    @cached_property
    def _rows(self) -> pl.DataFrame:
        """For each file and part, a row for each check and one with no check. A window's ends are not kept."""
        self.store.scores.refresh()
        if not isinstance(self.among, Selection):
            return self._added_up(self.items.files)
        files = list(filter(self.among.overlaps, self.items.files))
        whole = {file.name for file in files if self.among.covers(file)}
        kept, is_outdated = self._kept()
        known = set(kept["file"].unique()) & whole
        missing = [file for file in files if file.name not in known]
        fresh = self._added_up(missing)
        if is_outdated or whole - known:
            self._keep(pl.concat([kept, fresh.filter(col("file").is_in(whole))]))
        return pl.concat([kept.filter(col("file").is_in(whole)), fresh])

    def _sessions(self, files: Sequence[DataFile]) -> pl.DataFrame:
        where = self.among.in_window() if isinstance(self.among, Selection) else self.among
        items = by_session.scan_paths(*[file.path for file in files] or [self.items.empty_file], path_as="file")
        part = pl.lit(True) if self.part is None else self.part
        sessions = items.filter(col("item") == "session", where)
        return sessions.select("session_key", "fingerprint", file=_name(col("file")), part=part).collect()

    def _scores(self, sessions: pl.DataFrame) -> pl.LazyFrame:
        return current(self.store.scores, sessions, list(self.versions.items())).filter(col("case_id").is_null())

    def _added_up(self, files: Sequence[DataFile]) -> pl.DataFrame:
        return pl.concat([_ROWS.to_frame(), *map(self._of_chunk, chunks(files, with_text=False))], how="diagonal")

    def _of_chunk(self, files: Sequence[DataFile]) -> pl.DataFrame:
        sessions = self._sessions(files)
        read = [*_APART, "source", "check_name", "case_id", "session_key", "start_ns", "status", "weight"]
        scores = self._scores(sessions).select(read).collect().lazy()
        times = {
            name: col("start_ns").filter(col("status") == status).bottom_k(EXAMPLES) for status, name in _TIMES.items()
        }
        units, first, worst, sources = pl.collect_all(
            [
                sums.by_unit(scores, by_case=False, apart=_APART),
                scores.filter(col("status").is_in(sums.FAULTS)).group_by(*_APART, "check_name").agg(**times),
                sums.worst_verdicts(scores if self.by_worst else scores.clear(), _APART).group_by(_APART).sum(),
                scores.select("file", "source").unique().group_by("file").agg(sources=_name(col("source"))),
            ]
        )
        every = pl.DataFrame({"file": [file.name for file in files]})
        wholes = (
            every.join(sessions.group_by(_APART).agg(sessions=pl.len().cast(pl.Int64)), on="file", how="left")
            .join(worst, on=_APART, how="left")
            .join(sources, on="file", how="left")
        )
        of_checks = sums.over_units(units, _APART).join(first, on=[*_APART, "check_name"], how="left")
        return pl.concat([of_checks, wholes], how="diagonal")

    @cached_property
    def _folder(self) -> LocalFolder:
        return LocalFolder(self.store.scratch / "tallies")

    @cached_property
    def _file(self) -> str:
        """Named after all that decides the sums, the code included. A window only chooses among them."""
        assert isinstance(self.among, Selection)
        among = replace(self.among, since_ns=None, until_ns=None, share=1.0)
        part = None if self.part is None else self.part.meta.serialize(format="json")
        described = repr([self.items.folder.name, sorted(self.versions.items()), among, part, self.by_worst])
        code = b"".join(Path(file).read_bytes() for file in (__file__, sums.__file__))
        return f"{hashlib.sha256(described.encode() + code).hexdigest()[:24]}.arrow"

    def _kept(self) -> tuple[pl.DataFrame, bool]:
        """The kept rows that still stand, and whether the files of scores have changed since."""
        try:
            kept = pl.read_ipc(self._folder.read(self._file))
        except (OSError, pl.exceptions.PolarsError):
            return _ROWS.to_frame(), False
        scores, seen = self.store.scores, set(kept["sources"][-1])
        gone = seen - {file.name for file in scores.files}
        new = [file for file in scores.files if file.name not in seen]
        standing = {file.name for file in self.items.files}
        standing -= set(kept.select("file", "sources").explode("sources").filter(col("sources").is_in(gone))["file"])
        for files in chunks(new, with_text=False):
            keys = by_session.scan(scores, files).select("session_key").collect().to_series()
            standing -= {file.name for file in by_session.holding(self.items, "session_key", keys)}
        return kept.filter(col("file").is_in(standing)), bool(gone or new)

    def _keep(self, rows: pl.DataFrame) -> None:
        """A last row lists all files of scores that there were."""
        seen = pl.DataFrame([{"sources": [file.name for file in self.store.scores.files]}], _ROWS)
        pl.concat([rows, seen], rechunk=True).write_ipc(data := io.BytesIO(), compression="lz4")
        with suppress(OSError):  # a full disk, or a store that is read-only here
            self._folder.write(self._file, data.getvalue())
            for entry in sorted(self._folder.list(), key=lambda entry: entry.modified)[:-_MOST_KEPT]:
                self._folder.delete(entry.name)


def _name(path: pl.Expr) -> pl.Expr:
    return path.str.split("/").list.last()
