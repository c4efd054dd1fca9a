"""`spanvet serve`."""

from __future__ import annotations

import os
import signal
import threading
from pathlib import Path

import click

from spanvet.cli.common import config_option, store_option

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(dir_okay=False, path_type=Path)


def stop_on_signal() -> threading.Event:
    stopped = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    return stopped


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--http-port", type=_PORT, default=4318, show_default=True, help="0 picks a free port.")
@click.option("--grpc-port", type=_PORT, default=4317, show_default=True, help="0 picks a free port.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    help="A public name under which senders without a token may arrive, as through a proxy. Repeatable.",
)
@click.option("--tls-cert", type=_FILE, help="A PEM certificate, with its chain, for both ports.")
@click.option("--tls-key", type=_FILE, help="Its PEM key.")
@click.option(
    "--max-request-mib",
    type=click.IntRange(1, 1024),
    default=64,
    show_default=True,
    help="The largest request, as sent and after inflating.",
)
@store_option
@config_option
def command(
    host: str,
    http_port: int,
    grpc_port: int,
    allowed_hosts: tuple[str, ...],
    tls_cert: Path | None,
    tls_key: Path | None,
    max_request_mib: int,
    store: str | None,
    config: str | None,
) -> None:
    """Receive spans over OTLP, and serve the web pages.

    With a config, it also scores sessions as they finish, and sends the alerts and reports that it lists.

    Beyond loopback, senders need the token in SPANVET_SEND_TOKEN. The pages are for this machine only, unless
    SPANVET_READ_TOKEN holds another token, with which people then sign in.

    \b
    Example:
      spanvet serve --store traces/
    """
    from spanvet.api import open_store
    from spanvet.ingest import memory
    from spanvet.ingest.access import READ, Access, Tls
    from spanvet.ingest.server import Server
    from spanvet.labels import feedback
    from spanvet.monitor.lag import Lag
    from spanvet.store.tidy import if_free
    from spanvet.web import Pages
    from spanvet.worker import Supervisor

    if bool(tls_cert) != bool(tls_key):
        raise click.UsageError("Give both --tls-cert and --tls-key.")
    access = Access.from_environment(Tls(tls_cert, tls_key) if tls_cert and tls_key else None)
    os.environ.pop(READ, None)  # the checks and agents that the worker starts have no use for it
    memory.economise()
    stopped = stop_on_signal()
    opened = open_store(store, config, create=True)
    supervisor = Supervisor(opened, settings := Path(config or "spanvet.yaml"))
    pages = Pages(opened.path, Path(config) if config else None, tokens=access.read)
    with (
        pages,
        Server(
            opened,
            host,
            http_port,
            grpc_port,
            config=settings,
            lags=Lag(opened),
            access=access,
            allowed_hosts=allowed_hosts,
            pages=pages,
            routes=[feedback.route(opened.path, settings)],
            max_request_bytes=max_request_mib << 20,
        ) as server,
        if_free(opened.lock("serving")) as is_first,
    ):
        scheme, address = "https" if access.tls else "http", f"[{host}]" if ":" in host else host
        http, grpc = f"{scheme}://{address}:{server.http_port}", f"{address}:{server.grpc_port}"
        click.echo(f"Receiving OTLP at {http} and, over gRPC, at {grpc}", err=True)
        click.echo(f"Storing in {opened.path}", err=True)
        local = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, address)
        readers = "for those who have the read token" if access.read else "for this machine only"
        click.echo(f"The pages are at {scheme}://{local}:{server.http_port}/, {readers}", err=True)
        if not server.is_on_loopback and not access.tls:
            click.echo("Tokens and spans cross the network unencrypted; --tls-cert and --tls-key end that", err=True)
        if not is_first:
            click.echo("Another receiver uses this store too. Both store spans; one at a time does the jobs", err=True)
        supervisor.run(server.receiver, stopped)
