"""Three checks that took no part in training or choosing any model.

Each domain is standardised by itself. Forward: do the source items nearest to a target item bear
the label that the model gives it? Reverse: do the model's target labels give the nearest source
items their true labels back? Grouping: do its labels follow the target's own groups?
"""

from collections.abc import Callable

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score

from acclimate.geometry.neighbours import coherence, nearest_in, neighbour_graph
from acclimate.geometry.priors import mixing_priors, resampled
from acclimate.geometry.scaling import standardised
from acclimate.geometry.shift import FEWEST, Shift, measure_shift
from acclimate.geometry.space import class_means
from acclimate.selection.outputs import Comparison, ModelOutputs

SAMPLE, TRIAL = 1500, 500
CLEARLY_BETTER = 0.95
NEIGHBOURS = 7
MOST_GROUPS, CLUSTERINGS = 50, 5

Grouping = Callable[[np.ndarray], float]
"""How well some labels for the target follow its groups, up to 1."""


def comparable_source(comparison: Comparison) -> tuple[np.ndarray, Shift]:
    """Source positions with the class shares that suit the target, and the shift left over.

    No claim about the shares, a model's or the user's, is taken on trust. It counts only if it
    makes the two domains' features more alike.
    """
    source, target = comparison.baseline.source, comparison.baseline.target[:SAMPLE]
    labels, measured = comparison.source_labels, comparison.quantities(source)
    generator = np.random.default_rng(0)
    chosen, whole = generator.permutation(len(labels)), measure_shift(source, target, measured)

    scaled = standardised(source, measured), standardised(target, measured, source)
    priors = np.zeros(labels.max() + 1)
    priors[np.unique(labels)] = mixing_priors(class_means(scaled[0], labels), scaled[1].mean(0))[0]
    mixed = resampled(labels, priors, generator)
    rest = measure_shift(source[mixed], target, measured)
    if whole.significant and len(mixed) >= FEWEST and rest.size < whole.size / 2:
        return mixed[:SAMPLE], rest

    claims = [
        outputs.probabilities.mean(0) for outputs in (comparison.baseline, comparison.adapted)
    ]
    claims += [] if comparison.stated_priors is None else [comparison.stated_priors]
    rows, best = standardised(target, measured)[:TRIAL], chosen
    for claim in claims:
        rival = resampled(labels, claim, generator)
        count = min(len(best), len(rival), TRIAL)
        if count < FEWEST:
            continue
        old, new = (_misfit(standardised(source[i[:count]], measured), rows) for i in (best, rival))
        if new < CLEARLY_BETTER * old:
            best = rival
    return best[:SAMPLE], whole


def _misfit(source: np.ndarray, target: np.ndarray) -> float:
    """The mean distance from an item to the nearest one of the other domain."""
    return float(nearest_in(source, target, 1)[1].mean() + nearest_in(target, source, 1)[1].mean())


def _vote(known: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # With a few items a class, seven neighbours would mostly belong to other classes.
    count = int(np.clip(len(known) // (2 * len(np.unique(labels))), 1, NEIGHBOURS))
    votes = labels[nearest_in(known, rows, count)[0]]
    support = (votes[:, :, None] == votes[:, None]).sum(2)
    return np.asarray(votes[np.arange(len(votes)), support.argmax(1)])


def grouping_check(comparison: Comparison) -> Grouping:
    """It needs features that owe nothing to either model's labels.

    A trained network draws the items to which it gives one label together, rightly or not, so its
    own features always side with it. Untrained ones form no clean clusters, but keep neighbours.
    """
    if (untrained := comparison.untrained) is not None:
        points = standardised(untrained[:SAMPLE], np.ones(untrained.shape[1], bool))
        graph = neighbour_graph(points, NEIGHBOURS)
        return lambda guesses: coherence(graph, guesses[:SAMPLE])
    outputs = comparison.baseline
    target = standardised(outputs.target[:SAMPLE], comparison.quantities(outputs.target))
    count = min(2 * outputs.probabilities.shape[1], MOST_GROUPS, len(np.unique(target, axis=0)))
    # Several clusterings, because any one of them is partly luck.
    found = [
        KMeans(count, n_init=1, max_iter=15, random_state=seed).fit_predict(target)
        for seed in range(CLUSTERINGS)
    ]
    return lambda guesses: float(
        np.mean([normalized_mutual_info_score(each, guesses[:SAMPLE]) for each in found])
    )


def neighbour_agreement(
    comparison: Comparison, outputs: ModelOutputs, chosen: np.ndarray
) -> tuple[float, float]:
    """The forward and the reverse check of one model, in its own features."""
    measured = comparison.quantities(outputs.source)
    source, labels = (
        standardised(outputs.source[chosen], measured),
        comparison.source_labels[chosen],
    )
    target = standardised(outputs.target[:SAMPLE], measured)
    guesses = outputs.probabilities[:SAMPLE].argmax(1)
    forward = np.mean(_vote(source, labels, target) == guesses)
    return float(forward), float(np.mean(_vote(target, guesses, source) == labels))
