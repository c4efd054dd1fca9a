import itertools
import json
import stat
import threading
from pathlib import Path

import click

import spanvet
from ingest.kit import post
from spanvet.cli import main
from spanvet.ingest.server import Server
from spanvet.store import Store
from support import cli, load, request, sql, turn
from upkeep.kit import LOOKUP, sessions


def contents(store):
    """Of the sessions that were stored before the receiver began."""
    views = ("sessions", "steps", "scores", "labels")
    return [sql(f"SELECT v::VARCHAR FROM {view} v WHERE session_id LIKE 'old%' ORDER BY 1", store) for view in views]


def test_a_backup_made_under_load_is_restored_and_goes_on(anywhere):
    Path("spanvet.yaml").write_text(json.dumps({"checks": [LOOKUP]}))
    load(turn("old-1", calls=["get_order"]) + turn("old-2"), forgotten := turn("forgotten"))
    spanvet.evaluate()
    spanvet.Labels(labeller="ann").add("old-2", "fail", check="lookup")
    spanvet.forget("forgotten")
    for number in range(20):  # past a checkpoint of the commit log
        Store().spans.refresh().commit([], progress={"test": number})
    acknowledged, done = [], threading.Event()

    def send(session):
        assert post(server.http_port, request(turn(session))).status == 200
        acknowledged.append(session)

    def keep_sending():
        for number in itertools.takewhile(lambda _: not done.wait(0.01), itertools.count()):
            send(f"live-{number}")

    with Server(Store(), http_port=0, grpc_port=0) as server:
        send("live")
        (sender := threading.Thread(target=keep_sending)).start()
        before = set(acknowledged)
        copied = cli("backup", "copy")
        done.set()
        sender.join()
    assert copied.exit_code == 0 and stat.S_IMODE(Path("copy").stat().st_mode) == 0o700

    restored = f"{Store().path}-restored"
    spanvet.backup(restored, "copy")
    assert contents(restored) == contents(None) and all(contents(restored))
    assert before <= set(kept := sessions(restored))
    with Server(Store(restored), http_port=0, grpc_port=0) as server:
        send("after")
        post(server.http_port, request(forgotten))
    assert set(sessions(restored)) == {*kept, "after"}
    assert spanvet.evaluate(store=restored).sessions_scored == len(kept) - 1


def test_a_backup_overwrites_nothing():
    load(turn("s"))
    Path("used").mkdir()
    Path("used/notes").touch()
    for place, said in [
        ("used", "has files already"),
        (".spanvet/copy", "in the store itself"),
        ("used/notes", "Not a"),
    ]:
        refused = cli("backup", place)
        assert refused.exit_code == 2 and said in refused.stderr


def commands(group, words=()):
    for name in group.list_commands(click.Context(group)):
        command = group.get_command(click.Context(group), name)
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))
        if any(option.name == "store" for option in command.params) and not isinstance(command, click.Group):
            yield (*words, name)


ARGUMENTS = {
    "serve": ["--http-port", 0, "--grpc-port", 0],
    "import": ["more.pb"],
    "sql": ["FROM spans"],
    "run": ["cases.csv", "--agent", "json:dumps"],
    "export-scores": ["--url", "http://127.0.0.1:1"],
    "backup": ["copy"],
    "calibrate": ["lookup"],
    **{name: ["s"] for name in ("show", "case", "forget")},
    "label add": ["s", "pass"],
    "label undo": ["1"],
    "label import": ["cases.csv"],
    "label export": ["labels.csv"],
    "label draft-gold": ["cases.csv", "--to", "gold.yaml"],
    "label draft-cases": ["rude", "--to", "rude.yaml"],
}


def test_every_command_refuses_a_newer_store_and_leaves_it_untouched(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    load(turn("s"))
    sessions()
    Store().write_state("format", {"format": 2})
    Path("more.pb").write_bytes(request(turn("t")).SerializeToString())
    Path("cases.csv").write_text("input\nHello\n")
    judge, alerts = {"model": "m", "base_url": "http://127.0.0.1:1"}, {"type": "command", "run": "true"}
    Path("spanvet.yaml").write_text(json.dumps({"checks": [LOOKUP], "judge": judge, "alerts": alerts}))

    def state():
        return {p: (p.is_file() and p.read_bytes(), p.stat().st_mtime_ns) for p in Path(".spanvet").rglob("*")}

    before, wrong = state(), {}
    for words in commands(main):
        result = cli(*words, *ARGUMENTS.get(" ".join(words), []))
        if result.exit_code != 2 or "has format 2" not in result.stderr:
            wrong[words] = result.stderr[-200:]
    assert not wrong
    assert state() == before
