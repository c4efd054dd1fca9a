"""Starts the nodes of a real Ray cluster on loopback, with everything off that would reach beyond this machine."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",  # a head reports even that statistics are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps every part on loopback
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": "127.0.0.1,localhost",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, what()
        time.sleep(0.1)
    return found


class RayCluster(contextlib.ExitStack):
    """The first node is the head. Nodes have a working folder of their own, so they see none of a test's files."""

    def __init__(self):
        super().__init__()
        # Short, since Ray's sockets are in it.
        home = self.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
        # Without this file a head asks three clouds' metadata services where it runs, though statistics are off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        self._variables = {**QUIET, "HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_TOKEN": secrets.token_hex()}
        self._keeper = self._start([__file__], {"TMPDIR": home}, stdin=subprocess.PIPE, cwd=home)
        self.callback(self.kill, [self._keeper.pid])

    def _start(self, arguments, variables, **options):
        variables = {**os.environ, **self._variables, **variables}
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=subprocess.PIPE, text=True, env=variables, **options
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def add_node(self, cpus=1, **variables):
        """Gives the ids of its processes. `variables` change the environment of that node alone."""
        print(json.dumps([cpus, variables]), file=self._keeper.stdin, flush=True)
        self.address, node = json.loads(self._keeper.stdout.readline())
        return node

    def kill(self, node):
        """As a power cut would."""
        parents = [psutil.Process(pid) for pid in node]
        for process in [*parents, *(child for parent in parents for child in parent.children(recursive=True))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def evaluating(self, *options, **variables):
        """Starts `spanvet eval` on the cluster."""
        arguments = ["-m", "spanvet", "eval", "--ray", self.address, "--format", "json", *options]
        return self._start(arguments, variables, stderr=subprocess.PIPE)


def _keep():
    """Adds a node for each line of input. Ray reads some variables on import, so this is a process of its own."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for cpus, variables in map(json.loads, sys.stdin):
        with mock.patch.dict(os.environ, variables), contextlib.redirect_stdout(sys.stderr):
            node = cluster.add_node(num_cpus=cpus, include_dashboard=False, dashboard_agent_listen_port=0)
        pids = [info.process.pid for kind, infos in node.all_processes.items() if kind != "reaper" for info in infos]
        print(json.dumps([cluster.address, pids]), flush=True)


if __name__ == "__main__":
    _keep()
