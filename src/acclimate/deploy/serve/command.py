"""`acclimate serve`, as a function."""

import importlib.util
import os
from pathlib import Path

from acclimate.console import say, warn
from acclimate.data.tables import listing
from acclimate.deploy.operating_point import OperatingPoint, Rule, check_has_classes
from acclimate.deploy.predictor import Predictor
from acclimate.deploy.requests import Endpoint, Sent
from acclimate.deploy.serve.batches import MEGABYTE, Options, Watch, needed_by_estimator
from acclimate.deploy.serve.service import trial_request
from acclimate.errors import AcclimateError
from acclimate.store.run import Run, Which, refuse_own_file

LIBRARIES = ("starlette", "uvicorn", "httptools", "prometheus_client", "python_multipart")
KEPT = "served"


def _watch(run: Run, model: Which, every: int, folder: Path, megabytes: float) -> Watch:
    if run.model_folder(model) != run.model_folder("delivered"):
        raise AcclimateError(f"--monitor-every watches the delivered model, not the {model} one.")
    refuse_own_file(folder)
    return Watch(every=every, folder=folder.resolve(), most_bytes=round(megabytes * MEGABYTE))


def _estimator_columns(endpoint: Endpoint, trial: Sent | None) -> tuple[str, ...]:
    if names := needed_by_estimator(endpoint, trial):
        warn(
            f"Your estimator needs columns that acclimate leaves out: {listing(names, 20)}. They "
            "are stored with the served inputs, since it could not be monitored without them. To "
            "store none of them, serve without --monitor-every."
        )
    return names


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
    so many are monitored. The keywords from `probabilities` on are those of `Classifier.predict`.
    """
    if not all(map(importlib.util.find_spec, LIBRARIES)):
        raise AcclimateError("Serving needs acclimate's 'serve' extra. Install it.")
    from acclimate.deploy.serve.server import run_server

    amounts = {"--workers": workers, "--monitor-every": monitor_every}
    for flag, amount in (amounts | {"--keep-mb": keep_mb, "--max-body-mb": max_body_mb}).items():
        if amount is not None and not 0 < amount < 1e12:
            raise AcclimateError(f"{flag} takes a number above 0, not {amount:g}.")
    if keep_in is not None and monitor_every is None:
        raise AcclimateError("Inputs are kept only for monitoring, so add --monitor-every.")
    rule = Rule(threshold, flag_share, min_recall, max_error, positive, estimate)
    opened, watch = Run(Path(run)), None
    predictor = Predictor.of_run(opened, model)
    opened.refuse_worse_model(model)
    if probabilities:
        check_has_classes(predictor.model, opened, "--probabilities")
    trial = trial_request(opened, endpoint := Endpoint(predictor))
    if monitor_every:
        watch = _watch(opened, model, monitor_every, Path(keep_in or opened / KEPT), keep_mb)
        watch = watch.model_copy(update={"estimator_columns": _estimator_columns(endpoint, trial)})
    point = OperatingPoint.resolved(rule, opened, model, predictor.model)
    for note in point.notes:
        say(note)
    options = Options(
        run=opened.folder,
        model=model,
        point=point,
        probabilities=probabilities,
        most_body_bytes=round(max_body_mb * MEGABYTE),
        watch=watch,
    )
    run_server(options, Endpoint(predictor.at(point), probabilities), host, port, workers)
