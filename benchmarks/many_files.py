"""What a table's commit log costs as its files add up. The files are only named, since none is opened."""

import json
import time
import uuid

from deltalake import DeltaTable
from deltalake.transaction import AddAction

from benchmarks.harness import expect
from spanvet.store import Store

FEW, MANY = 300, 30_000
ROUNDS = 40  # a checkpoint falls on every twentieth commit


def _milliseconds(path, files):
    writer = Store(path, create=True).spans.refresh()
    ends = dict.fromkeys(("batch", "start_ns", "end_ns"), 1)
    statistics = json.dumps({"numRecords": 1, "minValues": ends, "maxValues": ends})
    named = [AddAction(f"{uuid.uuid4().hex}.parquet", 1, {}, 1, True, statistics) for _ in range(files)]
    (log := DeltaTable(writer.folder.address)).create_write_transaction(named, "append", log.schema())
    writer.checkpoint()
    reader = Store(path).spans.refresh()
    steps = {
        "a commit": lambda: writer.commit([], progress={"round": writer.version}),
        "another process seeing it": reader.refresh,
        "opening the table": lambda: Store(path).spans.refresh(),
    }
    spent = dict.fromkeys(steps, 0.0)
    for _ in range(ROUNDS):
        for name, step in steps.items():
            began = time.perf_counter()
            step()
            spent[name] += (time.perf_counter() - began) * 1000 / ROUNDS
    expect((len(reader.files), reader.version), (files, writer.version), "the reader's files and version")
    return spent


def run(scratch):
    few, many = (_milliseconds(scratch / str(files), files) for files in (FEW, MANY))
    for name, spent in many.items():
        beside = f"With {FEW}: {few[name]:.0f} ms"
        yield f"With {MANY:,} files: {name}", f"{spent:.0f} ms", beside, f"{spent / few[name]:.0f}×"
