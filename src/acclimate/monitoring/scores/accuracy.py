"""A classifier's accuracy on a batch that its run has not seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from acclimate.geometry.scaling import sample
from acclimate.labelling.confidence import stream_interval
from acclimate.labelling.intervals import Interval
from acclimate.monitoring.harm import Harm, judge_harm
from acclimate.monitoring.scores.base import Score, Scored
from acclimate.runs.summary import Estimate
from acclimate.runtime.wording import counted
from acclimate.saved.features import Sample
from acclimate.saved.loaded_run import LoadedRun
from acclimate.selection.by_metric import with_rule
from acclimate.selection.estimate import estimate
from acclimate.selection.outputs import SAMPLE_ITEMS, Comparison, HeldOut, ModelOutputs
from acclimate.selection.signals import measure
from acclimate.tasks.classification.metrics import score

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
