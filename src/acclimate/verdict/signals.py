"""Label-free measurements of one model on the target. No single one can be trusted."""

import numpy as np
from scipy.special import entr

from acclimate.geometry.neighbours import coherence, neighbour_graph
from acclimate.geometry.space import Space, common_space, lift, plane_height
from acclimate.stages.solved.committee import GRAPH_WHITENING, NEIGHBOURS, neighbour_count
from acclimate.stages.solved.logistic import cross_validated
from acclimate.verdict.evidence import Evidence, Sight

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


def _coherence(sight: Sight, space: Space) -> float:
    """Whether target items that look alike to this model get the same label from it."""
    target = space.target * space.whitening(GRAPH_WHITENING)
    count = max(1, neighbour_count(space, NEIGHBOURS))
    graph = neighbour_graph(lift(target, plane_height(target)), count)
    return coherence(graph, sight.probabilities.argmax(1))


def measure(evidence: Evidence) -> dict[str, float]:
    labels, sights = (
        evidence.source_labels,
        {"baseline": evidence.baseline, "adapted": evidence.adapted},
    )
    spaces: dict[str, Space] = {}
    for name, sight in sights.items():
        shared = spaces and np.array_equal(sight.target, evidence.baseline.target)
        spaces[name] = (
            spaces["baseline"]
            if shared
            else common_space(sight.source, labels, np.zeros_like(labels), sight.target)
        )
    guesses = {name: sight.probabilities.argmax(1) for name, sight in sights.items()}
    signals = {
        "source_accuracy": float(np.mean(evidence.held_out.argmax(1) == evidence.held_out_labels)),
        "drift": spaces["baseline"].drift,
        "committee_agreement": evidence.agreement,
        "changed": float(np.mean(guesses["baseline"] != guesses["adapted"])),
    }
    for name, sight in sights.items():
        signals |= {
            f"{name}_coherence": _coherence(sight, spaces[name]),
            f"{name}_support": float(np.mean(guesses[name] == evidence.committee.argmax(1))),
            f"{name}_backing": float(
                evidence.committee[np.arange(len(guesses[name])), guesses[name]].mean()
            ),
            # The number of equally common classes that would have the same entropy.
            f"{name}_variety": float(
                np.exp(entr(np.bincount(guesses[name]) / len(guesses[name])).sum())
            ),
        }
    return signals
