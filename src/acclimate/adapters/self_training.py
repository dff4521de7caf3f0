"""Self-training on the target's clusters, by an ensemble whose labels a small head then learns."""

import warnings
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from acclimate.adapters.base import Adapter, Diagnosis, embedding_obstacle, structure_obstacle
from acclimate.adapters.scaling import DomainScaling
from acclimate.compute import numpy_generator, thread_pools
from acclimate.data.domains import FROM_TARGET
from acclimate.models.feature_space import Space, common_space, plane_height, typical_length
from acclimate.models.geometry import coherence, nearest_in, neighbour_graph
from acclimate.models.heads import Head, KernelHead, Mixture, kernel_basis, on_sphere
from acclimate.models.heads import softmax as base_softmax
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.linear import ITERATIONS, NEVER, TOLERANCE
from acclimate.models.priors import balance

# Turning the ensemble's labels for one sample into a head that labels any item.

HEAD_WHITENING = 0.5
HEAD_RIDGE = 1e-5
SOURCE_SHARE_IN_HEAD = 0.05


def distil(space: Space, probabilities: np.ndarray, landmarks: int, seed: int) -> KernelHead:
    """Kernel ridge regression onto the ensemble's probabilities.

    Source items, moved onto the target, take a small part: they keep a class that this sample
    of the target lacks available to later items.
    """
    count, classes = probabilities.shape
    labels, from_target = space.labels, space.sample_domain == FROM_TARGET
    offset = probabilities.mean(0) @ space.means
    factors = space.whitening(HEAD_WHITENING)
    rows = np.concatenate([space.target, space.labelled - offset * ~from_target[:, None]]) * factors
    height = plane_height(rows)
    points = on_sphere(rows, height).astype(np.float32)
    chosen, sharpness = (
        points[numpy_generator(seed, "landmarks").permutation(count)[:landmarks]],
        1.0,
    )
    if len(chosen) > 1:
        # A landmark's influence fades over the distance to its tenth neighbour.
        sharpness = 1 / max(float(np.median(nearest_in(chosen, None, 10)[1][:, -1])) ** 2 / 2, 0.01)

    wanted = np.concatenate([probabilities, np.eye(classes)[labels]])
    labelled_weights = np.where(from_target, 1 / count, SOURCE_SHARE_IN_HEAD / len(labels))
    roots = np.sqrt(np.concatenate([np.full(count, 1 / count), labelled_weights]))[:, None]
    basis = kernel_basis(points, chosen, sharpness)
    weighted = basis * roots
    gram = weighted.T @ weighted + HEAD_RIDGE * np.eye(basis.shape[1])
    solution = linalg.solve(gram, weighted.T @ (roots * (wanted - 1 / classes)), assume_a="pos")
    scores = basis[:count] @ solution
    scale = minimize_scalar(
        lambda scale: -(probabilities * log_softmax(scale * scores, 1)).sum(), bounds=(1, 30)
    ).x
    return KernelHead(
        rooted=space.rooted,
        centre=space.target_centre,
        projection=space.axes * factors / height,
        landmarks=chosen,
        sharpness=sharpness,
        weight=scale * solution.T,
        bias=np.zeros(classes),
    )


# One member of the ensemble: ridge regression retrained on its own smoothed labels.

SOURCE_WEIGHT = 0.6
FIRST_SHARE = 0.3
SMOOTHING, SMOOTHING_STEPS = 0.8, 10
TEMPERATURE = 0.3


@dataclass(frozen=True)
class Inputs:
    labelled: np.ndarray
    labels: np.ndarray
    from_target: np.ndarray
    target: np.ndarray
    graph: sparse.csr_array
    shift: np.ndarray
    means: np.ndarray
    priors: np.ndarray
    rounds: int


@dataclass(frozen=True)
class Member:
    ridge: float
    on_sphere: bool
    balancing: float
    starts_centred: bool
    """Whether it begins by taking the whole difference in means for domain shift."""


def propagated(graph: sparse.csr_array, probabilities: np.ndarray) -> np.ndarray:
    """Label propagation: each item's probabilities give way to its neighbours'."""
    spread = probabilities
    for _ in range(SMOOTHING_STEPS):
        spread = (1 - SMOOTHING) * probabilities + SMOOTHING * (graph @ spread)
    return spread


def confident_weights(probabilities: np.ndarray, share: float) -> np.ndarray:
    """Equal weight for each class, on its most confident `share` of items."""
    count, classes = probabilities.shape
    labels = probabilities.argmax(1)
    order = np.lexsort((-probabilities.max(1), labels))
    sizes = np.bincount(labels, minlength=classes)
    taken = np.ceil(share * sizes)
    place = np.arange(count) - np.repeat(sizes.cumsum() - sizes, sizes)
    # A class with only a few strays may be absent, so they are not scaled up to a full share.
    each = 1 / np.maximum(taken, share * count / classes / 2) / classes
    weights = np.zeros(count, np.float32)
    weights[order] = (place < np.repeat(taken, sizes)) * np.repeat(each, sizes)
    return weights


def self_train(inputs: Inputs, member: Member) -> np.ndarray:
    classes, length = len(inputs.priors), typical_length(inputs.labelled)
    codes = np.eye(classes, dtype=np.float32) - 1 / classes
    height = plane_height(inputs.labelled)

    def place(rows: np.ndarray) -> np.ndarray:
        if member.on_sphere:
            return on_sphere(rows, height)
        return np.pad(rows, ((0, 0), (0, 1)), constant_values=height) / length

    def moments(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = 1 / np.bincount(labels, minlength=classes)[labels] / classes
        weighted = (rows * weights[:, None]).astype(np.float32)
        return weighted.T @ rows, weighted.T @ codes[labels]

    def smoothed(scores: np.ndarray) -> np.ndarray:
        own = softmax(scores / (TEMPERATURE * scores.std() + 1e-12), 1)
        return propagated(inputs.graph, balance(own, inputs.priors, member.balancing))

    known = inputs.from_target
    source = moments(place(inputs.labelled[~known]), inputs.labels[~known])
    offset = inputs.priors @ inputs.means if member.starts_centred else inputs.shift
    weights, guesses = np.zeros(len(inputs.target), np.float32), np.zeros((1, 1), np.float32)
    for done in range(inputs.rounds + 1):
        gram, cross = source
        if known.any():
            own = moments(place(inputs.labelled[known] + offset), inputs.labels[known])
            gram, cross = (gram + own[0]) / 2, (cross + own[1]) / 2
        target = place(inputs.target + offset)
        if done:
            weighted = target * weights[:, None]
            gram = SOURCE_WEIGHT * gram + weighted.T @ target
            cross = SOURCE_WEIGHT * cross + weighted.T @ guesses
        solved = target @ np.linalg.inv(gram + member.ridge * np.eye(len(gram), dtype=np.float32))
        # Leave-one-out scores: an item's own pseudo-label must not vote for itself.
        leverage = ((solved * target).sum(1) * weights)[:, None]
        probabilities = smoothed((solved @ cross - leverage * guesses) / (1 - leverage))

        share = FIRST_SHARE + (1 - FIRST_SHARE) * min(1, done / max(1, inputs.rounds - 1))
        weights = (1 - SOURCE_WEIGHT) * confident_weights(probabilities, share)
        guesses = codes[probabilities.argmax(1)]
        # The target's mean should sit where its estimated class mix puts it, not at the origin.
        offset = probabilities.mean(0) @ inputs.means
    return probabilities


# An ensemble of ridge self-trainers that smooth their labels over a target neighbour graph.
#
# Any one member's result swings by tens of points with its settings, and no setting suits all
# data. Their average is steady, and how much they disagree says how far to trust it.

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


# Self-training on the target's clusters, by an ensemble whose labels a small head then learns.

MOST_SOURCE, PREVIEW_SOURCE = 20_000, 1500
PREVIEW_ROUNDS = 5
LANDMARKS = 1000
WEIGHT = 0.7
"""The rescaled source-only model has the rest, and so decides where the ensemble is divided."""


def space_of(data: FeatureSet, components: int | None = None, quick: bool = False) -> Space:
    part = data.sampled(PREVIEW_SOURCE if quick else MOST_SOURCE)
    return common_space(
        part.source, part.labels, part.sample_domain, part.target, components, part.unlearnt
    )


def first_priors(data: FeatureSet) -> np.ndarray:
    return starting_priors(data.source_priors) if data.stated_priors is None else data.stated_priors


@dataclass(frozen=True)
class SelfTrainingEnsemble(Adapter):
    description = "self-training on the target's clusters"

    neighbours: int = NEIGHBOURS
    rounds: int = ROUNDS
    components: int | None = None
    landmarks: int = LANDMARKS

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return structure_obstacle(diagnosis)

    def label(self, data: FeatureSet, quick: bool = False) -> tuple[Space, Vote]:
        space = space_of(data, self.components, quick)
        rounds = min(self.rounds, PREVIEW_ROUNDS) if quick else self.rounds
        known = data.stated_priors is not None
        return space, vote(space, first_priors(data), known, self.neighbours, rounds, quick)

    def alone(self, data: FeatureSet) -> Head:
        space, result = self.label(data)
        return distil(space, result.probabilities, self.landmarks, data.seed)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        parts = self.alone(data), DomainScaling().fit(data, source_only)
        return Mixture((WEIGHT, 1 - WEIGHT), parts=parts)

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        own = self.label(data, quick=True)[1].probabilities
        return WEIGHT * own + (1 - WEIGHT) * DomainScaling().preview(data, source_only)


# A logistic head on an encoder's features, with each domain about its own centre.

INVERSE_PENALTY = 10
"""scikit-learn's C, for rows of unit length."""


class CentredLogistic:
    """The target's mean is put where a source with the class shares `priors` would have its own."""

    def __init__(self, space: Space, priors: np.ndarray) -> None:
        self.space, self.height = space, plane_height(space.labelled)
        self.offset = (priors @ space.means).astype(np.float32)
        from_target = (space.sample_domain == FROM_TARGET)[:, None]
        self.labelled = on_sphere(space.labelled + self.offset * from_target, self.height)
        self.solver = LogisticRegression(
            C=INVERSE_PENALTY, max_iter=ITERATIONS, tol=TOLERANCE, warm_start=True
        )
        self.refit(space.target[:0], space.labels[:0])

    def _points(self, target: np.ndarray) -> np.ndarray:
        return np.asarray(on_sphere(target + self.offset, self.height))

    def refit(self, target: np.ndarray, labels: np.ndarray) -> None:
        """On the labelled items and these rows of the target, starting from the last fit."""
        solver, rows = self.solver, np.concatenate([self.labelled, self._points(target)])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            solver.fit(rows, np.concatenate([self.space.labels, labels]))
        self.weight = np.zeros((len(self.space.means), rows.shape[1]), np.float32)
        self.bias = np.full(len(self.weight), NEVER, np.float32)
        self.bias[solver.classes_] = 0
        # With two classes scikit-learn keeps the second one's logit only.
        scored = solver.classes_[-len(solver.coef_) :]
        self.weight[scored], self.bias[scored] = solver.coef_, solver.intercept_

    def on_target(self) -> np.ndarray:
        return np.asarray(base_softmax(self._points(self.space.target) @ self.weight.T + self.bias))

    def head(self) -> KernelHead:
        space = self.space
        return KernelHead(
            rooted=space.rooted,
            centre=space.target_centre - np.linalg.lstsq(space.axes.T, self.offset)[0],
            projection=space.axes / self.height,
            landmarks=self.weight[:0],
            sharpness=1.0,
            weight=self.weight,
            bias=self.bias,
        )


class Centring(Adapter):
    """Another camera or sensor moves all of an encoder's features much the same way."""

    description = "centring each domain"

    def suits(self, data: FeatureSet) -> bool:
        return bool(data.views)

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return embedding_obstacle(diagnosis)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        return CentredLogistic(space_of(data), first_priors(data)).head()
