"""Runs spanvet beside its peers, and prints Markdown tables. Run nothing else on the machine meanwhile."""

import argparse
import compileall
import importlib
import importlib.metadata
import os
import platform
import re
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import psutil

import spanvet
from benchmarks import decorators, inputs, interfaces, peers, targets
from benchmarks.stores import Bench

TABLES = {"targets": targets, "interfaces": interfaces, "inputs": inputs}
# Each is a module whose `run(scratch)` yields rows. They run only when named.
OTHERS = ["sampling", "compare", "drift", "corrected_rates", "limits", "small_requests", "soak", "s3", "many_files"]


def setting():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}"
    libraries = ("spanvet", "polars", "pyarrow", "duckdb", "deltalake")
    ours = [f"{name} {importlib.metadata.version(name)}" for name in libraries]
    pins = (peers.MLFLOW, peers.PHOENIX, peers.AGENTEVALS, *decorators.PEERS)
    theirs = [pin.replace("==", " ") for pin in pins if "==" in pin]
    return (
        f"- Machine: {machine}, {psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}\n"
        f"- Python {platform.python_version()}, {', '.join(ours)}\n"
        f"- Peers: {', '.join(theirs)}, {peers.COLLECTOR}"
    )


def run_other(name, bench):
    (scratch := bench.scratch / name).mkdir()
    return importlib.import_module(f"benchmarks.{name}").run(scratch)


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_table(head, parts, bench):
    """Returns the names of the parts that failed."""
    print()
    print_row(head)
    print_row(["---"] * len(head))
    failed = []
    for name, part in parts.items():
        began = time.monotonic()
        try:
            for row in part(bench):
                print_row(row)
        except (Exception, SystemExit):
            traceback.print_exc()
            print_row([f"**`{name}` failed**", *[""] * (len(head) - 1)])
            failed.append(name)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return failed


def main():
    parts = {name: {part.__name__: part for part in table.PARTS} for name, table in TABLES.items()}
    listed = "".join(f"  {name}: {' '.join(its)}\n" for name, its in parts.items())
    parser = argparse.ArgumentParser(
        prog="run.py bench",
        description=__doc__,
        epilog=f"tables, and their parts:\n{listed}only by name:\n  {' '.join(OTHERS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="tables or parts; by default the three tables")
    parser.add_argument("--quick", action="store_true", help="try the tables on little traffic; ignore the figures")
    options = parser.parse_args()
    names = set(options.names or TABLES)
    if unknown := names.difference(TABLES, OTHERS, *parts.values()):
        parser.error(f"there is no benchmark {unknown.pop()!r}; --help lists them")

    chosen = {
        table.HEAD: {name: part for name, part in parts[title].items() if {title, name} & names}
        for title, table in TABLES.items()
    }
    chosen["Measure", "spanvet", "Beside", "Ratio"] = {
        name: partial(run_other, name) for name in OTHERS if name in names
    }
    compileall.compile_dir(Path(spanvet.__file__).parent, quiet=1)  # as pip does, but for an editable install
    print(setting())
    with tempfile.TemporaryDirectory(prefix="spanvet-bench-") as scratch:
        bench = Bench(Path(scratch), sessions=80 if options.quick else 8000)
        failed = [name for head, its in chosen.items() if its for name in print_table(head, its, bench)]
    if failed:
        sys.exit(f"These parts failed: {' '.join(failed)}")


main()
