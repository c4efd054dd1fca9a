import json
import os
import stat
from copy import deepcopy
from pathlib import Path

import deltalake
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanvet
from spanvet.store import Store
from spanvet.store.files import LocalFolder
from spanvet.store.key_index import KeyIndex
from support import cli, load, sql, turn, verdicts


def test_a_missing_store_is_an_error_and_is_not_created():
    result = cli("sql", "FROM sessions", "--store", "typo")
    assert (result.exit_code, Path("typo").exists()) == (2, False)
    assert "There is no store at" in result.stderr


def test_an_empty_store_has_every_view_with_no_rows():
    Store(create=True)
    views = [name for (name,) in sql("SELECT view_name FROM duckdb_views WHERE schema_name = 'main'")]
    assert {"spans", "steps", "model_calls", "tool_calls", "messages", "traces", "sessions", "scores"} <= set(views)
    assert all(sql(f"SELECT count(service) FROM {view}") == [(0,)] for view in views)


def test_a_newer_format_is_refused_untouched():
    load(turn("s"))
    Path(".spanvet/format.json").write_text('{"format": 2}')
    before = sorted(Path(".spanvet").rglob("*"))
    with pytest.raises(spanvet.SpanvetError, match="has format 2"):
        load(turn("t"))
    assert sorted(Path(".spanvet").rglob("*")) == before


@pytest.mark.parametrize("name", ["it's [a] *store", "with space/ünï", "100%25 #1?", "a=b"])
def test_any_folder_name_works(name):
    load(turn("s"), store=name)
    assert sql("SELECT session_id FROM sessions", name) == [("s",)]
    assert stat.S_IMODE(Path(name).stat().st_mode) == 0o700


def test_the_tables_are_plain_delta_and_their_logs_hold_no_text():
    load(turn("secret-session", "secret words"))
    sql("FROM sessions")
    assert deltalake.DeltaTable(".spanvet/tables/spans").to_pyarrow_table().num_rows == 2
    commits = list(Path(".spanvet").rglob("_delta_log/*.json"))
    assert commits and not any("secret" in path.read_text() for path in commits)


def test_a_connection_keeps_its_snapshot_while_others_write():
    load(turn("s"))
    earlier = spanvet.connect()
    load(turn("s", at=500))
    assert sql("SELECT turns FROM sessions") == [(2,)]
    spanvet.run_upkeep()
    assert earlier.sql("SELECT turns FROM sessions").pl()["turns"].to_list() == [1]
    assert earlier.sql("FROM spans").to_arrow_table().num_rows == 2


def test_a_read_only_reader_sees_the_last_published_state_and_is_told(monkeypatch):
    load(turn("old"))
    sql("FROM sessions")
    load(turn("new"))
    monkeypatch.setattr(os, "access", lambda *_: False)  # file modes would not stop root
    before = {path: path.stat().st_mtime_ns for path in Path(".spanvet").rglob("*")}
    with pytest.warns(UserWarning, match=r"read-only here, so it is shown as of \d{4}-"):
        assert sql("SELECT session_id FROM sessions") == [("old",)]
    assert {path: path.stat().st_mtime_ns for path in Path(".spanvet").rglob("*")} == before


def test_prices_stay_with_the_store_for_readers_that_have_no_config():
    load(turn("s", tokens=(10**6, 0)))
    Path("prices.yaml").write_text("prices: {gpt-4o-mini: {input: 7, output: 0}}")
    Path("other.yaml").write_text("checks:")
    for options in (["--config", "prices.yaml"], [], ["--config", "other.yaml"]):
        assert json.loads(cli("sql", "SELECT cost_usd FROM sessions", "--format", "json", *options).stdout) == [
            {"cost_usd": 7}
        ]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("together", [True, False])
def test_of_two_copies_of_a_span_the_fuller_stays(order, together):
    full = turn("s", "Hi", "Hello")
    bare = deepcopy(full)
    bare[0].attributes.remove(next(pair for pair in bare[0].attributes if pair.key == "gen_ai.output.messages"))
    copies = [bare, full][::order]
    for sent in [copies] if together else [[copy] for copy in copies]:
        load(*sent)
        sql("FROM sessions")
    assert sql("SELECT output, (SELECT count(*) FROM spans) FROM traces") == [("Hello", 2)]


def test_an_empty_folder_that_becomes_a_store_is_made_private():
    Path("volume").mkdir(mode=0o755)
    load(turn("s"), store="volume")
    assert stat.S_IMODE(Path("volume").stat().st_mode) == 0o700


def test_a_folder_with_other_files_does_not_become_a_store():
    Path("work").mkdir()
    Path("work/notes.txt").touch()
    with pytest.raises(spanvet.SpanvetError, match=r"has other files, such as notes\.txt"):
        load(turn("s"), store="work")
    assert list(Path("work").iterdir()) == [Path("work/notes.txt")]


def test_a_commit_that_does_not_follow_the_version_it_read_is_refused():
    load(turn("s"))
    stale = Store().spans.refresh()
    load(turn("t"))
    with pytest.raises(spanvet.SpanvetError, match="another process wrote first"):
        stale.commit([], stale.files)
    assert sql("SELECT count(*) FROM spans") == [(4,)]


@given(st.integers(0, 10**6))
@settings(max_examples=8)
def test_the_key_index_finds_what_reading_every_file_would(tmp_path_factory, seed):
    random, files = np.random.default_rng(seed), {}
    folder = LocalFolder(tmp_path_factory.mktemp("keys"))
    indexes = [KeyIndex(folder, files.__getitem__) for _ in range(2)]
    for number in range(150):
        files[f"f{number}"] = random.integers(-300, 300, random.integers(0, 20))
        if random.random() < 0.3:
            del files[random.choice(list(files))]
        if random.random() < 0.5:
            wanted, index = random.integers(-300, 300, 10), indexes[random.integers(2)]
            assert index.holding(files, wanted) == {name for name, keys in files.items() if np.isin(keys, wanted).any()}
    read = []
    KeyIndex(folder, lambda name: read.append(name) or files[name]).holding(files, wanted)
    assert len(read) < 32 < len(files)
    assert len(folder.list()) < 8


def test_since_gives_each_view_its_later_rows_without_opening_older_files():
    day = 86_400_000
    load(turn("old"), turn("both", calls=["first"]))
    (old,) = Store().spans.refresh().files
    load(turn("both", "Again", calls=["second"], at=3 * day), turn("new", at=3 * day))
    for level in ("session", "trace"):
        verdicts({"name": level, "type": "tool_called", "tool": "second", "level": level})
    dated = {
        view: f"FROM {view} WHERE start_time >= '2027-01-03'" for view in ("spans", "sessions", "traces", "scores")
    }
    dated["messages"] = "FROM messages WHERE turn = 2 OR session_id = 'new'"
    expected = {view: sql(f"{query} ORDER BY ALL") for view, query in dated.items()}
    assert [len(expected[view]) for view in ("sessions", "traces", "messages")] == [1, 2, 5]
    assert expected["scores"]
    old.path.unlink()
    recent = spanvet.connect(since="2027-01-03")
    assert {view: recent.sql(f"FROM {view} ORDER BY ALL").fetchall() for view in dated} == expected


def test_the_key_index_survives_shards_that_another_process_deleted(tmp_path):
    files, folder = {f"f{number:02}": np.array([number]) for number in range(20)}, LocalFolder(tmp_path)
    index = KeyIndex(folder, files.__getitem__)
    assert index.holding(files, np.array([3])) == {"f03"}
    (shard,) = folder.list()
    folder.delete(shard.name)
    files |= {f"f{number}": np.array([number]) for number in range(20, 40)}
    assert index.holding(files, np.array([3, 39])) == {"f03", "f39"}


def test_after_a_purge_a_writer_that_lost_its_lock_cannot_commit_a_deleted_file():
    load(turn("s"))
    paused = Store().spans.refresh()

    def rows_then_pause():
        yield paused.read(paused.files)
        Store().spans.purge()

    with pytest.raises(spanvet.SpanvetError, match="another process wrote first"):
        paused.commit(rows_then_pause(), paused.files)
    assert sql("SELECT count(*) FROM spans") == [(2,)]


def test_a_damaged_commit_log_is_named():
    load(turn("s"))
    max(Path(".spanvet/tables/spans/_delta_log").glob("*.json")).write_text("{not json")
    result = cli("sql", "FROM spans")
    assert result.exit_code == 2 and "tables/spans" in result.stderr
