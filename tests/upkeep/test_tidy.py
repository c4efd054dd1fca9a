import json
import os
import time
from pathlib import Path

import psutil
import pytest

import spanvet
from ingest.kit import post, serving
from monitor.outside import eventually
from spanvet.store import Store, table
from support import load, request, sql, turn
from upkeep.kit import LOOKUP, pass_days, sessions


def data_files(one):
    return [name for name in one.folder.children() if name[0].isdigit()]


def test_every_table_is_merged_and_readers_keep_their_files_for_the_grace_period(anywhere, monkeypatch):
    Path("spanvet.yaml").write_text(json.dumps({"checks": [LOOKUP]}))
    sent, people = [turn(f"s{number}", at=number) for number in range(3)], spanvet.Labels(labeller="ann")
    for number, spans in enumerate(sent):
        load(spans)
        spanvet.evaluate()
        people.add(f"s{number}", "fail", check="lookup")
    query = "FROM sessions JOIN scores USING (session_id) JOIN labels USING (session_id) ORDER BY session_id"
    earlier, store = spanvet.connect(), Store()
    before = earlier.sql(query).pl()
    used = [one for one in store.tables() if one.refresh().files]
    assert {one.kind for one in used if len(one.files) == 3} == {"spans", "items", "scores", "labels", "judged"}
    assert spanvet.run_upkeep().files_merged_away == 10
    assert earlier.sql(query).pl().equals(before) and len(before) == 3

    monkeypatch.setattr(table, "GRACE_HOURS", 0)
    time.sleep(1.1 if isinstance(store.path, str) else 0.01)
    spanvet.run_upkeep()
    assert [len(data_files(one)) for one in used] == [1] * 5
    assert spanvet.connect().sql(query).pl().equals(before)
    assert load(*sent).spans == spanvet.evaluate().sessions_scored == 0


def test_a_store_with_no_receiver_is_tidied_by_its_readers(monkeypatch):
    for number in range(8):
        load(turn(f"s{number}"))
    sessions()
    store = Store()
    outdated = store.items()
    Path("spanvet.yaml").write_text("attributes: {session: app.chat}")
    sessions()
    draft = Path(f".spanvet/tables/spans/.1.parquet.{'0' * 32}")
    draft.touch()
    with store.lock("run-1"), store.lock("run-2"):
        pass
    assert len(store.spans.refresh().files) == 8 and outdated.exists()
    pass_days(monkeypatch, 0.1)
    with store.lock("run-2"):
        assert len(sessions()) == 8
    assert len(store.spans.refresh().files) == 1
    assert not outdated.folder.address.exists() and not draft.exists()
    assert [path.name for path in Path(".spanvet").glob("run-*")] == ["run-2.lock"]
    Path("spanvet.yaml").write_text("")
    assert len(sessions()) == 8


def test_old_commits_are_deleted_and_the_table_goes_on():
    spans = Store(create=True).spans.refresh()
    for number in range(22):
        spans.commit([], progress={"test": number})
    for path in (log := spans.folder.address / "_delta_log").iterdir():
        os.utime(path, (0, 0))
    spanvet.run_upkeep()
    assert len(list(log.glob("*.json"))) < 5
    load(turn("s"))
    assert sessions() == ["s"] and spans.refresh().progress("test") == 21


@pytest.mark.slow
def test_one_of_two_receivers_runs_the_worker_and_the_other_takes_over(anywhere):
    Path("spanvet.yaml").write_text(json.dumps({"checks": [LOOKUP], "idle": "1s"}))

    def is_scored(session):
        return (session,) in sql("SELECT session_id FROM scores")

    def workers(server):
        return [child for child in psutil.Process(server.pid).children() if "spanvet.worker" in child.cmdline()]

    with serving() as first:
        post(first.http_port, request(turn("a")))
        eventually(lambda: is_scored("a"))
        with serving() as second:
            post(second.http_port, request(turn("b")))
            eventually(lambda: is_scored("b"))
            (worker,) = workers(first)
            assert not workers(second)
            first.kill()
            worker.kill()
            post(second.http_port, request(turn("c")))
            eventually(lambda: is_scored("c"))
            assert workers(second)
