"""Ingest, rebuild and scoring on S3, beside a folder. SeaweedFS shares the cores, so CPU time is what carries over."""

import os
from unittest import mock

import psutil

from benchmarks.harness import OFFLINE, TEN_CHECKS
from benchmarks.stores import Bench, score, seconds_until_scored, serving, times
from spanvet.store import Store
from tests.cluster import seaweedfs

COPIES = 10


def _costs(bench, address, variables):
    """In microseconds for each span."""
    folder, truth = bench.folder(), times(bench.traffic()[1], COPIES)
    (folder / "spanvet.yaml").write_text(f"{TEN_CHECKS}idle: 1s\n")
    env = {name: value for name, value in OFFLINE.items() if not name.startswith("AWS_")} | variables
    env |= {"SPANVET_STORE": address, "XDG_CACHE_HOME": str(folder / "cache")}
    with mock.patch.dict(os.environ, env, clear=True), serving(folder, env=env) as server:
        seconds = {"time until scored": seconds_until_scored(server, Store(), bench.copies.month(COPIES))}
        receiver = psutil.Process(server.process.pid)
        seconds["the receiver's CPU"] = sum(receiver.cpu_times()[:2])
        seconds["the worker's CPU"] = sum(sum(worker.cpu_times()[:2]) for worker in receiver.children())
    score(folder, truth, new_sessions=0, env=env)
    return {name: spent / truth["spans"] * 1e6 for name, spent in seconds.items()}


def run(scratch):
    bench = Bench(scratch, sessions=8000)
    local = _costs(bench, str(scratch / "store"), {})
    with seaweedfs.running(bench.folder()) as variables:
        remote = _costs(bench, "s3://traces/store", variables)
    for name, micros in remote.items():
        beside = f"In a folder: {local[name]:.0f} µs"
        yield f"On S3, for a span: {name}", f"{micros:.0f} µs", beside, f"{micros / local[name]:.2f}×"
