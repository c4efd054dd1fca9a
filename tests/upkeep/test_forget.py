import json
import threading
import time
from datetime import date
from pathlib import Path

import pytest

import spanvet
from ingest.kit import logs, post, serving
from monitor.outside import eventually
from spanvet.ingest.decode import decode
from spanvet.ingest.otlp import TRACES
from spanvet.monitor.alerts import Outbox, alert
from spanvet.store import Store, removal, reports
from spanvet.upkeep import finish_forgetting
from support import Call, cli, key_values, load, request, span, sql, turn
from upkeep.kit import OWN, QUOTING, give_thumb, holding, load_logs, pass_days, sessions

SECRET = "my cat is called Quetzalcoatl"


def configure(**more):
    Path("own.py").write_text(OWN)
    Path("spanvet.yaml").write_text(json.dumps({"checks": [QUOTING], **more}))


def rows_of(spans):
    return decode(TRACES, request(spans).SerializeToString()).rows


def test_no_file_holds_a_forgotten_session(anywhere):
    first = turn("doomed-1", SECRET, calls=[Call("note", {"text": SECRET})])
    load(first + turn("other", "harmless"))
    assert sessions() == ["doomed-1", "other"]
    configure(attributes={"session": "app.chat"})  # the first table of items is now outdated
    load(turn("doomed-1", "and so on", at=900))
    load_logs(logs(SECRET, trace_id=first[0].trace_id, span_id=first[0].span_id))
    load_logs(logs(SECRET, attributes=key_values({"session.id": "doomed-1"})))
    load_logs(logs("of nobody"))
    spanvet.evaluate()
    people, store = spanvet.Labels(labeller="ann"), Store()
    label = people.add("doomed-1", "fail", check="quoting", note=SECRET)
    people.add("other", "pass", check="quoting")
    queue = people.new_queue("quoting", size=2)
    spanvet.make_case("doomed-1", to="cases.yaml")
    store.cache.put("judge", {"question": SECRET.encode()})
    reports.keep(store, None, date(2027, 1, 1), json.dumps({"reason": SECRET}))
    (store.scratch / "demo-report.html").write_text(SECRET)
    Outbox(store, []).put([alert("drift", 1, "A rate fell", "Read doomed-1", [{"reason": SECRET}])])
    store.write_state("alarms", {"rows": [{"summary": "It is doomed-1", "causes": [{"value": "doomed-1"}]}]})
    store.write_state("modes", {"proposed": {"cats": {"label_ids": [label.label_id], "notes": [SECRET]}}})
    store.write_state("examples", {"v1": ["doomed-1", "other"]})
    store.write_state("refused", {f"request refused: {SECRET}": 1})
    drafts = {f".alerts.json.{'0' * 32}"} if isinstance(store.path, Path) else set()
    for draft in drafts:
        store.folder.write(draft, SECRET.encode())
    store.folder.write("journal/0-0.damaged", SECRET.encode())
    store.journal.append("spans", rows_of(turn("doomed-1", SECRET, at=1800)))
    items = {f"tables/{table.folder.name}" for table in store.tables() if table.kind == "items"}
    tables = {f"tables/{name}" for name in ("spans", "logs", "scores", "labels", "judged")}
    others = {"journal", "cache.sqlite", "reports", "demo-report.html", "alerts.json", "modes.json", "refused.json"}
    assert len(items) == 2 and holding(SECRET) == {*items, *tables, *others, *drafts}
    assert holding("doomed-1") >= {"tables/queued", "alarms.json", "examples.json", "cases.json"}

    said = cli("forget", "doomed-1").stdout

    assert holding(SECRET) == holding("doomed-1") == holding(first[0].trace_id.hex()) == set()
    assert "Forgot 1 session: doomed-1 (shop)." in said and "7 spans, 2 log records, 1 score" in said
    assert str(Path("cases.yaml").absolute()) in said and "backups" in said
    assert sql("SELECT session_id, count(*) FROM scores JOIN labels USING (session_id) GROUP BY 1") == [("other", 1)]
    assert sql("SELECT count(*) FROM spans") == [(2,)] and sql("SELECT body FROM logs") == [('"of nobody"',)]
    assert queue.next().session.session_id == "other" and queue.progress().skipped == 1
    assert [entry["alert"]["title"] for entry in store.read_state("alerts")["open"]] == ["A rate fell"]


def test_a_user_is_found_on_spans_resources_and_in_metadata_and_nothing_goes_on_a_doubt():
    load(
        turn("on-span", attributes={"user.id": "u1"}) + turn("on-span", at=900) + turn("twice"),
        turn("in-metadata", attributes={"metadata": '{"user_id": "u1"}'}) + turn("u2", attributes={"user.id": "u12"}),
        turn("own", attributes={"app.customer": 7}) + turn("database", attributes={"db.user": "u1"}),
        request(turn("on-resource") + turn("twice"), service="desk", resource={"enduser.id": "u1"}),
    )
    before = sessions()
    for words, said in [
        (["twice"], "Several services have a session 'twice': desk, shop"),
        (["own", "typo"], "No session or trace has the id 'typo', so nothing was removed"),
        (["--user", "7"], "--user-attribute"),
        (["--user", ""], "No id may be empty"),
        (["caf\udce9"], "is not UTF-8"),
    ]:
        refused = cli("forget", *words)
        assert refused.exit_code == 2 and said in refused.stderr
    listed = spanvet.forget(users="u1", dry_run=True).sessions
    assert [one["session_id"] for one in listed] == ["on-resource", "twice", "in-metadata", "on-span"]
    assert sessions() == before
    assert spanvet.forget(users="u1").sessions == listed
    assert spanvet.forget(users="7", user_attributes="app.customer").removed["span"] == 2
    assert sessions() == ["database", "twice", "u2"]


def test_log_records_whose_spans_never_came_go_with_their_session_or_user():
    def record(body, trace, **attributes):
        sent = logs(body, trace_id=bytes([trace]) * 16, attributes=key_values(attributes))
        sent.resource_logs[0].resource.attributes.extend(key_values({"service.name": "shop"}))
        load_logs(sent)

    load(turn("stored", attributes={"user.id": "u1"}))
    record("of the stored session", 1, **{"session.id": "stored"})
    record("of the same trace", 1)
    record("names both", 2, **{"user.id": "u1", "gen_ai.conversation.id": "dropped"})
    record("of the dropped session", 3, **{"gen_ai.conversation.id": "dropped"})
    record("by its own id", 4, **{"session.id": "7"})
    record("of another", 5, **{"session.id": "other", "thread.id": 7})
    assert spanvet.forget("7", users="u1").removed["log record"] == 5
    assert sql("SELECT body FROM logs") == [('"of another"',)]


def test_a_user_is_found_by_an_id_that_redaction_has_replaced():
    Path("spanvet.yaml").write_text("redact: {kinds: [email]}")
    load(
        turn("hers", attributes={"user.id": "ann@example.com"}) + turn("his", attributes={"user.id": "bo@example.com"})
    )
    assert not holding("ann@example.com")
    spanvet.forget(users="ann@example.com")
    assert sessions() == ["his"]


def test_hidden_repeats_of_its_calls_go_too_and_those_of_others_stay():
    def with_repeats(session, text, at):
        call, root = turn(session, text, f"You said {text}", at=at, tokens=(at + 1, 5))
        kept = {pair.key: pair.value.string_value or pair.value.int_value for pair in call.attributes}
        copies = [span("chat", kept | {"gen_ai.conversation.id": None}, at=(at + n, at + 99)) for n in (2, 3)]
        return [[call, root], *(request([copy], scope=f"sdk-{n}") for n, copy in enumerate(copies))]

    load(*with_repeats("doomed", SECRET, 0), *with_repeats("other", "harmless", 20))
    assert sessions() == ["doomed", "other"]
    assert spanvet.forget("doomed").removed["span"] == 4
    assert not holding(SECRET) and sessions() == ["other"] and sql("SELECT count(*) FROM spans") == [(4,)]


@pytest.mark.slow
def test_the_trials_that_replayed_it_go_too():
    load(turn("doomed", SECRET))
    spanvet.make_case("doomed", to="cases.jsonl")
    with Path("cases.jsonl").open("a") as cases:
        print(json.dumps({"id": "other", "input": "Hello"}), file=cases)
    configure()
    spanvet.run("cases.jsonl", lambda text: text, safe=True)
    assert "tables/trials" in holding(SECRET)
    spanvet.forget("doomed")
    assert not holding(SECRET) and sql("SELECT case_id FROM trials") == [("other",)]


def test_resent_spans_stay_out_and_for_a_day_so_do_later_turns(monkeypatch):
    sent = turn("doomed", SECRET)
    load(sent)
    spanvet.forget("doomed")
    assert load(sent).spans == 0 and not holding(SECRET)
    load(turn("doomed", SECRET, at=900))
    spanvet.run_upkeep()
    assert not holding(SECRET)
    pass_days(monkeypatch, 1.1)
    load(turn("doomed", "Another day", at=1800), sent)
    spanvet.run_upkeep()
    assert sql("SELECT input FROM traces") == [("Another day",)]


@pytest.mark.parametrize("dies_at", ["items", pytest.param("scores", marks=pytest.mark.slow)])
def test_a_forget_that_was_cut_short_is_finished(dies_at, monkeypatch):
    configure()
    load(turn("doomed", SECRET) + turn("other"))
    spanvet.evaluate()
    remove = removal.remove
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(removal, "remove", lambda t, *a, **k: 1 / 0 if t.kind == dies_at else remove(t, *a, **k))
        spanvet.forget("doomed")
    assert f"tables/{dies_at}" in " ".join(holding(SECRET))
    spanvet.forget("doomed") if dies_at == "items" else finish_forgetting(Store())
    assert not holding(SECRET) and not holding("doomed") and sessions() == ["other"]


@pytest.mark.parametrize("command", [["eval"], ["calibrate", "quoting"]])
def test_a_command_that_is_scoring_it_does_not_write_it_back(command):
    configure()
    load(turn("doomed", SECRET))
    spanvet.Labels(labeller="ann").add("doomed", "fail", check="quoting")
    Path("hold").touch()
    (scoring := threading.Thread(target=cli, args=command)).start()
    eventually(Path("began").exists)
    (forgetting := threading.Thread(target=spanvet.forget, args=["doomed"])).start()
    eventually(lambda: not Store().items().refresh().files)
    time.sleep(0.3)
    Path("hold").unlink()
    scoring.join()
    forgetting.join()
    assert not holding(SECRET)


@pytest.mark.slow
def test_while_serve_scores_it_and_the_pages_are_open(anywhere):
    configure(idle="1s")
    Path("hold").touch()

    def page(path):
        return post(server.http_port, None, path=path, method="GET")

    with serving() as server:
        post(server.http_port, request(turn("doomed", SECRET) + turn("other")))
        eventually(Path("began").exists)
        eventually(lambda: SECRET.encode() in page("/sessions").body)
        spanvet.forget("doomed")
        Path("hold").unlink()
        post(server.http_port, request(turn("later")))
        eventually(lambda: sql("SELECT session_id FROM scores ORDER BY 1") == [("later",), ("other",)])
        assert not holding(SECRET)
        eventually(lambda: b"later" in page("/sessions").body)
        assert SECRET.encode() not in page("/sessions").body
        assert page("/").status == page("/sessions?q=Hello").status == 200

        forgotten_at = Store().read_state("forgotten")["at"]
        post(server.http_port, request(turn("doomed", SECRET, at=900)))
        eventually(lambda: Store().read_state("forgotten")["at"] > forgotten_at)
        assert not holding(SECRET)


def test_a_user_forgotten_in_one_service_keeps_their_thumbs_in_another():
    load(turn("hers", attributes={"user.id": "u1"}), request(turn("ticket"), service="desk"))
    give_thumb("hers", service="shop", labeller="u1")
    give_thumb("ticket", service="desk", labeller="u1")
    spanvet.forget(users="u1", service="shop")
    assert sql("SELECT session_id FROM labels") == [("ticket",)]


def test_alarms_and_alerts_on_sessions_with_a_longer_id_stay():
    load(turn("chat-1"))
    texts, store = ["Read chat-12", "Read\nchat-1.", "Read mychat-1"], Store()
    Outbox(store, []).put([alert("drift", text, "A rate fell", text, []) for text in texts])
    store.write_state("alarms", {"rows": [{"summary": text, "causes": []} for text in texts]})
    spanvet.forget("chat-1")
    left = [texts[0], "(removed with a forgotten session)", texts[2]]
    assert [entry["alert"]["text"] for entry in store.read_state("alerts")["open"]] == left
    assert [row["summary"] for row in store.read_state("alarms")["rows"]] == left
