import json
from pathlib import Path

import pytest

import spanvet
from ingest.kit import logs
from spanvet import config
from spanvet.labels import records
from spanvet.store import Store
from spanvet.upkeep import unattended_round
from spanvet.web.selection import Filter
from spanvet.web.snapshot import Reader
from support import START_NS, Call, cli, load, request, sql, turn
from upkeep.kit import LOOKUP, give_thumb, load_logs, pass_days, sessions

DAY_MS = 86_400_000


def configure(**settings):
    Path("spanvet.yaml").write_text(json.dumps({"checks": [LOOKUP], **settings}))


def test_whole_sessions_go_by_when_they_arrived_whatever_their_times(anywhere, monkeypatch):
    in_1970, traced = turn("1970", at=-START_NS // 10**6), turn("resumed")
    for one in in_1970:
        one.end_time_unix_nano = 0
    load(turn("plain") + traced + in_1970 + turn("2200", at=173 * 365 * DAY_MS))
    load_logs(logs("stray"))
    load_logs(logs("traced", trace_id=traced[0].trace_id, span_id=traced[0].span_id))
    configure()
    spanvet.evaluate()
    give_thumb("plain")
    pass_days(monkeypatch, 20)
    load(turn("resumed", at=900) + turn("imported", at=-400 * DAY_MS))
    pass_days(monkeypatch, 20)
    assert "every session is kept" in cli("upkeep").stdout
    configure(retention="30d")
    assert "would delete 3 sessions and 1 log record with no trace" in cli("upkeep", "--dry-run").stdout
    assert len(sessions()) == 5
    assert json.loads(cli("upkeep", "--format", "json").stdout)["expired"]["sessions"] == 3
    assert sql("SELECT session_id, turns FROM sessions ORDER BY 1") == [("imported", 1), ("resumed", 2)]
    assert sql("SELECT (SELECT count(*) FROM spans), (SELECT count(*) FROM labels), body FROM logs") == [
        (6, 0, '"traced"')
    ]
    assert set(Store().scores.read(Store().scores.refresh().files)["session_id"].to_pylist()) == {"resumed"}
    pass_days(monkeypatch, 11)
    spanvet.run_upkeep()
    assert sql("SELECT count(*) FROM spans") == sql("SELECT count(*) FROM logs") == [(0,)]
    load(turn("new"))
    assert sessions() == ["new"]


def test_what_is_in_use_is_spared_and_left_out_of_drift(monkeypatch):
    load(turn("queued", at=-DAY_MS))
    (people := spanvet.Labels(labeller="ann")).new_queue(size=1)
    load(*(turn(name, at=-DAY_MS) for name in ("labelled", "withdrawn", "named", "made", "example", "plain")))
    load(turn("baseline", at=-9 * DAY_MS))
    people.add("labelled", "fail")
    people.undo(people.add("withdrawn", "fail").label_id)
    Path("cases.csv").write_text("id,session_id\nfirst,named\n")
    configure()
    spanvet.evaluate(cases="cases.csv")
    spanvet.make_case("made")
    pass_days(monkeypatch, 31)
    judge = {"name": "j", "type": "judge", "criteria": "Polite.", "examples": [{"id": "example", "verdict": "pass"}]}
    drift = {"baseline": {"since": "2026-12-22", "until": "2026-12-25"}}
    configure(retention="30d", checks=[judge], judge={"model": "m", "base_url": "http://127.0.0.1:1"}, drift=drift)
    assert spanvet.run_upkeep().expired.spared == {
        "queued for labelling": 1,
        "labelled": 1,
        "used as a case": 2,
        "a judge's example": 1,
        "in the drift baseline": 1,
    }
    assert sessions() == ["baseline", "example", "labelled", "made", "named", "queued"]
    assert spanvet.drift(score=False).sessions == 1


def test_what_was_spared_is_in_no_rate_and_can_still_be_found(monkeypatch):
    def listed(**query):
        return sorted(Filter.of(query).sessions(reader.read(settings))["session_id"])

    load(turn("labelled") + turn("plain"))
    spanvet.Labels(labeller="ann").add("labelled", "fail")
    configure(retention="30d")
    pass_days(monkeypatch, 31)
    load(turn("new", calls=[Call("get_order", {})]))
    assert spanvet.evaluate().checks[0].rate.value == pytest.approx(1 / 3)
    spanvet.run_upkeep()
    assert spanvet.evaluate().checks[0].rate.value == 1
    reader, settings = Reader(Store()), config.Config()
    assert (listed(), listed(label="fail"), listed(traffic="all")) == (["new"], ["labelled"], ["labelled", "new"])


def test_a_thumb_stays_with_its_session_when_another_service_has_one_of_that_id(monkeypatch):
    load(turn("1") + turn("3"), request(turn("2"), service="desk"))
    pass_days(monkeypatch, 31)
    load(request(turn("1") + turn("3"), service="desk"))
    for session, service in [("1", "shop"), ("1", "desk"), ("2", None), ("3", None)]:
        give_thumb(session, service=service, subject=f"{service} {session}")
    configure(retention="30d")
    assert spanvet.run_upkeep().expired.sessions == 3
    assert sorted(records.scan(Store().labels).collect()["subject"]) == ["None 3", "desk 1"]


def test_the_worker_gives_a_day_of_notice_of_a_new_or_shorter_age(monkeypatch, caplog):
    def after(days, age):
        pass_days(monkeypatch, days)
        unattended_round(Store(), config.Config(retention=age))
        return sessions()

    load(turn("old"))
    assert after(10, "9d") == after(0.9, "9d") == ["old"]
    assert "Retention after 9 days begins in 24 hours. As of now it would delete 1 session." in caplog.text
    assert after(0.2, "90d") == after(0, "8d") == ["old"]
    assert after(1.1, "8d") == []


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"retention": "90m"}, "`m` means minutes"),
        ({"retention": 90}, "Write a number and a unit"),
        ({"retention": "2d", "objectives": [{"check": "lookup", "target": "99%"}]}, "window of the objective"),
    ],
)
def test_an_age_that_cannot_be_meant_is_refused(settings, said):
    Store(create=True)
    configure(**settings)
    refused = cli("upkeep")
    assert refused.exit_code == 2 and said in refused.stderr
