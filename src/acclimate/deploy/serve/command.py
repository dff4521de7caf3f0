"""`acclimate serve` as a function: checking its options, and starting and ending its processes.

The libraries of the `serve` extra are imported only once it is known that they are there.
"""

import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from acclimate.console import say, warn
from acclimate.data.tables import listing
from acclimate.deploy.endpoint import Endpoint
from acclimate.deploy.operating_point import OperatingPoint, Rule, check_has_classes
from acclimate.deploy.serve.watch import Watch, needed_by_estimator, watching
from acclimate.errors import AcclimateError
from acclimate.extras import require
from acclimate.store.outputs import refuse_run_file
from acclimate.store.run import Run, Which

if TYPE_CHECKING:
    from acclimate.deploy.serve.service import Options

SECONDS_TO_FINISH = 60
"""After SIGTERM, for the requests in flight. A client that stalls must not keep the server up."""
SECONDS_TO_START = 120
"""A worker that is importing torch cannot answer its supervisor."""


def serve(
    run: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    workers: int = 1,
    monitor_every: int | None = None,
    keep_in: str | os.PathLike[str] | None = None,
    keep_mb: float = 1000,
    max_body_mb: float = 32,
    model: Which = "delivered",
    probabilities: bool = False,
    threshold: float | None = None,
    flag_share: float | None = None,
    min_recall: float | None = None,
    positive: object = None,
    max_error: float | None = None,
    estimate: bool = False,
) -> None:
    """Answer HTTP requests in MLflow's scoring protocol, until SIGTERM or Ctrl-C.

    With `monitor_every`, served inputs are kept in the folder `keep_in`, up to `keep_mb`, and each
    so many are monitored. The keywords from `probabilities` on are those of `Predictor.predict`.
    """
    require("serve", "Serving")
    from acclimate.deploy.serve.service import Options, trial_request

    amounts = {"--workers": workers, "--monitor-every": monitor_every}
    for flag, amount in (amounts | {"--keep-mb": keep_mb, "--max-body-mb": max_body_mb}).items():
        if amount is not None and not 0 < amount < 1e12:
            raise AcclimateError(f"{flag} takes a number above 0, not {amount:g}.")
    if keep_in is not None and monitor_every is None:
        raise AcclimateError("Inputs are kept only for monitoring, so add --monitor-every.")
    rule = Rule(threshold, flag_share, min_recall, max_error, positive, estimate)
    opened, watch = Run(Path(run)), None
    endpoint = Endpoint.of_run(opened, model)
    opened.refuse_worse_model(model)
    if probabilities:
        check_has_classes(endpoint.model, opened, "--probabilities")
    trial = trial_request(opened, endpoint)
    if monitor_every:
        if opened.model_folder(model) != opened.model_folder("delivered"):
            raise AcclimateError(
                f"--monitor-every watches the delivered model, not the {model} one."
            )
        refuse_run_file(folder := Path(keep_in or opened / "served"))
        if names := needed_by_estimator(endpoint, trial):
            warn(
                f"Your estimator needs columns that acclimate leaves out: {listing(names, 20)}. "
                "They are stored with the served inputs, since it could not be monitored without "
                "them. To store none of them, serve without --monitor-every."
            )
        watch = Watch(opened.folder, monitor_every, folder.resolve(), round(keep_mb * 1e6), names)
    point = OperatingPoint.resolved(rule, opened, model, endpoint.model)
    options = Options(opened.folder, model, point, probabilities, round(max_body_mb * 1e6), watch)
    run_server(options, endpoint.at(point), host, port, workers)


def _listening(host: str, port: int) -> socket.socket:
    """Bind the address before it is announced, so that an early client waits and is not refused."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        bound = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].rstrip(".")
        raise AcclimateError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from error
    # Connections inherit this. Without it an answer's body waits 40 ms for its head's receipt.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return bound


def run_server(options: "Options", endpoint: Endpoint, host: str, port: int, workers: int) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    import uvicorn

    from acclimate.deploy.serve import app

    with ExitStack() as running:
        listening = running.enter_context(_listening(host, port))
        address, port = listening.getsockname()[:2]
        app.warn_if_open(address)
        if watch := options.watch:
            running.enter_context(watching(watch))
            say(f"Monitoring every {watch.every:,} items, kept in {watch.folder}.")
        if workers > 1:
            running.enter_context(app.shared_with_workers(options, workers))
        served = f"{app.__name__}:worker_app" if workers > 1 else app.build_app(options, endpoint)
        shown = f"[{address}]" if ":" in address else address
        say(f"Serving {options.run} at http://{shown}:{port}/invocations. Ctrl-C stops it.")
        if os.name == "nt":  # There uvicorn cannot take over a socket, and binds its own.
            listening.close()
        uvicorn.run(
            served,
            host=address,
            port=port,
            fd=None if os.name == "nt" else listening.fileno(),
            http=app.Connection,
            ws="none",
            workers=workers,
            factory=workers > 1,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=SECONDS_TO_FINISH,
            timeout_worker_healthcheck=SECONDS_TO_START,
        )
