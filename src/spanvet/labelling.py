"""The Python interface to labels. The commands call it too."""

from __future__ import annotations

import getpass
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from spanvet.api import PathLike, without_demo
from spanvet.checks import engine
from spanvet.checks.judges import judges_in
from spanvet.checks.judges.rubric import least_cap
from spanvet.config import Config, load
from spanvet.documents import read_text
from spanvet.endpoints import EndpointError
from spanvet.errors import SpanvetError
from spanvet.labels import (
    calibration,
    correction,
    drawing,
    judging,
    modes,
    records,
    sample,
    sheets,
    subjects,
    tables,
    verdicts,
)
from spanvet.labels.modes import Analysis, Proposal
from spanvet.labels.queue import Queue
from spanvet.labels.records import FEEDBACK, OVERALL, Label
from spanvet.models import CapReachedError, Chat, Meter
from spanvet.runs import drafts
from spanvet.runs.dataset_files import read_dataset
from spanvet.runs.rows import SUFFIXES, as_sheet
from spanvet.sampling import parse_share
from spanvet.sessions import catch_up
from spanvet.store import Store
from spanvet.store.banned import holding_off_forget
from spanvet.store.removal import outlived
from spanvet.wording import some

if TYPE_CHECKING:
    from spanvet.checks import Check
    from spanvet.store.table import Table

col = pl.col


class Labels:
    """A store's labels, as one person works with them. Threads need one each.

    `labeller` is by default SPANVET_LABELLER, or the name under which you are logged in. With `as_published`, no
    call waits for new spans to be made into sessions.
    """

    def __init__(
        self,
        store: PathLike | None = None,
        *,
        config: PathLike | Config | None = None,
        labeller: str | None = None,
        as_published: bool = False,
    ) -> None:
        self._path, self._given_config, self._as_published = store, config, as_published
        self.labeller = records.text_of("labeller's name", labeller or os.environ.get("SPANVET_LABELLER")) or _login()

    def add(
        self,
        session_or_trace_id: str,
        verdict: str | bool | None = None,
        *,
        check: str = OVERALL,
        note: str | None = None,
        modes: str | Iterable[str] | None = None,
        service: str | None = None,
        turn: int | None = None,
        step: int | None = None,
        span_id: str | None = None,
    ) -> Label:
        """Labels a session, a turn or a step. What is not given stays as in this person's earlier label on it."""
        check, items = records.check_of(check), self._items()
        found = subjects.Finder(items, [session_or_trace_id]).find(
            session_or_trace_id, service, self._level(check), turn=turn, step=step, span_id=span_id
        )
        earlier = records.standing(self._store, col("subject") == found["subject"])
        earlier = earlier.filter(check_name=check, labeller=self.labeller).select("verdict", "note", "modes")
        said = earlier.row(-1, named=True) if len(earlier) else {}
        said |= {} if verdict is None else {"verdict": records.verdict_of(verdict)}
        said |= {} if note is None else {"note": records.text_of("note", note, records.MAX_NOTE)}
        said |= {} if modes is None else {"modes": records.modes_of(modes)}
        if not any(said.values()):
            raise SpanvetError("A label needs a verdict, a note or a failure mode.")
        row = found | said | {"check_name": check, "labeller": self.labeller, "source": "direct"}
        (label,) = records.write(self._store, [row])
        verdicts.keep_scores(self._store, items, records.frame(self._store.labels, [row]))
        return label

    def undo(self, label_id: str) -> Label:
        """Withdraws a label, so that its labeller's earlier one stands again. Both stay in the history."""
        return records.undo(self._store, label_id, self.labeller)

    def current(
        self, session_or_trace_id: str | None = None, *, check: str | None = None, service: str | None = None
    ) -> list[Label]:
        """Each person's standing labels and users' thumbs, oldest first: all, or those in one session."""
        items = self._items()
        rows = records.latest(
            records.standing(self._store, pl.lit(True) if check is None else col("check_name") == check)
        )
        if session_or_trace_id is not None:
            home = subjects.Finder(items, [session_or_trace_id]).find(session_or_trace_id, service, "session")
            traces = subjects.of_sessions(items, pl.Series([home["session_key"]])).select("trace_id").collect()
            is_named = (col("session_id") == home["session_id"]) & (
                col("service").fill_null(home["service"]) == home["service"]
            )
            is_inside = col("trace_id").is_in(traces["trace_id"].implode())
            rows = rows.filter(pl.when(col("trace_id").is_null()).then(is_named).otherwise(is_inside))
        return [Label.of(row) for row in subjects.followed(items, rows).iter_rows(named=True)]

    def queues(self) -> list[Queue]:
        """Oldest first."""
        self._items()
        return [Queue(self._store, plan, self.labeller) for plan in drawing.plans(self._store).values()]

    def queue(self, name: str) -> Queue:
        known = {queue.name: queue for queue in self.queues()}
        if name not in known:
            raise SpanvetError(f"There is no queue {name!r}. The queues are: {', '.join(known) or 'none yet'}.")
        return known[name]

    def new_queue(
        self,
        check: str = OVERALL,
        kind: str = "random",
        size: int = 100,
        *,
        name: str | None = None,
        level: str | None = None,
        labellers: int = 1,
        service: str | None = None,
        since: str | datetime | None = None,
        until: str | datetime | None = None,
        seed: int | None = None,
    ) -> Queue:
        """Draws a `random` sample, `failures` or `disagreements`. Only the first kind feeds estimates.

        `level` is by default the check's. `labellers` is how many people are asked about each item.
        """
        check, items = records.check_of(check), self._items()
        for what, given, choices in (("kind", kind, drawing.KINDS), ("level", level or "step", subjects.LEVELS)):
            if given not in choices:
                raise SpanvetError(f"{given!r} is no {what} of queue. Choose from {', '.join(choices)}.")
        if not 1 <= size <= drawing.MAX_SIZE or labellers < 1:
            raise SpanvetError(f"A queue has 1 to {drawing.MAX_SIZE:,} items, each for one labeller or more.")
        known = self._checks.get(check)
        if known and level not in (None, known.level):
            raise SpanvetError(f"The check {check} works at the level {known.level}, so its labels must too.")
        stored = {OVERALL: None} if known or check == OVERALL else verdicts.checks_in(self._store)
        if not known and check not in stored:
            names = dict.fromkeys([OVERALL, *self._checks, *stored])
            raise SpanvetError(
                f"There is no check {check!r}. Add it to the config, or choose from: {some(list(names), 20)}."
            )
        level = known.level if known else level or stored[check] or "session"
        selection = without_demo(engine.Selection.between(since, until, service=service), items)
        among = drawing.candidates(items, level, selection)
        plan = drawing.Plan(records.text_of("queue's name", name) or "", check, kind, level, size, labellers)
        return Queue(
            self._store,
            drawing.draw(self._store, items, plan, known.version if known else None, among, seed),
            self.labeller,
        )

    def question(self, check: str) -> list[str]:
        """What a labeller should know of a check: its description, and a judge's criteria."""
        if (known := self._checks.get(check)) is None:
            return []
        criteria = [text for judge in judges_in([known]) for _, text in judge.named_criteria()]
        return [known.description, *criteria] if known.description else criteria

    def import_sheet(self, file: PathLike, **options: Any) -> sheets.ImportedLabels:
        """Reads labels, and any verdicts of an outside judge. `options` are the fields of `sheets.Reading`."""
        self._store = Store(self._path, create=True)
        levels = {name: check.level for name, check in self._checks.items()}
        reading = sheets.Reading(**options)
        return sheets.import_sheet(self._store, self._items(), Path(file), reading, levels, self.labeller)

    def export(self, file: PathLike, *, check: str | None = None, queue: str | None = None) -> int:
        """Writes the standing labels to a new .csv, .tsv or .xlsx file, and returns how many rows it has.

        With `queue`, it writes that queue's open items, to be filled in and imported. Thumbs need `check="feedback"`.
        """
        path = Path(file)
        if path.suffix.lower() not in SUFFIXES or path.exists():
            raise SpanvetError(f"Name a new file that ends in {', '.join(SUFFIXES)}, not {path}.")
        if queue is not None:
            table = tables.of_items(queue, self.queue(queue).open_items())
        else:
            table = tables.of_labels([one for one in self.current(check=check) if check or one.source != FEEDBACK])
        path.write_bytes(as_sheet(table, path.suffix, "labels", wide=("transcript", "note")))
        return len(table) - 1

    def modes(self, check: str | None = None) -> Analysis:
        """Counts by failure mode, the saturation curve, and the proposals that wait."""
        return modes.analyse(self._store, self._items(), check)

    def propose_modes(self, check: str | None = None) -> list[Proposal]:
        """Sends the notes that have no mode to the config's `judge`. What it proposes counts only once accepted."""
        with self._chat() as chat:
            return modes.propose(self._store, self._items(), chat, check)

    def accept_modes(self, *names: str) -> None:
        modes.decide(self._store, names, self.labeller, accept=True)

    def reject_modes(self, *names: str) -> None:
        modes.decide(self._store, names, self.labeller, accept=False)

    def merge_modes(self, old: str, new: str) -> None:
        """Counts one mode as another, which may be a new name."""
        modes.merge(self._store, self._items(), old, new)

    def draft_gold(
        self, dataset: PathLike, to: PathLike, sources: Iterable[PathLike] = ()
    ) -> tuple[list[drafts.Draft], dict[str, str]]:
        """Has the config's `judge` draft the gold answers that a dataset lacks, into the new file `to`.

        `sources` are text files with the facts. It returns the drafts and, by id, why the other cases got none.
        """
        self._store = Store(self._path, create=True)
        drafts.refuse_unless_free(Path(to))
        cases, texts = read_dataset(dataset).cases, [read_text(Path(source)) for source in sources]
        with self._chat() as chat:
            drafted, left = drafts.gold_answers(chat, cases, texts)
        drafts.write(Path(to), drafted)
        return drafted, left

    def draft_cases(self, mode: str, to: PathLike, count: int = 10) -> list[drafts.Draft]:
        """Has the config's `judge` draft cases that invite a failure mode, into the new file `to`."""
        drafts.refuse_unless_free(Path(to))
        if not 1 <= count <= drafts.MOST_CASES:
            raise SpanvetError(f"Ask for 1 to {drafts.MOST_CASES} cases at a time.")
        mode = records.mode_of(mode)
        seen = modes.shown_by(self._store, self._items(), mode)
        with self._chat() as chat:
            drafted = drafts.new_cases(chat, mode, seen, count)
        drafts.write(Path(to), drafted)
        return drafted

    def labelled_checks(self) -> list[str]:
        """The names of the checks on which people have given a verdict."""
        return records.standing(self._store).filter(records.IS_DECIDED)["check_name"].unique().sort().to_list()

    def calibrate(
        self,
        check: str | Check,
        *,
        versions: Sequence[str] = (),
        by: str | None = None,
        width: str | float = correction.WIDTH,
        judge: bool = True,
        service: str | None = None,
        since: str | datetime | None = None,
        until: str | datetime | None = None,
    ) -> calibration.Calibration:
        """How each version of a check agrees with people, and its corrected pass rate.

        Unless `judge` is false, the current version is first run on the labelled items that it has not seen. `check`
        may be an edited check, with the name of a labelled one. `by` names a column of imported labels, or `service`.
        `width` is the wanted width of the corrected rate's interval. `service`, `since` and `until` pick its traffic.
        """
        items = self._items()
        known = self._checks.get(check) if isinstance(check, str) else self._config.supplied(check)
        name = check if isinstance(check, str) else check.name
        if name not in (labelled := self.labelled_checks()):
            others = f"These have some: {', '.join(labelled)}" if labelled else "Start with `spanvet label next`"
            raise SpanvetError(f"Nobody has given a verdict for the check {name!r}. {others}.")
        try:
            wanted = parse_share(width)
        except SpanvetError:
            raise SpanvetError(f"{width!r} is no width of an interval. Write one such as 10%.") from None
        selection = engine.Selection.between(since, until, service=service, outlived=outlived(self._store))
        selection = without_demo(selection, items)
        if known:
            correction.keep_up(self._store, items, [known])
            if judge and self._store.writable:
                judging.judge_missing(
                    self._store, items, known, records.standing(self._store, col("check_name") == name)
                )
        request = calibration.Request(name, known.version if known else None, versions, by, wanted, selection)
        return calibration.calibrate(self._store, items, request)

    @contextmanager
    def _chat(self) -> Iterator[Chat]:
        if (model := self._config.judge) is None:
            raise SpanvetError("This needs a model. Name one in the config, such as\n  judge: {model: gpt-5-mini}")
        meter = Meter(self._config.model_dump(include={"prices"})["prices"], least_cap([model]))
        try:
            with holding_off_forget(self._store, "notes"), Chat(model, meter, self._store.cache) as chat:
                yield chat
        except EndpointError as error:
            raise SpanvetError(f"No answer from {model.model}: {error}.") from None
        except CapReachedError:
            raise SpanvetError(
                "The judge's spending cap was reached. What was paid for is kept: repeat to go on."
            ) from None

    @cached_property
    def _store(self) -> Store:
        return Store(self._path)

    @cached_property
    def _config(self) -> Config:
        given = self._given_config
        return given if isinstance(given, Config) else load(given, self._store)

    @property
    def _checks(self) -> dict[str, Check]:
        return {check.name: check for check in self._config.checks}

    def _items(self) -> Table:
        checks = self._config.checks  # loading it tells the store how spans are read
        items = self._store.items().refresh() if self._as_published else catch_up(self._store)
        if self._store.writable:
            sample.note_examples(self._store, checks)
        return items

    def _level(self, check: str) -> str | None:
        return self._checks[check].level if check in self._checks else None


def _login() -> str:
    with suppress(OSError, KeyError):  # a container's user may have no name
        return getpass.getuser()
    return "unnamed"
