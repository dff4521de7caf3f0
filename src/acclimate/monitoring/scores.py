"""A classifier's accuracy on a batch that its run has not seen."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from acclimate.adapters.scaling import MOST_DOUBT
from acclimate.console import amount, counted
from acclimate.labels.harm import Harm, judge_harm
from acclimate.labels.intervals import Interval, error_estimate, largest_error, stream_interval
from acclimate.models.feature_space import sample
from acclimate.models.learners.base import FeatureSet
from acclimate.models.tasks.metrics import score
from acclimate.models.tasks.regression import as_regression, scores
from acclimate.selection.regression import LUCK, UNSEEN_BIAS, WIDENING, misleading, unfamiliar_moves
from acclimate.selection.verdict import (
    SAMPLE_ITEMS,
    Comparison,
    HeldOut,
    ModelOutputs,
    estimate,
    measure,
    with_rule,
)
from acclimate.store.features import LoadedRun, Sample
from acclimate.store.summary import Estimate

# What differs by task in judging a batch.


@dataclass(frozen=True)
class Scored:
    """A batch's labelled items, in random order."""

    predictions: np.ndarray
    truth: np.ndarray
    count: int
    """Of all its items."""
    is_random: bool
    """False if the user picked some of them."""


@dataclass(frozen=True)
class Score(ABC):
    """That of a run's delivered model."""

    name: ClassVar[str]
    """The field of `Estimate` that holds it."""

    loaded: LoadedRun

    @property
    @abstractmethod
    def categories(self) -> list[str]:
        """Into which predictions fall, so that their shares can be compared."""

    @abstractmethod
    def predicted(self, features: np.ndarray) -> np.ndarray:
        """Each item's category."""

    @abstractmethod
    def unmoved(self, count: int) -> Estimate:
        """For `count` more items from where the run's own came."""

    @abstractmethod
    def after_a_shift(self, batch: Sample) -> Estimate: ...

    @abstractmethod
    def serious_loss(self, estimate: Estimate) -> str | None:
        """A sentence, if it is far worse than the run's own."""

    @abstractmethod
    def suits_the_source(self) -> bool:
        """A model that was moved to its target may have left the source behind."""

    def expected_metric(self, batch: Sample) -> dict[str, Any] | None:
        return None

    @abstractmethod
    def losses(self, scored: Scored) -> np.ndarray: ...

    @abstractmethod
    def measured(self, losses: np.ndarray) -> Estimate: ...

    @abstractmethod
    def measured_metric(self, scored: Scored) -> dict[str, Any] | None:
        """The user's metric, where that is not this score."""

    @abstractmethod
    def limit(self, tolerance: float) -> float:
        """The mean loss beyond which there is harm."""

    @abstractmethod
    def harm(
        self, batches: Sequence[np.ndarray], count: int, tests: Sequence[int], tolerance: float
    ) -> Harm:
        """As `judge_harm`."""

    @abstractmethod
    def written(self, value: float) -> str: ...

    @abstractmethod
    def written_loss(self, tolerance: float) -> str:
        """Completes "a loss of more than ..."."""


# A classifier's accuracy on a batch that its run has not seen.

SIMULATED_LABELS = 20_000
SERIOUS_LOSS = 0.1


def _evidence(
    loaded: LoadedRun,
    names: tuple[str, str],
    known: Sample,
    labels: np.ndarray,
    held_out: HeldOut,
    batch: Sample,
) -> Comparison:
    """`names` are the models that stand as the source-only and the adapted one."""
    classes = len(loaded.summary.classes)
    some = sample(np.arange(len(labels)), SAMPLE_ITEMS)

    def outputs(name: str) -> ModelOutputs:
        features = sample(batch.features[name], SAMPLE_ITEMS)
        guesses = loaded.models[name].on_features(features)
        guesses = np.pad(guesses, ((0, 0), (0, classes - guesses.shape[1])))
        return ModelOutputs(known.features[name][some], features, guesses)

    before, after = map(outputs, names)
    encoder = loaded.models[names[0]].encoder
    measured = encoder.columns.measured(encoder.width) if encoder.columns else None
    return Comparison(before, after, labels[some], held_out, None, measured)


class Accuracy(Score):
    name = "accuracy"

    @property
    def categories(self) -> list[str]:
        return self.loaded.summary.classes

    def _names(self, predictions: np.ndarray) -> np.ndarray:
        model = self.loaded.model
        return np.asarray(np.array(model.classes, object)[model.task.labels(predictions)])

    def predicted(self, features: np.ndarray) -> np.ndarray:
        return self._names(self.loaded.model.on_features(features))

    def unmoved(self, count: int) -> Estimate:
        summary = self.loaded.summary
        accuracy, (low, high) = summary.estimated_accuracy, summary.estimated_interval
        smoothed = (accuracy * count + 2) / (count + 4)
        chance = 2 * np.sqrt(smoothed * (1 - smoothed) / count)
        below, above = np.hypot([accuracy - low, high - accuracy], chance).tolist()
        return Estimate(
            accuracy=accuracy, interval=(max(0.0, accuracy - below), min(1.0, accuracy + above))
        )

    def after_a_shift(self, batch: Sample) -> Estimate:
        """It starts from where accuracy was last measured: the target, or else the source."""
        loaded = self.loaded
        summary, stored, name = loaded.summary, loaded.stored, loaded.delivered
        count = summary.measured.labelled if summary.measured else summary.cross_validated
        if not count:
            names = "baseline", summary.models.get("adapted", "baseline")
            comparison = _evidence(
                loaded, names, stored.source, stored.labels, stored.held_out, batch
            )
            likeliest = estimate(measure(comparison), summary.runnable)
            guesses = getattr(comparison, summary.runnable).probabilities
            return with_rule(likeliest, loaded.models[name].decision, guesses)
        guesses = loaded.models[name].on_features(stored.target.features[name])
        own = HeldOut(guesses, guesses.argmax(1))
        comparison = _evidence(loaded, ("baseline", name), stored.target, own.labels, own, batch)
        after = comparison.adapted.probabilities
        known = {
            "source_accuracy": summary.estimated_accuracy,
            "held_out_items": count,
            "lost_confidence": float(guesses.max(1).mean() - after.max(1).mean()),
        }
        return estimate(measure(comparison) | known, "adapted")

    def serious_loss(self, estimate: Estimate) -> str | None:
        if (loss := self.loaded.summary.estimated_accuracy - estimate.accuracy) < SERIOUS_LOSS:
            return None
        return f"The estimated accuracy fell by {100 * loss:.0f} points."

    def suits_the_source(self) -> bool:
        loaded, classes = self.loaded, np.array(self.categories, object)
        predicted = self.predicted(loaded.stored.source.features[loaded.delivered])
        right = np.mean(predicted == classes[loaded.stored.labels])
        return bool(right > loaded.summary.estimated_accuracy - SERIOUS_LOSS / 2)

    def _metric(self, predictions: np.ndarray, truth: np.ndarray) -> dict[str, Any] | None:
        aim, rule = self.loaded.model.decision, self.loaded.summary.decision
        if aim.metric == "accuracy":
            return None
        found = score(aim.metric, aim.positive, predictions, aim.choose(predictions), truth)
        return {"name": aim.metric, "positive": rule.positive, "score": found}

    def expected_metric(self, batch: Sample) -> dict[str, Any] | None:
        """Were labels drawn from the model's probabilities."""
        model = self.loaded.model
        chances = model.on_features(batch.features[self.loaded.delivered])
        chances = np.tile(chances, (-(-SIMULATED_LABELS // len(chances)), 1))
        return self._metric(chances, model.task.drawn(chances, np.random.default_rng(0)))

    def losses(self, scored: Scored) -> np.ndarray:
        return np.asarray(self._names(scored.predictions) != scored.truth, float)

    def measured(self, losses: np.ndarray) -> Estimate:
        return stream_interval(1 - losses).as_accuracy()

    def measured_metric(self, scored: Scored) -> dict[str, Any] | None:
        return self._metric(scored.predictions, self.loaded.model.task.encode_stored(scored.truth))

    def limit(self, tolerance: float) -> float:
        return 1 - self.loaded.summary.estimated_accuracy + tolerance

    def harm(
        self, batches: Sequence[np.ndarray], count: int, tests: Sequence[int], tolerance: float
    ) -> Harm:
        low, high = self.loaded.summary.estimated_interval
        stated = Interval(self.limit(0), 1 - high, 1 - low)
        return judge_harm(batches, count, tests, stated, tolerance)

    def written(self, value: float) -> str:
        return f"{value:.0%}"

    def written_loss(self, tolerance: float) -> str:
        return counted(100 * tolerance, "point")


# The mean absolute error of a model of a number, on a batch that its run has not seen.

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


# Each task's score.

_SCORES: dict[str, type[Score]] = {"classification": Accuracy, "regression": Error}


def score_of(loaded: LoadedRun) -> Score:
    return _SCORES[loaded.summary.task](loaded)
