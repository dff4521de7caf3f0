"""What one worker does with a request, apart from HTTP: it answers, counts, logs and stores."""

import os
import re
import threading
import time
import traceback
from collections import Counter as Tally
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from acclimate.console import say, warn
from acclimate.data.items import set_aside
from acclimate.deploy.endpoint import Endpoint, target_sample
from acclimate.deploy.operating_point import OperatingPoint
from acclimate.deploy.requests import JSON, Body, Cells, Row, Sent, as_json, as_records
from acclimate.deploy.serve.watch import Inbox, Watch, form_of, storable
from acclimate.errors import AcclimateError
from acclimate.store.run import Run, Which

SECONDS_BETWEEN_REPEATS, MOST_ENTRIES = 600, 20
"""In each period the log repeats no message, and has at most this many messages."""
LONGEST_ROW = 16_384
"""The largest body, in bytes, that is parsed as a single row. That blocks the event loop."""
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
GAUGES = {
    "shift": "How much the last batch differs from the run's data. 0 means no shift.",
    "unknown_share": "The share of the last batch that is unlike anything the run has seen.",
    "estimated_accuracy": "The accuracy on the last batch, estimated without labels.",
    "estimated_error": "The mean absolute error on the last batch, estimated without labels.",
}
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1""", re.DOTALL)


class Options(NamedTuple):
    """What the user asked of the server, in a form that its workers can be given."""

    run: Path
    model: Which
    point: OperatingPoint
    """Resolved once, so that a worker which starts after an audit answers like the others."""
    probabilities: bool
    most_body_bytes: int
    watch: Watch | None

    def endpoint(self) -> Endpoint:
        return Endpoint.of_run(Run(self.run), self.model).at(self.point)


# Deciding whether a failure is the model's fault or the client's.


def _is_code_fault(error: BaseException | None) -> bool:
    """Return whether `error` comes from the code or the system, and so quotes no client's value."""
    if isinstance(getattr(error, "obj", None), pd.DataFrame | pd.Series):
        return False  # pandas raises AttributeError for a missing column.
    return isinstance(error, AttributeError | ImportError | NameError | MemoryError | OSError)


def _target_rows(run: Run, columns: Iterable[str]) -> pd.DataFrame | None:
    """Return a few rows of the run's target, if it is still there and has all of `columns`."""
    if not ((items := target_sample(run)) and isinstance(items.content, pd.DataFrame)):
        return None
    parts = [part for part in (items.content, items.metadata.aside) if part is not None]
    rows = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
    return rows if set(columns) <= set(rows.columns) else None


def _failure(endpoint: Endpoint, sent: Sent) -> BaseException | None:
    """Return what goes wrong when the model answers a request, if anything."""
    try:
        endpoint.answer(sent)
    except Exception as error:  # A library of another version may raise anything.
        return error.__cause__ or error
    return None


def trial_request(run: Run, endpoint: Endpoint) -> Sent | None:
    """Return a request that the model answers, or raise if the model is broken.

    The user's estimator may have good reason to refuse a made-up row, so it is then tried on real
    rows. If there are none, the result may be None, which means that the model is untested.
    """
    if not (failure := _failure(endpoint, example := endpoint.accepted(endpoint.example))):
        return example
    changes = []
    for name, then in run.summary().versions.items():
        with suppress(PackageNotFoundError):
            if name not in ("python", "acclimate") and (now := version(name)) != then:
                changes.append(f"{name} {then} (now {now})")
    if (estimator := endpoint.model.encoder.user_estimator) and estimator.usage.form:
        rows = _target_rows(run, estimator.usage.form.columns)
        if rows is None and not (changes or _is_code_fault(failure)):
            return None
        if rows is not None and not (failure := _failure(endpoint, rows)):
            return rows
    remedy = "Restore the libraries and any code of your own that the run was made with"
    if changes:
        remedy = f"The run was made with {', '.join(changes)}. Install the earlier versions"
    raise AcclimateError(
        f"The model in {run.folder} cannot answer, so the server was not started. It fails with "
        f"{type(failure).__name__}: {str(failure).rstrip('.')}. {remedy}, or train the model again."
    ) from failure


class RequestLog:
    """Logs warnings and faults, without any client's values and without repeating itself."""

    def __init__(self, names: Iterable[str]) -> None:
        """`names` are the model's columns and classes. Any other quoted text is hidden."""
        self._quotable, self._lock = set(map(repr, names)), threading.Lock()
        self._period, self._logged = 0, set[str]()

    def _masked(self, message: str) -> str:
        masked = _QUOTED.sub(lambda hit: hit[0] if hit[0] in self._quotable else "'...'", message)
        return " ".join(masked.split())

    def _is_new(self, kind: str) -> bool:
        with self._lock:
            if (period := int(time.monotonic() // SECONDS_BETWEEN_REPEATS)) != self._period:
                self._period, self._logged = period, set()
            if is_new := kind not in self._logged and len(self._logged) < MOST_ENTRIES:
                self._logged.add(kind)
            return is_new

    def warning(self, message: str) -> None:
        """Log a warning that a client got, unless one in the same words was logged lately."""
        if self._is_new(re.sub(r"[\W\d]", "", _QUOTED.sub("", message))):
            warn(f"A client got this warning: {self._masked(message)}")

    def fault(self, error: BaseException) -> None:
        """Log a fault with its traceback, unless one from the same place was logged lately."""
        error = error.__cause__ or error
        if self._is_new(places := "".join(traceback.format_tb(error.__traceback__))):
            message = str(error) if _is_code_fault(error) else self._masked(str(error))
            say(f"A request failed:\n{places}{type(error).__name__}: {message}")


class Service(Collector):
    """One worker's model, with its log, its inbox and its metrics for Prometheus.

    No label of a metric holds anything that a client wrote.
    """

    def __init__(self, options: Options, endpoint: Endpoint) -> None:
        self._options, self._endpoint = options, endpoint
        self._inbox = options.watch and Inbox(options.watch)
        self._trial = trial_request(Run(options.run), endpoint)  # It also warms the model up.
        self.is_broken = False
        self._stored_places = lru_cache(self._places_to_store)
        self.log = RequestLog([*endpoint.example.columns, *endpoint.model.classes])

        ours = self._registry = CollectorRegistry()
        self._requests = Counter(
            "acclimate_requests", "Requests by status.", ["code"], registry=ours
        )
        self._seconds = Histogram(
            "acclimate_request_seconds", "Seconds taken to answer.", buckets=SECONDS, registry=ours
        )
        self._items = Counter("acclimate_predictions", "Items answered.", registry=ours)
        self._labels = Counter("acclimate_labels", "Items by class.", ["label"], registry=ours)
        self._warnings = Counter("acclimate_warnings", "Warnings sent to clients.", registry=ours)
        self._not_kept = Counter("acclimate_not_kept", "Items not stored.", registry=ours)
        if SHARED_FOLDER in os.environ:  # Each worker counts in a file there.
            self._registry = CollectorRegistry()
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        self._registry.register(self)

    def try_model(self) -> bool:
        """Return whether the model still answers the request that it answered at the start."""
        if self._trial is not None:
            self.is_broken = _failure(self._endpoint, self._trial) is not None
        return not self.is_broken

    def answer(self, body: Body) -> bytes:
        """Return the JSON of the answer. Only a mistake of the client raises `AcclimateError`."""
        endpoint, reading = self._endpoint, self._endpoint.reading
        sent = endpoint.accepted(decoded := body.decoded(reading.id_column))
        try:
            table, warnings = endpoint.answer(sent, self._options.probabilities)
        except Exception as error:
            is_refusal = isinstance(error, AcclimateError) and not _is_code_fault(error.__cause__)
            if self.try_model() and is_refusal:
                raise
            raise RuntimeError("The model failed.") from error.__cause__ or error
        is_table = isinstance(decoded, pd.DataFrame)
        if is_table and isinstance(sent, list) and not reading.has_rows_of_steps:
            # Files or arrays came in a column, and were taken from it without their ids.
            metadata = replace(set_aside(decoded, reading)[1], index=decoded.index)
            table["id"] = metadata.own_ids(np.arange(len(table)), table["id"])
        if inbox := self._inbox:
            if is_table or isinstance(sent, pd.DataFrame):
                body = Body.of(storable(endpoint, sent, inbox.watch.estimator_columns))
            self._not_kept.inc(inbox.add([body], form_of(sent), len(table)))

        self._count(table["label"])
        return self._written(as_records(table), warnings)

    def single_row(self, body: Body) -> Row | None:
        """Return the request as a row that can share a batch with others, if it is one."""
        reader, is_parquet = self._endpoint.row_reader, "parquet" in body.content_type.lower()
        if not reader or is_parquet or len(body.content) > LONGEST_ROW:
            return None
        cells = body.parsed(self._endpoint.reading.id_column)
        return reader.read(cells) if isinstance(cells, Cells) else None

    def answer_rows(self, rows: list[Row]) -> list[bytes]:
        """Predict for the rows as one batch, and return what `answer` would for each."""
        predictions = self._endpoint.model.on_features(np.array([row.features for row in rows]))
        found = self._endpoint.columns(predictions, self._options.probabilities)
        columns = {name: values.tolist() for name, values in found.items()}
        if self._inbox:
            self._not_kept.inc(self._inbox.add(list(map(self._storable_row, rows)), "rows", 1))
        self._count(columns["label"])
        ids = (one if one == one else None for row in rows for one in row.ids)
        records = zip(ids, *columns.values(), strict=True)
        return [
            self._written([dict(zip(("id", *columns), record, strict=True))], row.warnings)
            for row, record in zip(rows, records, strict=True)
        ]

    def _places_to_store(self, *names: str) -> dict[str, Any]:
        """Return the place in a row of each column that is stored, or None if it is emptied."""
        places = Cells(list(names), [list(range(len(names)))]).frame()
        return as_records(storable(self._endpoint, places))[0]

    def _storable_row(self, row: Row) -> Body:
        places, (cells,) = self._stored_places(*row.sent.columns), row.sent.rows
        kept = {name: None if place is None else cells[place] for name, place in places.items()}
        return Body(JSON, as_json({"dataframe_records": [kept]}).encode())

    def _count(self, labels: Collection[str]) -> None:
        self._items.inc(len(labels))
        for label, count in Tally(labels if self._endpoint.model.classes else ()).items():
            self._labels.labels(label).inc(count)

    def _written(self, predictions: list[dict[str, Any]], warnings: list[str]) -> bytes:
        for message in warnings:
            self._warnings.inc()
            self.log.warning(message)
        said = {"warnings": warnings} if warnings else {}
        return as_json({"predictions": predictions} | said).encode()

    def status(self) -> dict[str, Any]:
        """Return the last batch's result, as `monitor --json` gives it, and any problems."""
        return self._inbox.status() if self._inbox else {"status": None, "monitoring": None}

    def count_request(self, code: int, seconds: float) -> None:
        self._requests.labels(code).inc()
        self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """Yield the status as metrics. Prometheus' registry calls this."""
        status = self.status()
        if not (watch := status["monitoring"]):
            return
        yield CounterMetricFamily("acclimate_batches", "Batches monitored.", watch["batches"])
        yield GaugeMetricFamily("acclimate_waiting", "Items not yet monitored.", watch["waiting"])
        words = GaugeMetricFamily("acclimate_status", "The last batch's status.", labels=["status"])
        for word in ("ok", "audit", "update") if status["status"] else ():
            words.add_metric([word], word == status["status"])
        yield words
        for key, meaning in GAUGES.items():
            if status.get(key) is not None:
                yield GaugeMetricFamily(f"acclimate_{key}", meaning, status[key])

    def metrics(self) -> bytes:
        return generate_latest(self._registry)
