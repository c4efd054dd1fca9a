"""A report as a spreadsheet, with a row for each trial."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path
from typing import Any

from spanvet.cells import inert
from spanvet.errors import SpanvetError
from spanvet.runs.results import Report
from spanvet.spreadsheets import read_sheet
from spanvet.times import iso

SUFFIXES = (".csv", ".tsv", ".xlsx")
_OWN = ("id", "trial", "verdict", "why", "input", "reply", "gold answer", "tags", "latency ms", "cost usd")
_RUN = ("session id", "run id", "run time", "dataset version")


def refuse_unless_free(path: Path) -> None:
    """Only earlier results are replaced, so that a slip cannot destroy the dataset."""
    if path.suffix.lower() not in SUFFIXES:
        raise SpanvetError(f"{path} should end in .csv, .tsv or .xlsx.")
    if path.exists() and path.stat().st_size and not all(map(read_sheet(path, expected=_RUN).has, _RUN)):
        raise SpanvetError(f"{path} holds something other than results. Name another file.")


def _rows(report: Report) -> list[list[Any]]:
    notes = list(dict.fromkeys(name for case in report.cases for name in case.metadata))
    checks = [check.name for check in report.checks]
    named = [f"note: {name}" if name.lower().replace("_", " ") in (*_OWN, *_RUN) else name for name in notes]
    rows: list[list[Any]] = [[*_OWN, *(f"check: {name}" for name in checks), *named, *_RUN]]
    began = iso(report.start_time) if report.start_time else None
    for case in report.cases:
        for trial in case.trials:
            statuses = {score.check: score.status for score in trial.scores}
            latency = None if trial.latency_ms is None else round(trial.latency_ms, 1)
            row = [case.id, trial.trial, trial.status, "\n".join(trial.faults()), trial.input, trial.output]
            row += ["\n".join(case.gold), ", ".join(case.tags), latency, trial.cost_usd]
            row += [*map(statuses.get, checks), *(_plain(case.metadata.get(name)) for name in notes)]
            rows.append([*row, trial.session_id, report.run_id, began, report.dataset_version])
    return rows


def _plain(value: Any) -> Any:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value if value is None or isinstance(value, int | float) else str(value)


def of_report(report: Report, suffix: str) -> bytes:
    return as_sheet(_rows(report), suffix, "results", wide=("why", "input", "reply", "gold answer"))


def as_sheet(rows: list[list[Any]], suffix: str, title: str, wide: tuple[str, ...]) -> bytes:
    """The first row is the header, and `wide` names the columns with long texts."""
    if suffix.lower() == ".xlsx":
        return _workbook(rows, title, wide)
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if suffix.lower() == ".tsv" else ",", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(inert, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="replace")  # Excel needs the mark


def _workbook(rows: list[list[Any]], title: str, wide: tuple[str, ...]) -> bytes:
    from xlsxwriter import Workbook

    file = io.BytesIO()
    with Workbook(file, {"in_memory": True, "nan_inf_to_errors": True}) as book:
        sheet = book.add_worksheet(title)
        for number, row in enumerate(rows):
            for place, cell in enumerate(row):
                if cell not in (None, ""):
                    (sheet.write_string if isinstance(cell, str) else sheet.write_number)(number, place, cell)
        sheet.set_row(0, None, book.add_format({"bold": True}))
        sheet.set_column(0, 0, 24)
        for place in (rows[0].index(name) for name in wide if name in rows[0]):
            sheet.set_column(place, place, 48)
        sheet.freeze_panes(1, 1)
        sheet.autofilter(0, 0, len(rows) - 1, len(rows[0]) - 1)
    return file.getvalue()
