"""Label-free measurements of one model on the target. No single one can be trusted."""

import numpy as np

from acclimate.features.logistic import cross_validated
from acclimate.features.neighbours import coherence, nearest, neighbour_graph
from acclimate.features.space import Space, common_space, lift, plane_height
from acclimate.verdict.evidence import Evidence, Sight

NEIGHBOURS = 10
WHITENING, RIDGE = 0.5, 0.004
FEWEST_TO_SEPARATE = 10


def separability(source: np.ndarray, target: np.ndarray) -> float | None:
    """How often a classifier tells an item's domain, given as many rows of each."""
    count = min(len(source), len(target))
    if count < FEWEST_TO_SEPARATE:
        return None
    rows = np.concatenate([source[:count], target[:count]]).astype(np.float32)
    domains = np.repeat([0, 1], count)
    # Distances from the mean expose a change in spread, which a linear model would miss.
    rows = np.concatenate([rows, np.abs(rows - rows.mean(0))], 1)
    guesses = cross_validated(rows, domains, 2).argmax(1)
    return max(0.5, float(np.mean(guesses == domains)))


def thresholded_confidence(evidence: Evidence, probabilities: np.ndarray) -> float:
    """ATC (Garg et al. 2022): the share more confident than the source's error quantile."""
    error = np.mean(evidence.held_out.argmax(1) != evidence.held_out_labels)
    return float(np.mean(probabilities.max(1) >= np.quantile(evidence.held_out.max(1), error)))


class Geometry:
    """Both domains in one model's features, in which any labelling of the target can be tested."""

    def __init__(self, sight: Sight, labels: np.ndarray) -> None:
        self.space: Space = common_space(sight.source, labels, np.zeros_like(labels), sight.target)
        self.factors = self.space.whitening(WHITENING)
        self.height = plane_height(self.space.labelled * self.factors)
        self.source = self._place(self.space.labelled)
        classes = len(self.space.means)
        count = max(1, min(NEIGHBOURS, int(len(sight.target) / classes / 1.5)))
        self.graph = neighbour_graph(self._place(self.space.target), count)

    def _place(self, rows: np.ndarray) -> np.ndarray:
        return lift(rows * self.factors, self.height)

    def coherence(self, guesses: np.ndarray) -> float:
        """Whether target items that look alike get the same label."""
        return coherence(self.graph, guesses)

    def round_trip(self, guesses: np.ndarray) -> float:
        """Mean class accuracy on the source of a model that learnt only from `guesses`.

        Classes that the guesses leave out are not asked about: the target may really lack them.
        """
        labels, classes = self.space.labels, len(self.space.means)
        sizes = np.bincount(guesses, minlength=classes)
        target = self._place(self.space.target + sizes / len(guesses) @ self.space.means)
        weighted = target / (sizes[guesses] * np.count_nonzero(sizes))[:, None]
        gram = weighted.T @ target + RIDGE * np.eye(target.shape[1])
        weights = np.linalg.solve(gram, weighted.T @ (np.eye(classes)[guesses] - 1 / classes))
        right = (self.source @ weights).argmax(1) == labels
        per_class = np.bincount(labels, right) / np.bincount(labels)
        return float(per_class @ sizes / len(guesses))


def measure(evidence: Evidence) -> dict[str, float]:
    labels = evidence.source_labels
    before = Geometry(evidence.baseline, labels)
    same = np.array_equal(evidence.baseline.target, evidence.adapted.target)
    after = before if same else Geometry(evidence.adapted, labels)
    classes = evidence.held_out.shape[1]
    guesses = {
        name: getattr(evidence, name).probabilities.argmax(1) for name in ("baseline", "adapted")
    }
    signals = {
        "source_accuracy": float(np.mean(evidence.held_out.argmax(1) == evidence.held_out_labels)),
        "drift": before.space.drift,
        "committee_agreement": evidence.agreement,
        "changed": float(np.mean(guesses["baseline"] != guesses["adapted"])),
    }
    for name, own in (("baseline", before), ("adapted", after)):
        g, P = guesses[name], getattr(evidence, name).probabilities
        shares = np.bincount(g, minlength=classes) / len(g)
        signals |= {
            f"{name}_coherence": before.coherence(g),
            f"{name}_own_coherence": own.coherence(g),
            f"{name}_round_trip": before.round_trip(g),
            f"{name}_own_round_trip": own.round_trip(g),
            f"{name}_support": float(np.mean(g == evidence.committee.argmax(1))),
            f"{name}_confidence": float(P.max(1).mean()),
            f"{name}_diversity": float(np.exp(-(shares * np.log(shares + 1e-12)).sum()) / classes),
            f"{name}_atc": thresholded_confidence(evidence, P),
        }
    return signals
