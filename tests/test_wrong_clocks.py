"""Sessions dated 1970 or 2200 break no command and no page, and change nothing about the others."""

import http.client
import json
import re
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pytest

import spanvet
from spanvet.ingest.server import Server
from spanvet.monitor.dates import is_well_dated
from spanvet.store import Store
from spanvet.web import Pages
from support import START_NS, cli, load, turn

DAY_NS = 86400 * 10**9
CONFIG = """
checks:
  - {name: polite, type: contains, text: Done}
  - {name: quick, type: budget, max_latency: 5s, max_duration: 1h}
  - {name: capped, type: contains, text: Done, sample: {daily_cap: 5}}
objectives: [{check: polite, target: 90%, window: 7d}]
"""


def at(year):
    return (int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) * 10**9 - START_NS) // 10**6


def wrongly_dated():
    unset, endless, last = turn("unset"), turn("endless"), turn("last")
    unset[-1].start_time_unix_nano, endless[-1].end_time_unix_nano = 0, 0
    last[-1].start_time_unix_nano, last[-1].end_time_unix_nano = 0, 2**63 - 1
    return [*turn("1970", at=at(1970)), *turn("2200", at=at(2200)), *unset, *last], endless


def usual():
    """Ten days, on the last two of which the agent is rude."""
    replies = ["Done." if hour < 192 else "No." for hour in range(240)]
    return [one for n, reply in enumerate(replies) for one in turn(f"s{n}", reply=reply, at=at(2025) + n * 3_600_000)]


def printed(*arguments):
    result = cli(*arguments, "--format", "json")
    assert result.exit_code in (0, 1), result.stderr
    return json.loads(result.stdout)


def test_commands_and_pages():
    Path("spanvet.yaml").write_text(CONFIG)
    load(usual())
    before = printed("drift")
    assert before["alarms"] and before["objective_alerts"]
    load(wrongly_dated()[0])
    after = printed("drift")
    assert after.pop("notes") == ["Left out for dates that cannot be right: 4 sessions.", *before.pop("notes")]
    for report in (before, after):  # any later day ends the draw of the last one, which scores the rest of its cap
        report["metrics"] = [metric for metric in report["metrics"] if not metric["name"].startswith("capped")]
    assert after == before
    (finding,) = spanvet.diagnose().findings
    assert (finding.code, finding.count) == ("wrong-clock", 4)

    load(wrongly_dated()[1])
    for window, count in [([], 245), (["--since", "2100-01-01"], 1), (["--until", "1971-01-01"], 3)]:
        assert printed("eval", *window)["sessions"] == count
    odd = ["1970", "2200", "unset", "endless", "last"]
    commands = [["show", name] for name in odd] + [["case", "last"], ["sql", "FROM sessions"], ["sql", "FROM steps"]]
    for command in [*commands, ["doctor"], ["suggest"], ["drift"], ["upkeep"], ["label", "export", "sheet.xlsx"]]:
        result = cli(*command)
        assert result.exit_code == (command == ["drift"]), (command, result.stderr)

    store = Store()
    with Pages(store.path, patience_seconds=60) as pages, Server(store, "127.0.0.1", 0, 0, pages=pages) as server:

        def get(path):
            with closing(http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=120)) as client:
                client.request("GET", path)
                answer = client.getresponse()
                assert answer.status == 200, path
                return answer.read().decode()

        years = set(re.findall(r"since=(\d{4})-", get("/")))
        assert "2025" in years and years.isdisjoint(["1970", "2200"])
        for path in ["/?since=2100-01-01", "/?until=1971-01-01", "/sessions", "/sessions?sort=oldest", "/drift"]:
            get(path)
        for name in odd:
            get(f"/session?id={name}")


@pytest.mark.parametrize(
    ("days", "kept"),
    [
        ([-2, -1, 365], [-2, -1]),
        ([-30_000, -1, 70_000, 70_001], [-1]),
        ([-1, 1, 6, 12], [-1, 1, 6, 12]),
        ([100, 101, 102, 900], [100, 101, 102]),
        ([-400, 100, 101], [-400, 100, 101]),
    ],
)
def test_traffic_may_be_ahead_of_our_clock_but_a_straggler_may_not(days, kept):
    ends = pl.Series([time.time_ns() + day * DAY_NS for day in days])
    sessions = pl.DataFrame({"day": days, "start_ns": ends, "end_ns": ends})
    assert sessions.filter(is_well_dated(ends))["day"].to_list() == kept
