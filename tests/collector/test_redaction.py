"""redaction.yaml in a real Collector. All addresses, numbers and keys here are made up."""

import json
from pathlib import Path

import pytest

import spanvet
from collector.kit import RECORDINGS, Collector, Spanvet
from ingest.kit import logs
from support import Call, key_values, request, said, sql, turn

pytestmark = pytest.mark.slow
MASK, CARD = "[redacted]", "9999999999999999"
PRIVATE = {
    "jo.private@example.com": MASK,
    "zoë.private@mail.example.org": MASK,
    "sk-" + "private0" * 4: MASK,
    "Bearer " + "private1" * 4: MASK,
    "4111111111111111": CARD,
    "5500 0000 0000 0004": CARD,
    "3782-822463-10005": CARD,
}


def test_private_text_reaches_neither_the_queue_nor_the_store():
    text, masked = (f"Use {', '.join(words)} for order 12345." for words in (PRIVATE, PRIVATE.values()))
    lines = "".join(f"\n{word}." for word in PRIVATE)
    own = {"note": text, "list": [text], "map": {"in": text}, "db.password": "private2", "cost": 0.4111111111111111}
    own |= {"http.request.header.authorization": ["private3"], "max_tokens": 5, "time_to_first_token": 0.5}
    calls = [Call("pay", {"card": 4111111111111111, "lines": lines, "inner": json.dumps(lines)}, text)]
    spans = turn("4111111111119876", text, text, calls, attributes=own)
    spans[0].name, spans[0].status.message = text, text
    spans[0].events.add(name="exception", attributes=key_values({"exception.message": text}))
    with Spanvet() as server, Collector("redaction", SPANVET_URL=server.url) as collector:
        collector.start().send(request(spans, resource={"owner": text}), logs(text, {"messages": [said("user", text)]}))
        queued = b"".join(path.read_bytes() for path in Path("collector-queue").iterdir())
        server.start()
        collector.drain()
    assert masked.encode() in queued
    assert not [word for word in ["private", *PRIVATE] if word.encode() in queued.replace(b"0.4111", b"")]
    assert sql("SELECT session_id, input, output, input_tokens FROM traces") == [
        ("4111111111119876", masked, masked, 100)
    ]
    masked_lines = "".join(f"{word}." for word in PRIVATE.values())
    ((arguments, result),) = sql("SELECT arguments, result FROM tool_calls")
    assert json.loads(arguments) == {"card": int(CARD), "lines": masked_lines, "inner": json.dumps(masked_lines)}
    assert result == masked
    assert sql("SELECT name, status_message FROM spans WHERE status_message <> ''") == [(masked, masked)]
    ((attributes,),) = sql("SELECT attributes::JSON FROM spans WHERE parent_span_id IS NULL")
    assert {key: value for key, value in json.loads(attributes).items() if not key.startswith("gen_ai.")} == own | {
        "note": masked,
        "list": f'["{masked}"]',
        "map": f'{{"in":"{masked}"}}',
        "db.password": MASK,
        "http.request.header.authorization": MASK,
    }
    bodies = [json.loads(body) for (body,) in sql("SELECT body FROM logs ORDER BY 1")]
    assert bodies == [masked, {"messages": [said("user", masked)]}]


def test_real_stacks_keep_their_sessions_and_totals(recordings):
    spanvet.import_files(RECORDINGS, "direct")
    with Spanvet() as server, Collector("redaction", SPANVET_URL=server.url) as collector:
        server.start(), collector.start().send(*recordings)
        collector.drain()
    for columns in ("* EXCLUDE (attributes) FROM sessions", "* FROM model_calls", "* EXCLUDE (content) FROM messages"):
        assert sql(f"SELECT {columns} ORDER BY ALL") == sql(f"SELECT {columns} ORDER BY ALL", "direct")
