"""`acclimate serve` as a function: checking its options and its model before the server starts.

The libraries of the `serve` extra are imported only once it is known that they are there.
"""

import os
from pathlib import Path

from acclimate.console import warn
from acclimate.data.tables import listing
from acclimate.deploy.endpoint import Endpoint
from acclimate.deploy.operating_point import OperatingPoint, Rule, check_has_classes
from acclimate.deploy.serve.watch import Watch, needed_by_estimator
from acclimate.errors import AcclimateError
from acclimate.extras import require
from acclimate.store.outputs import refuse_run_file
from acclimate.store.run import Run, Which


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

    With `monitor_every=N`, the server stores the inputs that it gets, and monitors them in batches
    of N items. They are stored in the folder `keep_in`, which may grow to `keep_mb` megabytes.
    `probabilities` and the keywords after it mean the same as in `Predictor.predict`.
    """
    require("serve", "Serving")
    from acclimate.deploy.serve.app import run_server
    from acclimate.deploy.serve.service import Options, trial_request

    amounts = {"--workers": workers, "--monitor-every": monitor_every}
    for flag, amount in (amounts | {"--keep-mb": keep_mb, "--max-body-mb": max_body_mb}).items():
        if amount is not None and not 0 < amount < 1e12:
            raise AcclimateError(f"{flag} takes a number above 0, not {amount:g}.")
    if keep_in is not None and monitor_every is None:
        raise AcclimateError("--keep-in stores inputs for monitoring, so it needs --monitor-every.")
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
                f"--monitor-every works only with the delivered model. Leave out --model {model}."
            )
        refuse_run_file(folder := Path(keep_in or opened / "served"))
        if names := needed_by_estimator(endpoint, trial):
            warn(
                f"Your estimator needs columns that acclimate leaves out: {listing(names, 20)}. "
                "They will be stored with the served inputs, because monitoring needs them too. "
                "If they must not be stored, serve without --monitor-every."
            )
        watch = Watch(opened.folder, monitor_every, folder.resolve(), round(keep_mb * 1e6), names)
    point = OperatingPoint.resolved(rule, opened, model, endpoint.model)
    options = Options(opened.folder, model, point, probabilities, round(max_body_mb * 1e6), watch)
    run_server(options, endpoint.at(point), host, port, workers)
