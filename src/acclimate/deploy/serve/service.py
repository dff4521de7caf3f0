"""What one worker does with a request, apart from HTTP."""

import os
import re
import threading
import time
import traceback
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import pandas as pd
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from acclimate.console import say, warn, warning_only_if
from acclimate.data.items import set_aside
from acclimate.deploy.requests import Endpoint, Sent, as_records
from acclimate.deploy.serve.batches import Inbox, Options, StoredColumns, form_of
from acclimate.deploy.serve.protocol import Body, as_json
from acclimate.deploy.serve.watcher import Progress
from acclimate.errors import AcclimateError
from acclimate.store.run import Run
from acclimate.store.target import read_target

# Trying the model on a sound request, to tell its own faults from those of a client.

TARGET_ROWS = 20
CODE_FAULTS = (AttributeError, ImportError, NameError, MemoryError, OSError)
"""No value in a request causes these, and their messages quote none."""


def is_code_fault(error: BaseException | None) -> bool:
    """Return whether `error` lies in the code. pandas raises AttributeError for a lost column."""
    is_about_data = isinstance(getattr(error, "obj", None), pd.DataFrame | pd.Series)
    return isinstance(error, CODE_FAULTS) and not is_about_data


def _target_rows(run: Run, columns: list[str]) -> pd.DataFrame | None:
    """Return a few rows of the run's target, if it is still there and has all of `columns`."""
    with suppress(AcclimateError), warning_only_if(lambda _: False):
        if isinstance((items := read_target(run)).content, pd.DataFrame):
            parts = [part for part in (items.content, items.margins.aside) if part is not None]
            rows = pd.concat([part[:TARGET_ROWS].reset_index(drop=True) for part in parts], axis=1)
            return rows if set(columns) <= set(rows.columns) else None
    return None


def _changed_libraries(run: Run) -> list[str]:
    changes = []
    for name, then in run.summary().versions.items():
        with suppress(PackageNotFoundError):
            if name not in ("python", "acclimate") and (now := version(name)) != then:
                changes.append(f"{name} {then} (now {now})")
    return changes


def trial_request(run: Run, endpoint: Endpoint) -> Sent | None:
    """Return a request that the model answers, or raise if the model is broken.

    The user's estimator may rightly refuse a made-up row, so it also gets real ones. Without any
    of those the result may be None, which says that nothing is known.
    """
    try:
        endpoint.answer(example := endpoint.accepted(endpoint.example))
        return example
    except Exception as error:  # A library of another version may raise anything.
        failure = error
    changes, own = _changed_libraries(run), endpoint.predictor.model.encoder.own
    if own and own.usage.form:
        if (rows := _target_rows(run, list(own.usage.form.columns))) is not None:
            try:
                endpoint.answer(rows)
                return rows
            except Exception as error:
                failure = error
        elif not (changes or is_code_fault(failure.__cause__)):
            return None
    cause = failure.__cause__ or failure
    remedy = "Restore the libraries and any code of your own that the run was made with"
    if changes:
        remedy = f"The run was made with {', '.join(changes)}. Install what it was made with"
    raise AcclimateError(
        f"The model in {run.folder} cannot answer, so the server was not started. It fails with "
        f"{type(cause).__name__}: {str(cause).rstrip('.')}. {remedy}, or train the model again."
    ) from failure


# What the server's log says of requests. It holds no client's values, and does not repeat.

SECONDS_BETWEEN_REPEATS, MOST_ENTRIES = 600, 20
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1""", re.DOTALL)


class RequestLog:
    def __init__(self, names: Iterable[str]) -> None:
        """`names` are the model's own columns and classes, which alone may be quoted."""
        self._quotable, self._lock = set(map(repr, names)), threading.Lock()
        self._period, self._logged = 0, set[str]()

    def _masked(self, message: str) -> str:
        masked = _QUOTED.sub(lambda hit: hit[0] if hit[0] in self._quotable else "'...'", message)
        return " ".join(masked.split())

    def _is_news(self, kind: str) -> bool:
        with self._lock:
            if (period := int(time.monotonic() // SECONDS_BETWEEN_REPEATS)) != self._period:
                self._period, self._logged = period, set()
            if is_news := kind not in self._logged and len(self._logged) < MOST_ENTRIES:
                self._logged.add(kind)
            return is_news

    def warning(self, message: str) -> None:
        """Log a warning that a client got, unless one in the same words was logged lately."""
        if self._is_news(re.sub(r"[\W\d]", "", _QUOTED.sub("", message))):
            warn(f"A client was told: {self._masked(message)}")

    def fault(self, error: BaseException) -> None:
        error = error.__cause__ or error
        if self._is_news(places := "".join(traceback.format_tb(error.__traceback__))):
            message = str(error) if is_code_fault(error) else self._masked(str(error))
            say(f"A request failed:\n{places}{type(error).__name__}: {message}")


# GET /metrics, for Prometheus. No label holds anything that a client wrote.

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
STATUSES = ("ok", "audit", "update")
GAUGES = {
    "shift": "How far the last batch is from the data that the run knows. 0 is no shift.",
    "unknown_share": "The share of the last batch that is unlike anything the run has seen.",
    "estimated_accuracy": "On the last batch, estimated without labels.",
    "estimated_error": "The mean absolute error on the last batch, estimated without labels.",
}


class _Monitoring(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        if not (watch := status["monitoring"]):
            return
        yield CounterMetricFamily("acclimate_batches", "Batches monitored.", watch["batches"])
        yield GaugeMetricFamily("acclimate_waiting", "Items kept for a batch.", watch["waiting"])
        if status["status"] is None:
            return
        words = GaugeMetricFamily("acclimate_status", "1 for the last batch's.", labels=["status"])
        for word in STATUSES:
            words.add_metric([word], word == status["status"])
        yield words
        for key, meaning in GAUGES.items():
            if status.get(key) is not None:
                yield GaugeMetricFamily(f"acclimate_{key}", meaning, status[key])


class Metrics:
    def __init__(self, classes: Iterable[str], status: Callable[[], dict[str, Any]]) -> None:
        own = self._shown = CollectorRegistry()
        self._classes = frozenset(classes)
        self._requests = Counter("acclimate_requests", "By HTTP status.", ["code"], registry=own)
        self._seconds = Histogram(
            "acclimate_request_seconds", "Time to answer.", buckets=SECONDS, registry=own
        )
        self._items = Counter("acclimate_predictions", "Items answered.", registry=own)
        self._labels = Counter("acclimate_labels", "Items by class.", ["label"], registry=own)
        self.warnings = Counter("acclimate_warnings", "Sent with answers.", registry=own)
        self.not_kept = Counter("acclimate_not_kept", "Items that found no room.", registry=own)
        if SHARED_FOLDER in os.environ:  # Each worker counts in a file there.
            self._shown = CollectorRegistry()
            MultiProcessCollector(self._shown)  # type: ignore[no-untyped-call]
        self._shown.register(_Monitoring(status))

    def count_request(self, code: int, seconds: float) -> None:
        self._requests.labels(code).inc()
        self._seconds.observe(seconds)

    def count_predictions(self, predictions: list[dict[str, Any]]) -> None:
        self._items.inc(len(predictions))
        if self._classes:
            for label, count in Tally(one["label"] for one in predictions).items():
                self._labels.labels(label).inc(count)

    def text(self) -> bytes:
        return generate_latest(self._shown)


# What one worker does with a request, apart from HTTP.


class ModelFault(Exception):
    """The model failed, and the request is not to blame."""


class Service:
    def __init__(self, options: Options, endpoint: Endpoint) -> None:
        self._watch = watch = options.watch
        self._inbox = watch and Inbox(watch)
        self._stored = StoredColumns(endpoint, watch.estimator_columns if watch else ())
        self._keeping_problem: str | None = None
        self._endpoint, classes = endpoint, endpoint.predictor.model.classes
        self.metrics = Metrics(classes, self.status)
        self.log = RequestLog([*endpoint.example.columns, *classes])
        self._trial = trial_request(Run(options.run), endpoint)  # It also warms the model up.
        self.is_broken = False

    def try_model(self) -> bool:
        """Return whether the model still answers the request that it answered at the start."""
        try:
            if self._trial is not None:
                self._endpoint.answer(self._trial)
            self.is_broken = False
        except Exception:
            self.is_broken = True
        return not self.is_broken

    def _predicted(self, sent: Sent) -> tuple[pd.DataFrame, list[str]]:
        try:
            return self._endpoint.answer(sent)
        except Exception as error:
            is_refusal = isinstance(error, AcclimateError) and not is_code_fault(error.__cause__)
            if self.try_model() and is_refusal:
                raise
            raise ModelFault from error.__cause__ or error

    def answer(self, body: Body) -> bytes:
        reading = self._endpoint.reading
        sent = self._endpoint.accepted(decoded := body.decoded(reading.id_column))
        table, warnings = self._predicted(sent)
        is_table = isinstance(decoded, pd.DataFrame)
        if is_table and isinstance(sent, list) and not reading.has_rows_of_steps:
            # Files or arrays came in a column, and were taken from it without their ids.
            margins = replace(set_aside(decoded, reading)[1], index=decoded.index)
            table = margins.restored(table, np.arange(len(table)))
        predictions = as_records(table)
        self.metrics.count_predictions(predictions)
        if self._inbox:
            stored = self._stored.of(sent) if isinstance(sent, pd.DataFrame) else sent
            has_columns = is_table or isinstance(sent, pd.DataFrame)
            self._keep(Body.of_sent(stored) if has_columns else body, form_of(sent), len(table))
        answer: dict[str, Any] = {"predictions": predictions}
        if warnings:
            answer["warnings"] = warnings
            self.metrics.warnings.inc(len(warnings))
        for message in warnings:
            self.log.warning(message)
        return as_json(answer).encode()

    def _keep(self, body: Body, form: str, items: int) -> None:
        assert self._inbox
        try:
            self._inbox.add(body, form, items)
        except AcclimateError as error:
            self.metrics.not_kept.inc(items)
            if self._keeping_problem is None:
                warn(
                    f"{error} Serving goes on, but inputs are not kept or monitored. Make room, "
                    "raise --keep-mb, or name another folder with --keep-in."
                )
            self._keeping_problem = str(error)
        else:
            if self._keeping_problem:
                say("Inputs are being kept again.")
            self._keeping_problem = None

    def status(self) -> dict[str, Any]:
        """The last batch's result as `monitor --json` gives it, and the state of the watch."""
        if not (self._watch and self._inbox):
            return {"status": None, "monitoring": None}
        progress, problem = Progress.read(self._watch), self._keeping_problem
        try:
            waiting = self._inbox.waiting()
        except AcclimateError as error:
            waiting, problem = 0, str(error)
        state = {
            "every": self._watch.every,
            "waiting": waiting,
            "batches": progress.batches,
            "skipped": progress.skipped,
            "last_batch": progress.last_batch,
            "problem": problem or progress.problem,
        }
        return {"status": None, **progress.result, "monitoring": state}
