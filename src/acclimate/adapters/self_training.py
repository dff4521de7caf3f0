"""Self-training on the target's clusters, by an ensemble whose labels a small head then learns.

Both domains are first put into one `Space`, each about its own centre. Each member of the ensemble
is a ridge regression that is retrained on its own labels, smoothed over the target's neighbour
graph. Any one member's result swings by tens of points with its settings, and no setting suits all
data. Their average is steady, and how much they disagree says how far to trust it.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from acclimate.adapters.base import Adapter, Diagnosis, embedding_obstacle, structure_obstacle
from acclimate.adapters.scaling import DomainScaling
from acclimate.compute import numpy_generator, thread_pools
from acclimate.data.domains import FROM_TARGET
from acclimate.models import feature_space
from acclimate.models.feature_space import COMPONENTS, class_means, plane_height, whitening
from acclimate.models.feature_space import NEIGHBOURS as NEIGHBOURS
from acclimate.models.heads import Head, KernelHead, Mixture, kernel_basis, on_sphere, signed_root
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.linear import Logistic, ridge_weights
from acclimate.models.priors import balance, mixing_priors

# The space in which source and target features are compared.

MOST_SOURCE = 20_000
SKEWED = 0.5
"""Counts, energies and ReLU outputs are more skewed than this, and compare better as roots."""
DOMINANT = (1 / 3, 1 / 2)
"""Between these shares of the largest class, the source's priors go from ignored to trusted."""


def usual_components(labels: np.ndarray) -> int:
    return int(np.clip(2 * (labels.max() + 1), COMPONENTS, 4 * COMPONENTS))


@dataclass(frozen=True)
class Space:
    """Both domains along their common principal axes."""

    rooted: np.ndarray
    """For `signed_root`, which is applied to the features first."""
    source_centre: np.ndarray
    target_centre: np.ndarray
    axes: np.ndarray
    """(features, components)."""
    variances: np.ndarray
    labelled: np.ndarray
    """(N, components): each source about its own centre, and target items about the target's."""
    labels: np.ndarray
    from_target: np.ndarray
    """A mask of the labelled items that belong to the target."""
    target: np.ndarray
    means: np.ndarray
    """(classes, components), about the source's centre."""

    @classmethod
    def of(cls, data: FeatureSet, components: int | None = None, quick: bool = False) -> Self:
        data = data.sampled(feature_space.QUICK_SAMPLE if quick else MOST_SOURCE)
        labels, from_source = data.labels, data.sample_domain != FROM_TARGET
        deviations = data.source - data.source.mean(0)
        skew = np.abs((deviations**3).mean(0)) / (deviations.std(0) ** 3 + 1e-30)
        rooted = (np.median(skew) > SKEWED) * (1e-3 * np.abs(data.source).mean(0) + 1e-6)
        rows, target = signed_root(data.source, rooted), signed_root(data.target, rooted)

        # Centres weigh the classes equally, so that an imbalanced source is not taken for a shift.
        means = np.zeros((labels.max() + 1, rows.shape[1]), np.float32)
        means[np.unique(labels)] = class_means(rows, labels)
        means[np.unique(labels[from_source])] = class_means(rows[from_source], labels[from_source])
        centres = means[np.unique(labels)].mean(0), target.mean(0)
        centred = rows - centres[1]
        for origin in np.unique(data.sample_domain[from_source]):
            some = data.sample_domain == origin
            centred[some] = rows[some] - centres[0] - (rows[some] - means[labels[some]]).mean(0)

        spread = np.sqrt((centred[from_source].var(0) + target.var(0)) / 2)
        scale = 1 / np.where(spread > 1e-6 * np.abs(centres[0]), spread, np.inf)
        if data.unlearnt:  # Each feature counts only as far as it correlates with the class.
            signal = means[labels[from_source]].std(0) / (centred[from_source].std(0) + 1e-30)
            scale *= signal.clip(1e-3, 1)
        rows, target = centred * scale, (target - centres[1]) * scale
        covariance = rows.T @ rows / len(rows) + target.T @ target / len(target)
        kept = max(0, len(scale) - (components or usual_components(labels))), len(scale) - 1
        variances, axes = linalg.eigh(covariance, subset_by_index=kept)
        return cls(
            rooted,
            *centres,
            axes=scale[:, None] * axes,
            variances=variances.clip(0),
            labelled=rows @ axes,
            labels=labels,
            from_target=~from_source,
            target=target @ axes,
            means=(means - centres[0]) * scale @ axes,
        )

    @property
    def shift(self) -> np.ndarray:
        return np.asarray((self.target_centre - self.source_centre) @ self.axes)

    def projected(self, mapping: np.ndarray, variances: np.ndarray) -> Self:
        """Return the space times a matrix, or a factor for each axis, with its new `variances`."""
        times = np.matmul if mapping.ndim == 2 else np.multiply
        names = "axes", "labelled", "target", "means"
        parts = {name: times(getattr(self, name), mapping) for name in names}
        return replace(self, variances=variances, **parts)

    def whitened(self, strength: float) -> Self:
        factors = whitening(self.variances, strength)
        return self.projected(factors, self.variances * factors**2)

    def drift(self) -> float:
        """Return the squared gap between the domains' means, in units of the gap between classes.

        What a change in class priors or sampling noise would explain is left out.
        """
        white = self.whitened(1)
        _, gap = mixing_priors(white.means, white.shift)
        noise = white.target.var(0).sum() * (1 / len(self.target) + 1 / len(self.labels))
        return float(max(0, gap - noise) / (np.square(white.means).sum(1).mean() + 1e-12))


def first_priors(data: FeatureSet) -> np.ndarray:
    """Return the stated priors, or else the source's, evened out as far as no class dominates.

    A class that holds half the items is in the nature of the task. Mild unevenness among many
    classes is mostly an accident of collection, and a start that trusts it starves the small ones.
    """
    if data.stated_priors is not None:
        return data.stated_priors
    tempered = data.source_priors ** np.interp(data.source_priors.max(), DOMINANT, (0, 1))
    return np.asarray(tempered / tempered.sum())


# One member of the ensemble.

SOURCE_WEIGHT = 0.6
FIRST_SHARE = 0.3
"""Of each class, the most confident items that the first round learns from. The last takes all."""
SMOOTHING = (0.8, 10)
"""The share and the steps of label propagation."""
TEMPERATURE = 0.3


@dataclass(frozen=True)
class Member:
    ridge: float
    on_sphere: bool
    balancing: float
    """How strongly its labels are held to the class priors, from 0 to 1."""
    starts_centred: bool
    """Whether it begins by taking the whole difference in means for domain shift."""


def confident_weights(probabilities: np.ndarray, share: float) -> np.ndarray:
    """Return equal weight for each class, spread over its most confident `share` of items."""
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


def _self_train(
    space: Space, graph: sparse.csr_array, priors: np.ndarray, rounds: int, member: Member
) -> np.ndarray:
    """Return the member's (target items, classes) probabilities."""
    classes, known = len(priors), space.from_target
    codes = np.eye(classes, dtype=np.float32) - 1 / classes
    height, length = plane_height(space.labelled), feature_space.typical_length(space.labelled)

    def place(rows: np.ndarray) -> np.ndarray:
        if member.on_sphere:
            return on_sphere(rows, height)
        return np.pad(rows, ((0, 0), (0, 1)), constant_values=height) / length

    def moments(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = 1 / np.bincount(labels, minlength=classes)[labels] / classes
        weighted = (rows * weights[:, None]).astype(np.float32)
        return weighted.T @ rows, weighted.T @ codes[labels]

    source = moments(place(space.labelled[~known]), space.labels[~known])
    offset = priors @ space.means if member.starts_centred else space.shift
    weights, guesses = np.zeros(len(space.target), np.float32), np.zeros((1, 1), np.float32)
    for done in range(rounds + 1):
        (gram, cross), target = source, place(space.target + offset)
        if known.any():
            given = moments(place(space.labelled[known] + offset), space.labels[known])
            gram, cross = (gram + given[0]) / 2, (cross + given[1]) / 2
        if done:
            weighted = target * weights[:, None]
            gram = SOURCE_WEIGHT * gram + weighted.T @ target
            cross = SOURCE_WEIGHT * cross + weighted.T @ guesses
        solved = target @ np.linalg.inv(gram + member.ridge * np.eye(len(gram), dtype=np.float32))
        # Leave-one-out scores: an item's own pseudo-label must not vote for itself.
        leverage = ((solved * target).sum(1) * weights)[:, None]
        scores = (solved @ cross - leverage * guesses) / (1 - leverage)
        probabilities = softmax(scores / (TEMPERATURE * scores.std() + 1e-12), 1)
        probabilities = balance(probabilities, priors, member.balancing)
        probabilities = feature_space.propagated(graph, probabilities, *SMOOTHING)

        share = FIRST_SHARE + (1 - FIRST_SHARE) * min(1, done / max(1, rounds - 1))
        weights = (1 - SOURCE_WEIGHT) * confident_weights(probabilities, share)
        guesses = codes[probabilities.argmax(1)]
        # The target's mean should sit where its estimated class mix puts it, not at the origin.
        offset = probabilities.mean(0) @ space.means
    return probabilities


# The ensemble, and the head that learns its labels.

ROUNDS, FEW_ROUNDS = 8, 5
LANDMARKS = 1000
USUAL_WHITENING = 0.5
RIDGES = {0: (0.004,), USUAL_WHITENING: (0.003, 0.008), 1: (0.008,)}
"""The members' penalties, for each strength of whitening."""
ASSUMPTIONS = {(0.3, True): 0.375, (0.7, True): 0.375, (0.0, False): 0.25}
"""The prior weight of each (balancing, starts centred). A difference in means is either domain
shift, to be removed, or a change in class priors, to be kept. Members try both."""
COHERENCE_SCALE = 0.04
"""A lead of this much in `coherence` multiplies an assumption's weight by e."""
CROWDED = 500_000
"""Past this many items times classes, a quarter of the members run, to save minutes."""
LARGE_DRIFT = 3
"""Beyond this `Space.drift`, the members that start uncentred lose weight."""
HEAD_RIDGE, SOURCE_SHARE_IN_HEAD = 1e-5, 0.05
WEIGHT = 0.7
"""The rescaled source-only model has the rest, and so decides where the ensemble is divided."""


@dataclass(frozen=True)
class Vote:
    probabilities: np.ndarray
    """(target items, classes)."""
    agreement: float
    """How often a member picks the ensemble's label."""


@dataclass(frozen=True)
class SelfTrainingEnsemble(Adapter):
    description = "self-training on the target's clusters"

    neighbours: int = NEIGHBOURS
    rounds: int = ROUNDS
    components: int | None = None
    landmarks: int = LANDMARKS

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return structure_obstacle(diagnosis)

    def vote(self, data: FeatureSet, space: Space, quick: bool = False) -> Vote:
        """Label the target. If `quick`, a quarter of the members run."""
        assumptions = ASSUMPTIONS if data.stated_priors is None else {(1.0, True): 1.0}
        priors, classes = first_priors(data).astype(np.float32), len(space.means)
        is_quick = quick or len(space.target) * classes > CROWDED
        ridges = {USUAL_WHITENING: RIDGES[USUAL_WHITENING][-1:]} if is_quick else RIDGES
        totals = np.zeros((len(assumptions), len(space.target), classes), np.float32)
        graphs, picks = {}, [list[np.ndarray]() for _ in assumptions]
        for strength, penalties in ridges.items():
            white = space.whitened(strength)
            points = on_sphere(white.target, plane_height(white.target))
            graph = feature_space.neighbour_graph(points, self.neighbours, classes)
            graphs[strength] = graph
            settings = product(penalties, (True, False), enumerate(assumptions))
            for ridge, is_on_sphere, (place, assumption) in settings:
                member = Member(ridge, is_on_sphere, *assumption)
                # On matrices this small, BLAS threads spend longer waiting than working.
                with thread_pools().limit(limits=1, user_api="blas"):
                    probabilities = _self_train(white, graph, priors, self.rounds, member)
                totals[place] += probabilities
                picks[place].append(probabilities.argmax(1))

        # The wrong assumption splits real clusters to fill its classes, and cuts more of the graph.
        fits = [feature_space.coherence(graphs[USUAL_WHITENING], one) for one in totals.argmax(2)]
        merits = np.log(list(assumptions.values())) + np.array(fits) / COHERENCE_SCALE
        # Merging classes cuts few edges too, which is how an uncentred start fails under drift.
        merits[[not centred for _, centred in assumptions]] -= max(0, space.drift() - LARGE_DRIFT)
        consensus = np.tensordot(softmax(merits), totals / totals.sum(2, keepdims=True), 1)
        agreement = softmax(merits) @ (np.array(picks) == consensus.argmax(1)).mean((1, 2))
        return Vote(consensus.astype(np.float32), float(agreement))

    def distil(self, space: Space, probabilities: np.ndarray, seed: int) -> KernelHead:
        """Fit a head that labels any item, by kernel ridge regression onto the `probabilities`.

        Source items, moved onto the target, take a small part. They keep a class that this sample
        of the target lacks available to later items.
        """
        space, (count, classes) = space.whitened(USUAL_WHITENING), probabilities.shape
        offsets = probabilities.mean(0) @ space.means * ~space.from_target[:, None]
        rows = np.concatenate([space.target, space.labelled - offsets])
        height, sharpness = plane_height(rows), 1.0
        points = on_sphere(rows, height).astype(np.float32)
        landmarks = points[numpy_generator(seed, "landmarks").permutation(count)[: self.landmarks]]
        if len(landmarks) > 1:  # A landmark's influence fades over the distance to its neighbours.
            distances = feature_space.nearest_in(landmarks, None, NEIGHBOURS)[1][:, -1]
            sharpness = 1 / max(float(np.median(distances)) ** 2 / 2, 0.01)

        wanted = np.concatenate([probabilities, np.eye(classes)[space.labels]]) - 1 / classes
        weights = np.where(space.from_target, 1 / count, SOURCE_SHARE_IN_HEAD / len(space.labels))
        roots = np.sqrt(np.concatenate([np.full(count, 1 / count), weights]))[:, None]
        basis = kernel_basis(points, landmarks, sharpness)
        (solution,) = ridge_weights(basis * roots, wanted * roots, [HEAD_RIDGE])
        scores = basis[:count] @ solution
        scale = minimize_scalar(
            lambda scale: -(probabilities * log_softmax(scale * scores, 1)).sum(), bounds=(1, 30)
        ).x
        placing = space.rooted, space.target_centre, space.axes / height
        return KernelHead(*placing, landmarks, sharpness, scale * solution.T, np.zeros(classes))

    def label(self, data: FeatureSet, quick: bool = False) -> tuple[Space, Vote]:
        """Label the target. If `quick`, with fewer source items, members and rounds."""
        space = Space.of(data, self.components, quick)
        settings = replace(self, rounds=min(self.rounds, FEW_ROUNDS)) if quick else self
        return space, settings.vote(data, space, quick)

    def alone(self, data: FeatureSet) -> Head:
        """Return the ensemble's head, without the source-only model."""
        space, vote = self.label(data)
        return self.distil(space, vote.probabilities, data.seed)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        parts = self.alone(data), DomainScaling().fit(data, source_only)
        return Mixture((WEIGHT, 1 - WEIGHT), parts=parts)

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        voted = self.label(data, quick=True)[1].probabilities
        return WEIGHT * voted + (1 - WEIGHT) * DomainScaling().preview(data, source_only)


# Centring alone: a logistic head, with each domain about its own centre.

CENTRED_STRENGTH = 0.1
"""scikit-learn's 1 / C, for rows of unit length."""


class CentredLogistic:
    """A logistic head, with the target's mean at that of a source with the class `priors`."""

    def __init__(self, space: Space, priors: np.ndarray) -> None:
        self.space, self.height = space, plane_height(space.labelled)
        self.offset = (priors @ space.means).astype(np.float32)
        moved = space.labelled + self.offset * space.from_target[:, None]
        self.labelled = on_sphere(moved, self.height)
        self.solver = Logistic(len(space.means))
        self.refit(space.target[:0], space.labels[:0])

    def refit(self, target: np.ndarray, labels: np.ndarray) -> None:
        """Fit on the labelled items and these rows of the target, starting from the last fit."""
        rows = np.concatenate([self.labelled, on_sphere(target + self.offset, self.height)])
        labels = np.concatenate([self.space.labels, labels])
        self.weight, self.bias = self.solver.fit(rows, labels, CENTRED_STRENGTH, None)

    def on_target(self) -> np.ndarray:
        points = on_sphere(self.space.target + self.offset, self.height)
        return np.asarray(softmax(points @ self.weight.T + self.bias, 1), np.float32)

    def head(self) -> KernelHead:
        """Return it as a kernel head without landmarks."""
        centre = self.space.target_centre - np.linalg.lstsq(self.space.axes.T, self.offset)[0]
        placing = self.space.rooted, centre, self.space.axes / self.height
        return KernelHead(*placing, self.weight[:0], 1.0, self.weight, self.bias)


class Centring(Adapter):
    """Centres each domain, since another camera or sensor moves all items much the same way."""

    description = "centring each domain"

    def suits(self, data: FeatureSet) -> bool:
        return bool(data.views)

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return embedding_obstacle(diagnosis)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        return CentredLogistic(Space.of(data), first_priors(data)).head()
