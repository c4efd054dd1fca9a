"""Damages good inputs at random. A parser may read the result or raise a SpanvetError, and nothing else."""

import copy
import gzip
import io
import json
import random
import re
import shutil
import traceback
import zipfile
from contextlib import suppress
from pathlib import Path

import openpyxl
import polars as pl
import pyarrow as pa
import pytest
from ruamel.yaml import YAML

from ingest.kit import as_json, journal_of, logs
from spanvet import config, sampling, times
from spanvet.errors import SpanvetError
from spanvet.ingest import census
from spanvet.ingest.decode import decode
from spanvet.ingest.files import containers
from spanvet.ingest.files.scratch import Scratch
from spanvet.ingest.inflate import inflate
from spanvet.ingest.otlp import LOGS, TRACES, Limits
from spanvet.ingest.otlp_json import decode_json, parse
from spanvet.runs.dataset_files import read_dataset
from spanvet.sessions.upstream import with_weights
from spanvet.store import Store
from support import ROOT, key_values, request, span

ODD_BYTES = [b"\0", b"\xff" * 9 + b"\1", b"\x80", b'"', b"\\", b"\\ud83d", b"\n", b"\r", b",", b"[", b"{", b"}", b"-"]
ODD_BYTES += [b"\x0a" + b"\xff" * 9 + b"\1", b"{" * 200_000, b"[" * 2000]
ODD_BYTES += [b"9" * 5000, b"1e999", b"NaN", b"&a ", b"*a ", b"!!", b"<<: ", b"? ", b": ", b"\t", "٣😀".encode()]
ODD_VALUES = [None, True, -1, 0, 0.5, 2**63, 10**400, 1e308, float("nan"), float("inf"), "", " ", "x", "\0", "\ud83d"]
ODD_VALUES += [
    "(",
    "²",
    "0001-01-01T00:00+23:00",
    "9999-12-31T23:59-23:00",
    "99999999w",
    [],
    [[]],
    [None],
    {},
    {"": {}},
]
CHAT = {
    "id": "chat",
    "created": 1_700_000_000,
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "found"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "2", "name": "look", "input": {}}]},
    ],
}
_TAGS = [{"key": "n", "type": "int64", "value": 1}, {"key": "span.kind", "type": "string", "value": "client"}]
_JAEGER_SPAN = {"traceID": "ab", "spanID": "cd", "operationName": "a", "startTime": 1, "duration": 1, "tags": _TAGS}
_JAEGER_SPAN |= {"processID": "p", "logs": [{"timestamp": 1, "fields": _TAGS}]}
_JAEGER_SPAN |= {"references": [{"refType": "CHILD_OF", "traceID": "ab", "spanID": "ef"}]}
JAEGER = {"data": [{"traceID": "ab", "spans": [_JAEGER_SPAN], "processes": {"p": {"serviceName": "s", "tags": _TAGS}}}]}
SHEET = [
    ["id", "input", "expected tools", "tags", "max cost"],
    ["1", "Hi", "look, pay", "a", 0.5],
    [2, "Bye", "", "", ""],
]
CASES = [
    {
        "id": "a",
        "input": "Hi",
        "tags": ["x"],
        "checks": [{"type": "tool_called", "tool": "look"}],
        "metadata": {"n": 1},
    },
    {"id": "b", "turns": ["Hi", {"input": "More"}]},
]


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice([b"", rng.randbytes(1), rng.randbytes(1), rng.choice(ODD_BYTES), data[other : other + 30]])
        data[at : at + rng.choice([0, 1, 1, 1, 8, len(data)])] = new
    return bytes(data)


def altered(rng, document):
    """With a value or two replaced, or left out."""
    root = [copy.deepcopy(document)]
    for _ in range(rng.choice([1, 1, 2])):
        places = [(root, 0)]
        for holder, key in places:
            if isinstance(value := holder[key], list | dict):
                places += [(value, inner) for inner in (value if isinstance(value, dict) else range(len(value)))]
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        holder[key] = copy.deepcopy(rng.choice([*ODD_VALUES, other[other_key]]))
        if holder is not root and rng.random() < 0.1:
            del holder[key]
    return root[0]


def spoilt_json(rng, document):
    return (
        damaged(rng, json.dumps(document).encode())
        if rng.random() < 0.3
        else json.dumps(altered(rng, document)).encode()
    )


def messages():
    typed = {"list": [1, 1.5, {"map": b"bytes"}], "flag": True}
    rich = span("rich", typed)
    rich.events.add(name="event", attributes=key_values(typed))
    rich.links.add(trace_id=rich.trace_id, span_id=rich.span_id)
    return [(TRACES, request([rich, span("plain")], resource=typed)), (LOGS, logs("text", typed))]


def protobuf(rng):
    signal, message = rng.choice(messages())
    body = damaged(rng, message.SerializeToString())
    with suppress(SpanvetError), pytest.MonkeyPatch.context() as patch:
        patch.setattr(census, "FULL", Limits(100, 100, 100, 100))  # so that it looks into a small request
        census.check_protobuf(signal, body)
    decode(signal, body).rows.validate(full=True)


def otlp_json(rng):
    signal, message = rng.choice(messages())
    decoded = decode_json(signal, parse(spoilt_json(rng, as_json(message))))
    decoded.rows.validate(full=True)
    decoded.refusals.explain().encode()


def compression(rng):
    codec = rng.choice(["gzip", "zstd"])
    inflate(damaged(rng, pa.compress(b"some text " * 99, codec, True)), codec, 2000)


def journal(rng):
    """Whatever is read from a damaged segment was written so."""
    shutil.rmtree(".spanvet", ignore_errors=True)
    segment, _ = journal_of("a", "b", "c")
    segment.write_bytes(damaged(rng, segment.read_bytes()))
    reader = Store().journal
    ((_, records),) = reader.read(reader.seal())
    assert {row for _, rows in records for row in rows["name"].to_pylist()} <= {"a", "b", "c"}


def files(rng):
    message = rng.choice(messages())[1]
    encoded, document = message.SerializeToString(), rng.choice([as_json(message), CHAT, CHAT, JAEGER, JAEGER])
    data = rng.choice(
        [
            damaged(rng, encoded * 2),
            damaged(rng, (len(encoded).to_bytes(4) + encoded) * 2),
            damaged(rng, json.dumps([document], indent=1).encode("utf-16")),
            damaged(rng, gzip.compress(encoded, mtime=0)),
            *[spoilt_json(rng, document) + rng.choice([b"", b"\n" + json.dumps(document).encode()])] * 4,
        ]
    )
    list(containers.read(io.BytesIO(data).read, Scratch(Path(), lambda *_: None)))


def _workbook(rng):
    """The damage is inside the archive, whose own checksums would otherwise catch it all."""
    book, saved, repacked = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in SHEET:
        book.active.append(row)
    book.save(saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(repacked, "w") as target:
        victim = rng.choice(["sheet1", "sheet1", "sharedStrings", "workbook"])
        for name in source.namelist():
            target.writestr(name, damaged(rng, source.read(name)) if victim in name else source.read(name))
    return repacked.getvalue()


def datasets(rng):
    suffix, rows = rng.choice(["csv", "csv", "xlsx", "json", "yaml"]), "\n".join(";".join(map(str, r)) for r in SHEET)
    if suffix == "csv":
        data = damaged(rng, rows.encode(rng.choice(["utf-8", "utf-16"])))
    else:
        data = _workbook(rng) if suffix == "xlsx" else spoilt_json(rng, CASES)
    (path := Path(f"cases.{suffix}")).write_bytes(data)
    dataset = read_dataset(path)
    for case in dataset.cases:
        dataset.checks_of(case)


_EXAMPLES = [
    block
    for page in sorted(ROOT.glob("docs/*.md"))
    for block in re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text("utf-8"))
    if block.partition(":")[0] in config.Config.model_fields
]


def settings(rng):
    text = rng.choice(_EXAMPLES)
    data = damaged(rng, text.encode()) if rng.random() < 0.4 else spoilt_json(rng, _plain(text))
    Path("spanvet.yaml").write_bytes(data)
    config.load("spanvet.yaml")


def _plain(text):
    return json.loads(json.dumps(YAML(typ="safe").load(text), default=str))


def typed_times(rng):
    seeds = ["2027-01-31T14:00+02:00", "7d ago", "1.5 s", "10%", *(odd for odd in ODD_VALUES if isinstance(odd, str))]
    text = rng.choice(seeds)
    text = damaged(rng, text.encode(errors="replace")).decode(errors="surrogateescape") if rng.random() < 0.8 else text
    for read in (times.parse_duration, sampling.parse_share):
        with suppress(SpanvetError):
            read(text)
    times.from_ns(times.to_ns(moment := times.parse_time(text)))
    times.iso(moment)


def tracestate(rng):
    state = f"vendor=1,ot=th:e666;rv:{sampling.randomness('one'):014x}".encode()
    states = [damaged(rng, state).decode(errors="replace") for _ in range(20)]
    weights = with_weights(pl.DataFrame({"session_id": "one", "trace_state": states}))["weight"].drop_nulls()
    assert weights.is_finite().all() and (weights >= 1).all()


PARSERS = [protobuf, otlp_json, compression, journal, files, datasets, settings, typed_times, tracestate]


@pytest.mark.parametrize("rounds", [30, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("parser", PARSERS)
def test_only_spanvets_own_error_comes_out(parser, rounds):
    faults = {}
    for seed in range(rounds):
        try:
            parser(random.Random(seed))
        except SpanvetError:
            pass
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in a data library is no Exception
            ours = [
                frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(str(ROOT))
            ]
            faults.setdefault(f"{Path(ours[-1].filename).name}:{ours[-1].lineno}", f"seed {seed}: {error!r:.200}")
    assert not faults, "\n".join(map(" ".join, faults.items()))
