"""What a model said about its run's own target, and how much of that is likely to be right."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from acclimate.data.sheets import OTHER
from acclimate.data.tables import from_text_cell
from acclimate.errors import AcclimateError
from acclimate.geometry.priors import balance
from acclimate.runs.run import Run
from acclimate.runs.summary import Role, Summary
from acclimate.tasks.classification import triage
from acclimate.tasks.classification.aim import usual_positive
from acclimate.tasks.classification.decision import Decision


@dataclass(frozen=True)
class Predicted:
    classes: tuple[str, ...]
    chosen: np.ndarray
    """Positions among the classes."""
    confidence: np.ndarray
    probabilities: np.ndarray | None
    """(N, classes). A file gives them only with two classes, or a metric other than accuracy."""
    shares: np.ndarray | None = None
    """The classes' usual ones, where the probabilities may be weighted away from them."""

    @classmethod
    def of(
        cls,
        classes: tuple[str, ...],
        probabilities: np.ndarray,
        rule: Decision,
        shares: np.ndarray | None,
    ) -> Self:
        chosen, confidence = rule.choose(probabilities), rule.confidence(probabilities)
        return cls(classes, chosen, confidence, probabilities, shares)

    @classmethod
    def of_run(
        cls, run: Run, classes: tuple[str, ...], role: Role, shares: np.ndarray | None
    ) -> Self:
        """In the order of predictions.csv, and with its six digits."""
        path, columns = run / f"{role}_predictions.csv", [f"p_{name}" for name in classes]
        try:
            table = pd.read_csv(
                path,
                usecols=lambda name: name != "id",
                dtype={"label": str},
                na_filter=False,
            )
            (codes, names), confidence = (
                table["label"].factorize(),
                table["confidence"].to_numpy(float),
            )
            numbers = [classes.index(from_text_cell(name)) for name in names]
        except (OSError, ValueError, KeyError) as error:
            raise AcclimateError(
                f"{path} is missing or damaged. Restore it from a copy."
            ) from error
        chosen, probabilities = np.array(numbers, int)[codes], None
        if set(columns) <= set(table.columns):
            probabilities = table[columns].to_numpy(float)
        elif len(classes) == 2:
            is_chosen = chosen[:, None] == np.arange(2)
            probabilities = np.where(is_chosen, confidence[:, None], 1 - confidence[:, None])
        return cls(classes, chosen, confidence, probabilities, shares)

    @property
    def priority(self) -> np.ndarray:
        """The confidence by which items are accepted. One of no known class never is."""
        is_other = np.array(self.classes, object)[self.chosen] == OTHER
        return np.where(is_other, triage.NEVER, self.confidence)

    def error_chances(self, accuracy: float | None) -> np.ndarray:
        confidence = self.confidence
        if self.shares is not None and self.probabilities is not None:
            balanced = balance(self.probabilities, self.shares, 1, iterations=100)
            confidence = balanced[np.arange(len(balanced)), self.chosen]
        return triage.error_chances(confidence, accuracy)

    def chances_of(self, positive: int, accuracy: float | None) -> np.ndarray:
        """That each item is of that class. A label's errors are shared among the other classes."""
        assert self.probabilities is not None
        wrong = self.error_chances(accuracy)
        others = self.probabilities.clip(1e-9)
        others[np.arange(len(others)), self.chosen] = 0
        share = others[:, positive] / others.sum(1)
        return np.where(self.chosen == positive, 1 - wrong, wrong * share)


def usual_shares(summary: Summary, role: Role) -> np.ndarray | None:
    """For the user's estimator, which may have been given class weights. Ours are calibrated."""
    is_theirs = summary.own_estimator and role == "baseline"
    return np.array(summary.source_shares) if is_theirs else None


def best_known_accuracy(summary: Summary, role: Role) -> float:
    """By the audit if there is one."""
    if audit := summary.measured:
        if role in audit.accuracies:
            return audit.accuracies[role].accuracy
        if role == summary.delivered:
            return audit.accuracy
    return summary.estimates[role].accuracy


def positive_class(summary: Summary) -> int | None:
    """The one that the user named, or else the usual one of two."""
    if summary.decision.positive is not None:
        return summary.classes.index(summary.decision.positive)
    known = [name for name in summary.classes if name != OTHER]
    if (usual := usual_positive(known, np.array(summary.source_shares))) is None:
        return None
    return summary.classes.index(known[usual])
