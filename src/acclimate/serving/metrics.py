"""GET /metrics, for Prometheus. No label holds anything that a client wrote."""

import os
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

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
