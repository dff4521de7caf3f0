"""The label-free estimate of accuracy, for a batch that a finished run has not seen."""

from typing import Any

import numpy as np

from acclimate.geometry.scaling import sample
from acclimate.runs.summary import Estimate
from acclimate.saved.features import Sample
from acclimate.saved.loaded_run import LoadedRun
from acclimate.selection.by_metric import with_rule
from acclimate.selection.estimate import estimate
from acclimate.selection.outputs import SAMPLE_ITEMS, Comparison, HeldOut, ModelOutputs
from acclimate.selection.signals import measure
from acclimate.tasks.classification.metrics import score

SIMULATED_LABELS = 20_000


def like_the_runs_own(loaded: LoadedRun, count: int) -> Estimate:
    """For `count` more items from where the run's own came."""
    accuracy, (low, high) = loaded.summary.estimated_accuracy, loaded.summary.estimated_interval
    smoothed = (accuracy * count + 2) / (count + 4)
    chance = 2 * np.sqrt(smoothed * (1 - smoothed) / count)
    below, above = (float(np.hypot(reach, chance)) for reach in (accuracy - low, high - accuracy))
    return Estimate(
        accuracy=accuracy, interval=(max(0.0, accuracy - below), min(1.0, accuracy + above))
    )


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


def after_a_shift(loaded: LoadedRun, batch: Sample) -> Estimate:
    """It starts from where accuracy was last measured: the target, or else the source."""
    summary, stored, name = loaded.summary, loaded.stored, loaded.delivered
    if not (count := summary.measured.labelled if summary.measured else summary.cross_validated):
        names = "baseline", summary.models.get("adapted", "baseline")
        comparison = _evidence(loaded, names, stored.source, stored.labels, stored.held_out, batch)
        likeliest = estimate(measure(comparison), summary.delivered)
        guesses = getattr(comparison, summary.delivered).probabilities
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


def expected_metric(loaded: LoadedRun, batch: Sample) -> dict[str, Any] | None:
    """The user's metric, were labels drawn from the model's probabilities. None for accuracy."""
    model = loaded.models[loaded.delivered]
    if (aim := model.decision).metric == "accuracy":
        return None
    chances = model.on_features(batch.features[loaded.delivered])
    chances = np.tile(chances, (-(-SIMULATED_LABELS // len(chances)), 1))
    levels = np.random.default_rng(0).random((len(chances), 1))
    labels = (chances.cumsum(1)[:, :-1] < levels).sum(1)
    found = score(aim.metric, aim.positive, chances, aim.choose(chances), labels)
    return {
        "name": aim.metric,
        "positive": loaded.summary.decision.positive,
        "score": found,
    }
