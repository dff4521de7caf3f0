"""Starting and ending `acclimate serve`."""

import ipaddress
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import uvicorn
from starlette.applications import Starlette

from acclimate.console import plain_warnings, say, warn
from acclimate.deploy.requests import Endpoint
from acclimate.deploy.serve.app import TOKEN, Connection, build_app
from acclimate.deploy.serve.batches import Options
from acclimate.deploy.serve.service import SHARED_FOLDER
from acclimate.deploy.serve.watcher import watching
from acclimate.errors import AcclimateError

SECONDS_TO_FINISH = 60
"""After SIGTERM, for the requests in flight. A client that stalls must not keep the server up."""
SECONDS_TO_START = 120
"""A worker that is importing torch cannot answer its supervisor."""
BACKLOG = 2048
MEMORY = Path("/dev/shm")
_worker_settings = ExitStack()


def _listening(host: str, port: int) -> socket.socket:
    """Bound before the address is announced, so that an early client waits and is not refused."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        bound = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].rstrip(".")
        raise AcclimateError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from error
    # Connections inherit this. Without it an answer's body waits 40 ms for its head's receipt.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return bound


def warn_if_open(address: str) -> None:
    if not ipaddress.ip_address(address).is_loopback and not os.environ.get(TOKEN, "").strip():
        warn(
            f"There is no authentication, and other machines can reach {address}. Set {TOKEN} "
            "to require a bearer token."
        )


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _shared_with_workers(options: Options, workers: int) -> Iterator[None]:
    """Counts are shared through mapped files, which would end a worker on a full disk."""
    parent = MEMORY if os.access(MEMORY, os.W_OK) else None
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // workers)))
    with tempfile.TemporaryDirectory(prefix="acclimate-", dir=parent) as folder:
        variables = {SHARED_FOLDER: folder, "OMP_NUM_THREADS": threads}
        with _environment(options.as_environment() | variables):
            yield


def worker_app() -> Starlette:
    _worker_settings.enter_context(plain_warnings())
    options = Options.of_environment()
    return build_app(options, options.endpoint())


def run_server(options: Options, endpoint: Endpoint, host: str, port: int, workers: int) -> None:
    """Until SIGTERM or Ctrl-C."""
    with ExitStack() as running:
        listening = running.enter_context(_listening(host, port))
        address, port = listening.getsockname()[:2]
        warn_if_open(address)
        if options.watch:
            running.enter_context(watching(options))
            say(f"Monitoring every {options.watch.every:,} items, kept in {options.watch.folder}.")
        if workers > 1:
            running.enter_context(_shared_with_workers(options, workers))
        app = f"{__name__}:{worker_app.__name__}" if workers > 1 else build_app(options, endpoint)
        shown = f"[{address}]" if ":" in address else address
        say(f"Serving {options.run} at http://{shown}:{port}/invocations. Ctrl-C stops it.")
        if os.name == "nt":  # There uvicorn cannot take over a socket, and binds its own.
            listening.close()
        uvicorn.run(
            app,
            host=address,
            port=port,
            fd=None if os.name == "nt" else listening.fileno(),
            http=Connection,
            ws="none",
            workers=workers,
            factory=workers > 1,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=SECONDS_TO_FINISH,
            timeout_worker_healthcheck=SECONDS_TO_START,
        )
