"""Scoring predictions against labels, for an audit, an update and a monitored batch alike.

All three work with each item's *loss*, which the run's task defines: 1 for a wrong class, or the
absolute error of a number. `Scorer` turns mean losses into the figures and words that users see.
A metric that is not a mean of losses, such as F1 or AUC, has its own intervals here too.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from acclimate.console import amount
from acclimate.data.domains import class_numbers
from acclimate.data.label_files import CANNOT_TELL
from acclimate.labels.intervals import Interval, stream_interval
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.metrics import Decision, checked_metric, weighted_scores
from acclimate.report.headline import metric_title
from acclimate.store.features import LoadedRun, StoredFeatures
from acclimate.store.model_files import load_task
from acclimate.store.run import Run
from acclimate.store.summary import LEVEL, Estimate, Summary

FEWEST_LABELS = 10
"""With fewer random labels, no measurement is reported."""
FEWEST_POSITIVES = 5
"""With fewer labels of the positive class, its metric is not measured."""
DRAWS, MOST_CELLS = 2000, 4_000_000
"""How often the unlabelled items are simulated, unless that takes more weights than this."""
LEAST_MARGIN = 0.001
"""Saved probabilities are rounded, which can break a tie between two equal rankings."""
IMAGINED = 8
"""Each stratum gets this many made-up labels, half of which say that the model is wrong. Together
they weigh as much as one real label. This is Jeffreys' prior."""


@dataclass(frozen=True)
class Scorer:
    """Scores the predictions of one run's models."""

    summary: Summary
    task: Task
    """The baseline's."""
    stored: StoredFeatures | None

    @classmethod
    def of(cls, loaded: LoadedRun) -> "Scorer":
        return cls(loaded.summary, loaded.models["baseline"].task, loaded.stored)

    @classmethod
    def of_run(cls, run: Run, summary: Summary) -> "Scorer":
        """Return a run's scorer without loading its models."""
        stored = None if summary.classes else StoredFeatures.of(run)
        return cls(summary, load_task(run / "models/baseline"), stored)

    def losses(self, predicted: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Return the loss of each predicted label, or NaN where the labeller could not tell."""
        is_label, losses = answers != CANNOT_TELL, np.full(len(answers), np.nan)
        losses[is_label] = self.task.losses(predicted[is_label], answers[is_label])
        return losses

    @property
    def name(self) -> str:
        """The field of `Estimate` that holds the score."""
        return self.task.score_name

    @property
    def is_by_loss(self) -> bool:
        """Whether the run's metric is that score, and so follows from the mean loss."""
        return self.summary.decision.metric in ("accuracy", "mae")

    @property
    def title(self) -> str:
        """The name of the run's metric, for a sentence."""
        return metric_title(self.summary.decision.metric, self.summary.decision.positive)

    @property
    def stated_loss(self) -> Interval:
        """The mean loss that the run claims for its delivered model."""
        stated = getattr(self.summary, f"estimated_{self.name}")
        return self.as_score(Interval(stated, *self.summary.estimated_interval))

    def as_score(self, interval: Interval) -> Interval:
        """Turn a mean loss into an accuracy or an error. The same map turns those back."""
        return interval.mapped(-1, 1) if self.summary.classes else interval

    def largest_loss(self, *losses: np.ndarray) -> float:
        """Return the bound on an item's loss that the intervals assume.

        A number's error has no bound, so no sample limits its mean without an assumption. Ours is
        that no error exceeds the largest seen so far, among `losses` or on held-out source items.
        """
        if self.summary.classes:
            return 1.0
        if self.stored:
            held_out = self.stored.held_out
            losses += (self.task.losses(held_out.probabilities, held_out.labels),)
        return float(np.nanmax(np.concatenate(losses)))

    def score(self, loss: Interval) -> Estimate:
        """Return the accuracy or the error that goes with a mean loss."""
        found = self.as_score(loss)
        return Estimate(**{self.name: found.estimate}, interval=found.range)

    def score_of_sample(self, losses: np.ndarray, *other_losses: np.ndarray) -> Estimate:
        """Return the score on a population, from the `losses` of an even random sample of it."""
        return self.score(stream_interval(losses, self.largest_loss(losses, *other_losses)))

    def compared(self, gain: Interval, model: str, other: str) -> str:
        """Say how one model's score differs from another's. Both names go before "model"."""
        title, change = self.title, gain
        if not self.summary.classes:
            title, change = "mean absolute error", gain.mapped(-1)
        estimate, low, high = map(self._higher_or_lower, (change.estimate, *change.range))
        is_zero = abs(gain.estimate) <= 1e-6 * gain.margin
        relation = "about the same as" if is_zero else f"{estimate} than"
        interval = f"95% interval: from {low} to {high}"
        return f"{model} model's {title} is {relation} {other} model's ({interval})"

    def _higher_or_lower(self, change: float) -> str:
        size = f"{100 * abs(change):.1f} points" if self.summary.classes else amount(abs(change))
        return f"{size} {'lower' if change < 0 else 'higher'}"

    def lacks_a_class(self, count: int) -> str:
        return f"Your {count:,} labels have too few items of a class to measure the {self.title}."


# Metrics of classes other than accuracy


def aim_of(summary: Summary) -> Decision:
    """Return a finished run's metric and positive class."""
    name = summary.decision.positive
    positive = None if name is None else summary.classes.index(name)
    return Decision(metric=checked_metric(summary.decision.metric), positive=positive)


@dataclass(frozen=True)
class Predictions:
    """One model's probabilities and chosen classes, for every item."""

    probabilities: np.ndarray
    predicted: np.ndarray

    @classmethod
    def of(cls, table: pd.DataFrame, classes: list[str]) -> "Predictions":
        """Read them from rows of a predictions file."""
        each = table.reindex(columns=[f"p_{name}" for name in classes], fill_value=0)
        return cls(each.to_numpy(float), class_numbers(table["label"].to_numpy(object), classes))


def _imagined(
    members: np.ndarray, model: Predictions, positive: int | None, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return IMAGINED made-up labels for a stratum, and their items.

    Each item appears twice: with its predicted class, and with another class.
    """
    ordered = members[np.argsort(model.probabilities[members, positive or 0], kind="stable")]
    items = ordered[(len(members) * (np.arange(IMAGINED // 2) + 0.5) / (IMAGINED // 2)).astype(int)]
    chosen, classes = model.predicted[items], model.probabilities.shape[1]
    rivals = (chosen + generator.integers(1, classes, len(items))) % classes
    if positive is not None:
        rivals = np.where(chosen == positive, rivals, positive)
    return np.tile(items, 2), np.concatenate([chosen, rivals])


def metric_intervals(
    aim: Decision,
    models: Mapping[str, Predictions],
    strata: np.ndarray,
    drawn: np.ndarray,
    truth: np.ndarray,
    widening: float = 1,
) -> dict[str, Interval] | None:
    """Estimate the metric of each of `models`, and the "gain" of "adapted" over "baseline".

    The unlabelled items of each stratum are simulated many times from its labelled ones (a Polya
    urn; Ghosh and Meeden 1997). Returns None if a class that the metric needs has too few labels.
    """
    is_rare = aim.positive is not None and np.sum(truth == aim.positive) < FEWEST_POSITIVES
    if len(np.unique(truth)) < 2 or (is_rare and len(drawn) < len(strata)):
        return None
    generator = np.random.default_rng(0)
    draws = int(np.clip(MOST_CELLS // len(drawn), 200, DRAWS))
    items, labels, weights = [], [], []
    for stratum in np.unique(strata):
        members, sampled = np.flatnonzero(strata == stratum), strata[drawn] == stratum
        extra, guesses = _imagined(members, models["baseline"], aim.positive, generator)
        real = np.repeat([1.0, 0.0], [sampled.sum(), IMAGINED])
        shares = generator.dirichlet(np.where(real, 1, 1 / IMAGINED), draws)
        unseen = generator.multinomial(len(members) - sampled.sum(), shares)
        items += [drawn[sampled], extra]
        labels += [truth[sampled], guesses]
        # The first row of weights gives the estimate, and each of the others one simulation.
        weights.append(np.vstack([real * len(members) / max(1, sampled.sum()), real + unseen]))
    cases, known, rows, scores = np.hstack(items), np.hstack(labels), np.hstack(weights), {}
    for name, model in models.items():
        answers = model.probabilities[cases], model.predicted[cases]
        scores[name] = weighted_scores(aim.metric, aim.positive, *answers, known, rows)
    if np.isnan(scores["baseline"][0]):
        return None
    scores["gain"] = scores["adapted"] - scores["baseline"]
    found = {}
    for name, (estimate, *simulated) in scores.items():
        low, middle, high = np.nanquantile(simulated, [LEVEL / 2, 0.5, 1 - LEVEL / 2])
        ends = (float(middle + widening * (end - middle)) for end in (low, high))
        least = -1 if name == "gain" else 0
        found[name] = Interval(float(estimate), *ends).reaching(LEAST_MARGIN, least)
    return found
