"""What the benchmarks share: made-up traffic, environments for peers, measured processes, and senders."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

CACHE = Path(os.environ.get("SPANVET_BENCH_CACHE") or Path.home() / ".cache/spanvet-bench").absolute()
TOOLS = Path(__file__).parents[2] / "shared/tools"
SPANVET = str(Path(sys.executable).with_name("spanvet"))
_NOT_PASSED_ON = ("OTEL_", "SPANVET_", "MLFLOW_", "PHOENIX_", "LANGFUSE_", "PYTHONDONTWRITEBYTECODE")
# Peers report usage and fetch price lists unless told not to.
OFFLINE = {key: value for key, value in os.environ.items() if not key.startswith(_NOT_PASSED_ON)} | {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "no_proxy": "127.0.0.1,localhost",
}
PROTOBUF = {"Content-Type": "application/x-protobuf"}
TEN_CHECKS = r"""
checks:
  - {name: lookup-first, type: tool_requires, tool: refund_order, after: get_order}
  - {name: no-invented-facts, type: grounded}
  - {name: no-tool-errors, type: budget, max_tool_errors: 0}
  - {name: starts-with-lookup, type: tool_at, tool: get_order, position: 1}
  - {name: one-refund, type: tool_called, tool: refund_order, max_times: 1}
  - {name: order-format, type: tool_args, tool: refund_order, args: {order_id: {pattern: '^[0-9]{5}$'}}}
  - {name: no-promises, type: not_contains, text: [guarantee, I promise]}
  - {name: quotes-a-price, type: pattern, pattern: '\$\d+\.\d\d'}
  - {name: brief, type: length, unit: words, max: 120}
  - {name: no-leaks, type: no_personal_data}
"""


def cached(name, make):
    """The request files and true counts of some traffic. Once, `make(folder)` fills `otlp/` and returns the counts."""
    folder = CACHE / name
    if not (folder / "truth.json").exists():
        (folder / "otlp").mkdir(parents=True, exist_ok=True)
        (folder / "truth.json").write_text(json.dumps(make(folder)))
    return sorted((folder / "otlp").iterdir()), json.loads((folder / "truth.json").read_text())


def generate(*arguments):
    """Runs Python among the traffic generators, and returns the counts that it prints."""
    if not TOOLS.is_dir():
        sys.exit(f"The benchmarks need the traffic generators in {TOOLS}.")
    return json.loads(timed(sys.executable, "-B", *arguments, cwd=TOOLS)[2])


def workload(sessions, seed=11, *flags):
    """A shop agent's traffic."""
    return cached(
        f"workload-{sessions}-{seed}{''.join(flags)}",
        lambda folder: generate("workload.py", folder, f"--sessions={sessions}", f"--seed={seed}", *flags),
    )


def peer(*packages):
    """The `bin` folder of an environment with these packages."""
    folder = CACHE / packages[0].replace("==", "-")
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
        (folder / "ready").touch()
    return folder / "bin"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Watched:
    """A process and its children, killed at the end of a `with` block. `peak_mb` is their greatest summed RSS."""

    def __init__(self, *command, **options):
        self.began, self.peak_mb = time.perf_counter(), 0
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": OFFLINE} | options
        self.process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
        self._tree = psutil.Process(self.process.pid)
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        while self.process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                own_peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
                self.peak_mb = max(self.peak_mb, self.memory_mb(), int(own_peak[1]) * 1.024e-3 if own_peak else 0)
            time.sleep(0.05 if time.perf_counter() - self.began < 3 else 0.25)  # a short command's peak must be seen

    def memory_mb(self):
        return sum(member.memory_info().rss for member in [self._tree, *self._tree.children(recursive=True)]) / 1e6

    def wait_for(self, port, path, status=200):
        """Returns the seconds from the start until `path` answered."""
        while self.process.poll() is None:
            with (
                contextlib.suppress(OSError),
                contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as client,
            ):
                client.request("GET", path)
                if client.getresponse().status == status:
                    return time.perf_counter() - self.began
            time.sleep(0.01)
        sys.exit(f"{self.process.args[0]} did not start.")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def timed(*command, statuses=(0,), **options):
    """Runs a command to its end. Returns its seconds, its peak memory in MB, and its output."""
    with Watched(*command, stdout=subprocess.PIPE, stderr=None, **options) as watched:
        output = watched.process.communicate()[0]
        seconds = time.perf_counter() - watched.began
    if watched.process.returncode not in statuses:
        sys.exit(f"{' '.join(watched.process.args)[:200]} ended with status {watched.process.returncode}.")
    return seconds, watched.peak_mb, output


def query(store, sql):
    """Through the command. Returns the seconds and the first row's values."""
    seconds, _, output = timed(SPANVET, "sql", sql, "--store", store, "--format", "json")
    return seconds, list(json.loads(output)[0].values())


def send_all(bodies, senders, connect):
    """Each sender enters `connect()` for a function that sends. `bodies` may be a stream."""
    bodies, lock = iter(bodies), threading.Lock()

    def take():
        with lock:
            return next(bodies, None)

    def send_some(_):
        with connect() as send:
            for body in iter(take, None):
                send(body)

    with ThreadPoolExecutor(senders) as pool:
        list(pool.map(send_some, range(senders)))


def post_all(port, bodies, headers=PROTOBUF, senders=2):
    """Sends over OTLP/HTTP. Like an exporter, it sends again what a busy receiver has turned away."""

    @contextlib.contextmanager
    def connect():
        def is_taken(body):
            client.request("POST", "/v1/traces", body, headers)
            (response := client.getresponse()).read()
            expect(response.status in (200, 503), True, f"status {response.status} is usual")
            return response.status == 200

        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as client:
            yield lambda body: wait_until(lambda: is_taken(body), "taking a request")

    send_all(bodies, senders, connect)


def wait_until(is_done, what):
    deadline = time.monotonic() + 300
    while not is_done():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up on {what} after five minutes.")
        time.sleep(0.1)


def median_of(rounds, measure):
    """The middle one of several results, which are ordered by their first value."""
    return sorted(measure(number) for number in range(rounds))[rounds // 2]


def expect(found, wanted, what):
    """A speed counts only if the work was done right."""
    if found != wanted:
        sys.exit(f"{what}: {found}, not {wanted}")
