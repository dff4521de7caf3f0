"""An ensemble of ridge self-trainers that smooth their labels over a target neighbour graph.

Any one member's result swings by tens of points with its settings, and no setting suits all
data. Their average is steady, and how much they disagree says how far to trust it.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import softmax

from acclimate.adapters.ensemble.self_trainer import Inputs, Member, self_train
from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.neighbours import coherence, neighbour_graph
from acclimate.geometry.space import Space, plane_height
from acclimate.heads.base import on_sphere
from acclimate.runtime.threads import thread_pools

NEIGHBOURS, ROUNDS = 10, 8
WHITENING_AND_RIDGE = ((0, 0.004), (0.5, 0.003), (0.5, 0.008), (1, 0.008))
GRAPH_WHITENING = 0.5
ASSUMPTIONS = {(0.3, True): 0.375, (0.7, True): 0.375, (0.0, False): 0.25}
"""(balancing, starts centred) and its prior weight. A difference in means is either domain
shift, to be removed, or a change in class shares, to be kept. Members try both."""
COHERENCE_SCALE = 0.04
CROWDED = 500_000
"""Past this many items times classes, a quarter of the members run, to save minutes."""
LARGE_DRIFT = 3
DOMINANT = (1 / 3, 1 / 2)


@dataclass(frozen=True)
class Vote:
    probabilities: np.ndarray
    """(target items, classes)."""
    agreement: float
    """How often a member picks the ensemble's label."""


def neighbour_count(space: Space, most: int) -> int:
    """With few items a class, ten neighbours would mostly belong to other classes."""
    return min(most, int(len(space.target) / len(space.means) / 1.5))


def starting_priors(source_priors: np.ndarray) -> np.ndarray:
    """The source's shares, evened out as far as no class dominates.

    A class that holds half the items is in the nature of the task. Mild unevenness among many
    classes is mostly an accident of collection, and a start that trusts it starves the small ones.
    """
    tempered = source_priors ** np.interp(source_priors.max(), DOMINANT, (0, 1))
    return np.asarray(tempered / tempered.sum())


def vote(
    space: Space,
    priors: np.ndarray,
    known: bool = False,
    neighbours: int = NEIGHBOURS,
    rounds: int = ROUNDS,
    quick: bool = False,
) -> Vote:
    """Members start from `priors`, and keep to them if `known`. If `quick`, a quarter run."""
    classes = len(space.means)
    assumptions = {(1.0, True): 1.0} if known else ASSUMPTIONS
    neighbours = neighbour_count(space, neighbours)

    totals = np.zeros((len(assumptions), len(space.target), classes), np.float32)
    picks: list[list[np.ndarray]] = [[] for _ in assumptions]
    graphs = {}
    crowded = quick or totals[0].size > CROWDED
    for whitening, ridge in WHITENING_AND_RIDGE[2:3] if crowded else WHITENING_AND_RIDGE:
        factors = space.whitening(whitening)
        target = space.target * factors
        if whitening not in graphs:
            graphs[whitening] = neighbour_graph(on_sphere(target, plane_height(target)), neighbours)
        inputs = Inputs(
            space.labelled * factors,
            space.labels,
            space.sample_domain == FROM_TARGET,
            target,
            graphs[whitening],
            space.shift * factors,
            space.means * factors,
            priors.astype(np.float32),
            rounds,
        )
        for spherical, (place, assumption) in product((True, False), enumerate(assumptions)):
            # On matrices this small, BLAS threads spend longer waiting than working.
            with thread_pools().limit(limits=1, user_api="blas"):
                probabilities = self_train(inputs, Member(ridge, spherical, *assumption))
            totals[place] += probabilities
            picks[place].append(probabilities.argmax(1))

    # The wrong assumption splits real clusters to fill its classes, and cuts more of the graph.
    scores = np.array([coherence(graphs[GRAPH_WHITENING], total.argmax(1)) for total in totals])
    # Merging classes cuts few edges too, which is how an uncentred start fails under large drift.
    doubt = np.array([not centred for _, centred in assumptions]) * max(
        0, space.drift - LARGE_DRIFT
    )
    weights = softmax(np.log(list(assumptions.values())) + scores / COHERENCE_SCALE - doubt)
    consensus = np.tensordot(weights, totals / totals.sum(2, keepdims=True), 1)
    agreement = weights @ (np.array(picks) == consensus.argmax(1)).mean((1, 2))
    return Vote(consensus.astype(np.float32), float(agreement))
