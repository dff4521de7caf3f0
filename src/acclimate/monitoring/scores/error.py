"""The mean absolute error of a model of a number, on a batch that its run has not seen."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from acclimate.adapters.regression.scaling import MOST_DOUBT
from acclimate.labelling.intervals import Interval
from acclimate.labelling.regression.intervals import error_estimate, largest_error
from acclimate.learners.feature_set import FeatureSet
from acclimate.monitoring.harm import Harm, judge_harm
from acclimate.monitoring.scores.base import Score, Scored
from acclimate.runs.summary import Estimate
from acclimate.runtime.wording import amount
from acclimate.saved.features import Sample
from acclimate.selection.regression.diagnosis import misleading, unfamiliar_moves
from acclimate.selection.regression.estimate import LUCK, UNSEEN_BIAS, WIDENING
from acclimate.tasks.regression.metrics import scores
from acclimate.tasks.regression.task import as_regression

BANDS = 5
SERIOUS_GROWTH = 2
CAP = 4
"""The test of harm needs bounded losses, so errors count up to this many times the stated one."""


class Error(Score):
    name = "error"

    def _numbers(self, features: np.ndarray) -> np.ndarray:
        return self.loaded.model.task.labels(self.loaded.model.on_features(features))

    @property
    def _known(self) -> np.ndarray:
        """The features of the items for which the run states its error."""
        stored = self.loaded.stored
        known = stored.target if len(stored.positions) else stored.source
        return known.features[self.loaded.delivered]

    @cached_property
    def _edges(self) -> np.ndarray:
        """Rounded as they are written, so that each band has a name of its own."""
        edges = np.quantile(self._numbers(self._known), np.arange(1, BANDS) / BANDS)
        return np.unique([float(amount(edge).replace(",", "")) for edge in edges])

    @property
    def categories(self) -> list[str]:
        edges = list(map(amount, self._edges))
        between = (f"{low} to {high}" for low, high in pairwise(edges))
        return [f"up to {edges[0]}", *between, f"over {edges[-1]}"]

    def predicted(self, features: np.ndarray) -> np.ndarray:
        bands = np.searchsorted(self._edges, self._numbers(features))
        return np.asarray(np.array(self.categories, object)[bands])

    def unmoved(self, count: int) -> Estimate:
        """An absolute error varies by about its own mean."""
        summary = self.loaded.summary
        error, (low, high) = summary.estimated_error, summary.estimated_interval
        below, above = np.hypot([error - low, high - error], 2 * error / count**0.5).tolist()
        return Estimate(error=error, interval=(max(0.0, error - below), error + above))

    def after_a_shift(self, batch: Sample) -> Estimate:
        """The run's own error, grown as `adapt` would expect from the run's target to the batch."""
        model, known, summary = self.loaded.model, self._known, self.loaded.summary
        task, rows = as_regression(model.task), batch.features[self.loaded.delivered]
        domain = np.zeros(len(known), int)
        data = FeatureSet(known, self._numbers(known), domain, rows, task, model.encoder.columns)
        doubt = misleading(data, model.head, unfamiliar_moves(data, model.head))
        bias, usual = doubt * (doubt >= MOST_DOUBT), task.deviation + 1e-9
        widening = 1 + WIDENING * data.shift.size
        growth, worst = np.hypot(
            widening, np.array([bias, np.hypot(UNSEEN_BIAS, 2 * bias)]) / usual
        )
        low, high = summary.estimated_interval
        return Estimate(error=summary.estimated_error * growth, interval=(LUCK * low, high * worst))

    def serious_loss(self, estimate: Estimate) -> str | None:
        if estimate.error <= SERIOUS_GROWTH * (stated := self.loaded.summary.estimated_error):
            return None
        return f"The estimated error grew from {amount(stated)} to {amount(estimate.error)}."

    def suits_the_source(self) -> bool:
        loaded = self.loaded
        errors = (
            self._numbers(loaded.stored.source.features[loaded.delivered]) - loaded.stored.labels
        )
        return bool(np.abs(errors).mean() <= loaded.summary.estimated_interval[1])

    def losses(self, scored: Scored) -> np.ndarray:
        predicted = self.loaded.model.task.labels(scored.predictions)
        return np.asarray(np.abs(predicted - scored.truth.astype(float)))

    def measured(self, losses: np.ndarray) -> Estimate:
        task = self.loaded.models["baseline"].task
        return error_estimate(losses, largest_error(task, self.loaded.stored, losses))

    def measured_metric(self, scored: Scored) -> dict[str, Any] | None:
        task = as_regression(self.loaded.model.task)
        found = scores(task.labels(scored.predictions), scored.truth.astype(float))[task.metric]
        return None if task.metric == "mae" else {"name": task.metric, "score": found}

    def limit(self, tolerance: float) -> float:
        return self.loaded.summary.estimated_error * (1 + tolerance)

    def harm(
        self, batches: Sequence[np.ndarray], count: int, tests: Sequence[int], tolerance: float
    ) -> Harm:
        summary = self.loaded.summary
        error, (low, high) = summary.estimated_error, summary.estimated_interval
        cap = CAP * high + 1e-300
        capped = [(losses / cap).clip(max=1) for losses in batches]
        stated = Interval(error / cap, low / cap, high / cap)
        found = judge_harm(capped, count, tests, stated, tolerance * error / cap)
        is_hidden = found == "ruled_out" and batches[-1].mean() > self.limit(tolerance)
        return "unknown" if is_hidden else found

    def written(self, value: float) -> str:
        return amount(value)

    def written_loss(self, tolerance: float) -> str:
        return f"{tolerance:.0%}"
