"""A real S3 service on loopback: SeaweedFS, whose `weed` must be on the PATH."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import uuid

import pytest

WRITER, READER = ("writer-id", "writer-secret"), ("reader-id", "reader-secret")


def _free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _identity(name, keys, *actions):
    return {"name": name, "credentials": [{"accessKey": keys[0], "secretKey": keys[1]}], "actions": actions}


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The endpoint of a service that has the bucket `traces`."""
    from obstore.store import S3Store

    if not shutil.which("weed"):
        pytest.fail("needs SeaweedFS on the PATH: install `seaweedfs` from conda-forge")
    folder = tmp_path_factory.mktemp("seaweedfs")
    users = [_identity("writer", WRITER, "Admin", "Read", "Write", "List"), _identity("reader", READER, "Read", "List")]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "master.peers": "none", **ports}
    options |= {"dir": folder, "s3.config": folder / "users.json", "s3.port.iceberg": 0, "volume.max": 32}
    options |= {"master.volumeSizeLimitMB": 512}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (folder / "log").open("wb") as log:
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        settings = {"endpoint": endpoint, "region": "us-east-1", "access_key_id": WRITER[0]}
        client = S3Store("traces", **settings, secret_access_key=WRITER[1], client_options={"allow_http": True})
        deadline = time.monotonic() + 120
        while True:
            try:
                client.put("ready", b"yes")  # the first write makes the bucket
                break
            except Exception:
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
                time.sleep(0.3)
        yield endpoint
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def bucket(s3, monkeypatch, tmp_path):
    """The address for a new store, with the variables set that lead to it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {"AWS_ENDPOINT_URL": s3, "AWS_ACCESS_KEY_ID": WRITER[0], "AWS_SECRET_ACCESS_KEY": WRITER[1]}
    for name, value in {**variables, "AWS_EC2_METADATA_DISABLED": "true", "XDG_CACHE_HOME": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))
    return f"s3://traces/stores/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def become_reader(monkeypatch):
    def become():
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", READER[0])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", READER[1])

    return become
