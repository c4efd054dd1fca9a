"""A real S3 service on loopback: SeaweedFS, whose `weed` must be on the PATH."""

import contextlib
import json
import shutil
import socket
import subprocess
import time

WRITER, READER = ("writer-id", "writer-secret"), ("reader-id", "reader-secret")


def _free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _identity(name, keys, *actions):
    return {"name": name, "credentials": [{"accessKey": keys[0], "secretKey": keys[1]}], "actions": actions}


@contextlib.contextmanager
def running(folder):
    """Yields the variables that lead to a service that has the bucket `traces`."""
    from obstore.store import S3Store

    if not shutil.which("weed"):
        raise RuntimeError("needs SeaweedFS on the PATH: install `seaweedfs` from conda-forge")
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
        yield {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": WRITER[0],
            "AWS_SECRET_ACCESS_KEY": WRITER[1],
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    finally:
        server.kill()
        server.wait()
