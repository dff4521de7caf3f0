"""The label-free estimate of accuracy, for a batch that a finished run has not seen."""

from typing import Any

import numpy as np

from acclimate.decisions.metrics import score
from acclimate.geometry.chart import sample
from acclimate.pipeline.standing import Standing
from acclimate.pipeline.stored_features import Sample, classified
from acclimate.recipe.plan import VERDICT_ITEMS
from acclimate.stages.solved.problem import Problem
from acclimate.verdict.by_metric import with_rule
from acclimate.verdict.estimate import Estimate, estimate
from acclimate.verdict.evidence import Evidence, HeldOut, Sight
from acclimate.verdict.signals import measure

SIMULATED_LABELS = 20_000


def like_the_runs_own(standing: Standing, count: int) -> Estimate:
    """For `count` more items from where the run's own came."""
    accuracy, (low, high) = (standing.summary[f"estimated_{k}"] for k in ("accuracy", "interval"))
    smoothed = (accuracy * count + 2) / (count + 4)
    chance = 2 * np.sqrt(smoothed * (1 - smoothed) / count)
    below, above = (float(np.hypot(reach, chance)) for reach in (accuracy - low, high - accuracy))
    return Estimate(accuracy, (max(0.0, accuracy - below), min(1.0, accuracy + above)))


def _evidence(
    standing: Standing,
    names: tuple[str, str],
    known: Sample,
    labels: np.ndarray,
    held_out: HeldOut,
    batch: Sample,
) -> Evidence:
    """`names` are the models that stand as the source-only and the adapted one."""
    classes = len(standing.summary["classes"])
    some = sample(np.arange(len(labels)), VERDICT_ITEMS)

    def sight(name: str) -> Sight:
        features = sample(batch.features[name], VERDICT_ITEMS)
        guesses = classified(standing.models[name], features)
        guesses = np.pad(guesses, ((0, 0), (0, classes - guesses.shape[1])))
        return Sight(known.features[name][some], features, guesses)

    before, after = map(sight, names)
    columns, labels = standing.models[names[0]].columns, labels[some]
    problem = Problem(before.source, labels, 0 * labels, before.target, classes, columns)
    return Evidence(before, after, labels, held_out, None, problem.measured if columns else None)


def after_a_shift(standing: Standing, batch: Sample) -> Estimate:
    """It starts from where accuracy was last measured: the target, or else the source."""
    summary, stored, name = standing.summary, standing.stored, standing.delivered
    count = summary["audit"]["labelled"] if "before_audit" in summary else 0
    if not (count := count or summary.get("cross_validated")):
        names = "baseline", summary["models"].get("adapted", "baseline")
        evidence = _evidence(standing, names, stored.source, stored.labels, stored.held_out, batch)
        likeliest = estimate(measure(evidence), summary["delivered"])
        guesses = getattr(evidence, summary["delivered"]).probabilities
        return with_rule(likeliest, standing.models[name].decision, guesses)
    guesses = classified(standing.models[name], stored.target.features[name])
    own = HeldOut(guesses, guesses.argmax(1))
    evidence = _evidence(standing, ("baseline", name), stored.target, own.labels, own, batch)
    after = evidence.adapted.probabilities
    known = {
        "source_accuracy": summary["estimated_accuracy"],
        "held_out_items": count,
        "lost_confidence": float(guesses.max(1).mean() - after.max(1).mean()),
    }
    return estimate(measure(evidence) | known, "adapted")


def expected_metric(standing: Standing, batch: Sample) -> dict[str, Any] | None:
    """The user's metric, were labels drawn from the model's probabilities. None for accuracy."""
    model = standing.models[standing.delivered]
    if (aim := model.decision).metric == "accuracy":
        return None
    chances = classified(model, batch.features[standing.delivered])
    chances = np.tile(chances, (-(-SIMULATED_LABELS // len(chances)), 1))
    levels = np.random.default_rng(0).random((len(chances), 1))
    labels = (chances.cumsum(1)[:, :-1] < levels).sum(1)
    found = score(aim.metric, aim.positive, chances, aim.choose(chances), labels)
    return {
        "name": aim.metric,
        "positive": standing.summary["decision"]["positive"],
        "score": found,
    }
