"""The audit for another metric than accuracy: whom to ask about, and the intervals.

A plain sample holds hardly any item of a rare class. So the items on which the two models agree
are divided further, by how much their labels would tell, and each part is sampled at random.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from acclimate.data.domains import class_numbers
from acclimate.labelling.intervals import LEVEL, Interval
from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.metrics import weighted_scores

AGREEING_PARTS = 3
DRAWS, MOST_CELLS = 2000, 4_000_000
LEAST_MARGIN = 0.001
"""Saved probabilities are rounded, which can break a tie between two equal rankings."""
IMAGINED = 8
"""Items in each part, half of them mistaken, that weigh as one label together: Jeffreys' prior."""
ANY_TIME = 1.5
"""A confidence sequence is about this much wider than an interval for one look. These metrics are
no means, so their sequences are approximate (Waudby-Smith et al. 2024)."""


@dataclass(frozen=True)
class Predictions:
    """One model's, for every item."""

    probabilities: np.ndarray
    predicted: np.ndarray

    @classmethod
    def of(cls, table: pd.DataFrame, classes: Sequence[str]) -> "Predictions":
        """From rows of a predictions file."""
        each = table.reindex(columns=[f"p_{name}" for name in classes], fill_value=0)
        return cls(each.to_numpy(float), class_numbers(table["label"].to_numpy(object), classes))


def parts_for(disagree: np.ndarray, probabilities: np.ndarray, positive: int | None) -> np.ndarray:
    """Part 1 holds the disagreements, as it does for accuracy. The others hold equal information.

    An item of a class with share s moves the metric by 1/s, so Neyman's allocation is in
    proportion to the root of the expected 1/s**2.
    """
    if positive is not None:
        probabilities = np.column_stack([own := probabilities[:, positive], 1 - own])
    worth = np.sqrt(probabilities @ probabilities.mean(0).clip(1 / len(disagree)) ** -2.0)
    order = np.flatnonzero(~disagree)[np.argsort(worth[~disagree], kind="stable")]
    before = worth[order].cumsum() - worth[order]
    levels = (AGREEING_PARTS * before / worth[order].sum()).astype(int)
    parts = np.ones(len(disagree), int)
    parts[order] = levels + (levels > 0)
    return parts


def _imagined(
    members: np.ndarray,
    predictions: Predictions,
    positive: int | None,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Some of a part's items, each once with its predicted label and once with a rival."""
    ordered = members[np.argsort(predictions.probabilities[members, positive or 0], kind="stable")]
    items = ordered[(len(members) * (np.arange(IMAGINED // 2) + 0.5) / (IMAGINED // 2)).astype(int)]
    own, classes = predictions.predicted[items], predictions.probabilities.shape[1]
    rivals = (own + generator.integers(1, classes, len(items))) % classes
    if positive is not None:
        rivals = np.where(own == positive, rivals, positive)
    return np.tile(items, 2), np.concatenate([own, rivals])


def metric_intervals(
    decision: Decision,
    models: Mapping[str, Predictions],
    parts: np.ndarray,
    positions: np.ndarray,
    truth: np.ndarray,
    widening: float = 1,
) -> dict[str, Interval] | None:
    """For each of `models`, and the "gain" of "adapted" over "baseline", on the whole target.

    The unlabelled items of each part are drawn again and again from its labelled ones (a Polya
    urn; Ghosh and Meeden 1997). None if the sample lacks a class that the metric needs.
    """
    generator = np.random.default_rng(0)
    draws = int(np.clip(MOST_CELLS // len(positions), 200, DRAWS))
    items, labels, weights = [], [], []
    for part in np.unique(parts):
        members, sampled = np.flatnonzero(parts == part), parts[positions] == part
        extra, guesses = _imagined(members, models["baseline"], decision.positive, generator)
        real = np.repeat([1.0, 0.0], [sampled.sum(), IMAGINED])
        urn = np.where(real, 1, 1 / IMAGINED)
        unseen = generator.multinomial(
            len(members) - sampled.sum(), generator.dirichlet(urn, draws)
        )
        items += [positions[sampled], extra]
        labels += [truth[sampled], guesses]
        weights.append(np.vstack([real * len(members) / max(1, sampled.sum()), real + unseen]))
    cases = np.concatenate(items)
    scores = {
        name: weighted_scores(
            decision.metric,
            decision.positive,
            predictions.probabilities[cases],
            predictions.predicted[cases],
            np.concatenate(labels),
            np.hstack(weights),
        )
        for name, predictions in models.items()
    }
    if len(np.unique(truth)) < 2 or np.isnan(scores["baseline"][0]):
        return None
    scores["gain"] = scores["adapted"] - scores["baseline"]
    found = {}
    for name, (estimate, *simulated) in scores.items():
        low, middle, high = np.nanquantile(simulated, [LEVEL / 2, 0.5, 1 - LEVEL / 2])
        ends = (float(middle + widening * (end - middle)) for end in (low, high))
        least = -1 if name == "gain" else 0
        found[name] = Interval(float(estimate), *ends).reaching(LEAST_MARGIN, least)
    return found
