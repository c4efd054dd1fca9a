"""Searches a store's files, and moves the clock."""

import contextlib
import io
import sqlite3
import time

import pyarrow as pa
import pyarrow.parquet as pq

from spanvet.ingest.decode import decode
from spanvet.ingest.otlp import LOGS
from spanvet.labels import records
from spanvet.store import Store
from spanvet.store.files import LocalFolder
from support import sql

LOOKUP = {"name": "lookup", "type": "tool_called", "tool": "get_order"}
QUOTING = {"name": "quoting", "type": "python", "function": "own.py:quoting"}
OWN = """
import pathlib, time
import spanvet

def quoting(session):
    said = session.traces[0].input
    pathlib.Path("began").touch()
    while pathlib.Path("hold").exists():
        time.sleep(0.05)
    return spanvet.Result(False, reason=f"The user said {said}")
"""


def _unpacked(name, content):
    if content.startswith(b"PAR1"):
        yield pq.read_table(io.BytesIO(content)).to_pylist()
    if content.startswith(b"ARROW1"):
        yield pa.ipc.open_file(content).read_all().to_pylist()
    if content.startswith(b"SQLite"):
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(content)
            yield database.execute("SELECT * FROM entries").fetchall()
    if name.startswith("journal/"):
        for start in (at for at in range(len(content)) if content.startswith(b"\xff" * 4, at)):
            with contextlib.suppress(pa.ArrowException, OSError):
                yield pa.ipc.open_stream(content[start:]).read_all().to_pylist()


def holding(text, store=None):
    """The places, such as `tables/spans` or `alerts.json`, with a file that has the text, raw or decompressed."""
    opened, found = Store(store), set()
    for folder in {opened.folder, LocalFolder(opened.scratch)}:
        for entry in folder.list():
            with contextlib.suppress(FileNotFoundError):
                content = folder.read(entry.name)
                if text.encode() in content or any(text in repr(rows) for rows in _unpacked(entry.name, content)):
                    parts = entry.name.split("/")
                    found.add("/".join(parts[:2]) if parts[0] == "tables" else parts[0])
    return found


def load_logs(sent):
    Store(create=True).journal.append("logs", decode(LOGS, sent.SerializeToString()).rows)


def give_thumb(session, **more):
    thumb = {"source": "feedback", "check_name": "feedback", "subject": session, "session_id": session}
    records.write(Store(), [dict.fromkeys(Store().labels.schema.names) | thumb | more])


def sessions(store=None):
    return [session for (session,) in sql("SELECT session_id FROM sessions ORDER BY 1", store)]


def pass_days(monkeypatch, days):
    now, now_ns = time.time, time.time_ns
    monkeypatch.setattr(time, "time", lambda: now() + days * 86_400)
    monkeypatch.setattr(time, "time_ns", lambda: now_ns() + int(days * 86_400 * 10**9))
