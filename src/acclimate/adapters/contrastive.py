"""STOC on fixed features: the contrastive map, then self-training in the space that it gives."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import linalg, sparse

from acclimate.adapters.base import Adapter, Diagnosis, embedding_obstacle
from acclimate.adapters.self_training import (
    FIRST_SHARE,
    GRAPH_WHITENING,
    NEIGHBOURS,
    CentredLogistic,
    SelfTrainingEnsemble,
    confident_weights,
    distil,
    first_priors,
    neighbour_count,
    propagated,
    space_of,
    vote,
)
from acclimate.compute import numpy_generator
from acclimate.models.feature_space import Space, class_means, usual_components
from acclimate.models.geometry import coherence, neighbour_graph, unit
from acclimate.models.heads import Head, signed_root
from acclimate.models.learners.base import FeatureSet
from acclimate.models.priors import balance, supported_priors
from acclimate.models.view_embedding import Families, ViewPairs
from acclimate.store.summary import ContrastiveFindings, StageEffect, ViewFamily

# The contrastive map in closed form, with its views and strength chosen from the data.
#
# A linear map that keeps views of an item together and items apart is given by the generalised
# eigenvectors of the features' covariance against that between views (Garg et al. 2023).

STRENGTHS = (1 / 3, 1, 3)
"""The weight of the views' covariance against a ridge of the same trace. At 0 nothing is mapped."""
TRIAL_STRENGTH = 3
"""Each family is tried alone at the most that it could be given."""
MOST_LOSS = 0.1
SPARE_COMPONENTS = 2
"""The map picks its components from this many times as many principal ones."""


@dataclass(frozen=True)
class Trial:
    """What a map does, as far as can be told without the target's labels."""

    right: np.ndarray
    """For each labelled item, whether the nearest class mean is its own."""
    weights: np.ndarray
    """They sum to 1, and give each class the same."""
    gap: float
    """The squared distance between the domains' means, over the variance within a domain."""

    @property
    def accuracy(self) -> float:
        return float(self.weights @ self.right)

    def trails(self, other: "Trial") -> bool:
        """By more than a standard error."""
        error = np.linalg.norm(self.weights[self.right != other.right])
        return bool(self.accuracy < other.accuracy - error)


def _displacements(space: Space, pairs: ViewPairs) -> np.ndarray:
    """(N, components): how far each view lies from its item."""
    plain, viewed = (signed_root(rows, space.rooted) for rows in (pairs.plain, pairs.viewed))
    return np.asarray((viewed - plain) @ space.axes)


def _mapped(space: Space, pairs: list[ViewPairs], strength: float, components: int) -> Space:
    """Directions along which views move an item are shrunk, and the leading ones left are kept."""
    width = len(space.variances)
    ridged = np.eye(width)
    if pairs and (moves := _displacements(space, ViewPairs.join(pairs))).any():
        within = moves.T @ moves
        ridged += strength * width / np.trace(within) * within
    variances, axes = linalg.eigh(np.diag(space.variances), ridged)
    axes = axes[:, -components:].astype(np.float32)
    return replace(
        space,
        axes=space.axes @ axes,
        variances=variances[-components:].clip(0).astype(np.float32),
        labelled=space.labelled @ axes,
        target=space.target @ axes,
        means=space.means @ axes,
    )


def _trial(space: Space) -> Trial:
    """Class means weigh directions as distances do. A fitted head would undo any linear map."""
    _, labels, counts = np.unique(space.labels, return_inverse=True, return_counts=True)
    points = unit(space.labelled)
    means = class_means(points, labels)
    distances = np.square(points).sum(1)[:, None] - 2 * points @ means.T + np.square(means).sum(1)
    # As if each item had been left out of its own class's mean.
    distances[np.arange(len(labels)), labels] *= np.square(counts / (counts - 1).clip(1))[labels]
    gap = np.square(space.shift).sum() / (space.variances.sum() / 2 + 1e-12)
    return Trial(distances.argmin(1) == labels, 1 / counts[labels] / len(counts), float(gap))


def _is_useful(trial: Trial, unmapped: Trial) -> bool:
    """It brings the domains closer or parts the source's classes, and keeps the classes.

    The source may lean on the very thing that differs between the domains, such as which way up a
    sensor is worn. So a family that closes most of the gap may cost it a little.
    """
    if trial.trails(unmapped):
        is_mild = trial.accuracy >= unmapped.accuracy - MOST_LOSS
        return is_mild and trial.gap < unmapped.gap / 2
    return trial.gap < unmapped.gap or unmapped.trails(trial)


@dataclass(frozen=True)
class ContrastiveMap:
    unmapped: Space
    components: int
    trials: dict[str, Trial]
    """Of each family by itself."""
    without_map: Trial
    kept: Families
    strength: float

    @classmethod
    def of(
        cls, data: FeatureSet, components: int | None = None, quick: bool = False
    ) -> "ContrastiveMap":
        """The useful families, at the weakest strength that is as good as any on the source.

        A map that the labels do not ask for may remove what parts the classes in the target.
        """
        components = components or usual_components(data.labels)
        space = space_of(data, SPARE_COMPONENTS * components, quick)

        def tried(pairs: list[ViewPairs], strength: float) -> Trial:
            return _trial(_mapped(space, pairs, strength, components))

        without = tried([], 0)
        trials = {name: tried([pairs], TRIAL_STRENGTH) for name, pairs in data.views.items()}
        kept = {name: data.views[name] for name in trials if _is_useful(trials[name], without)}
        if not kept:
            return cls(space, components, trials, without, kept, 0)
        together = {strength: tried(list(kept.values()), strength) for strength in STRENGTHS}
        best = max(together.values(), key=lambda trial: trial.accuracy)
        strength = min(strength for strength, trial in together.items() if not trial.trails(best))
        return cls(space, components, trials, without, kept, strength)

    def space(self, multiple: float = 1) -> Space:
        """At that multiple of the chosen strength."""
        pairs = list(self.kept.values())
        return _mapped(self.unmapped, pairs, multiple * self.strength, self.components)

    def moves(self, space: Space) -> np.ndarray:
        """How the kept views move items in `space`. With none kept, one row of zeros."""
        if not self.kept:
            return np.zeros_like(space.target[:1])
        return _displacements(space, ViewPairs.join(self.kept.values()))


# STOC on fixed features: the contrastive map, then self-training in the space that it gives.

ROUNDS = 5
MULTIPLES = (0, 1)
"""Of the chosen strength. A whole cluster can change class between the two, so their labels are
averaged, and the one without a map is a hedge against views that mislead."""


def target_graph(space: Space, neighbours: int = NEIGHBOURS) -> sparse.csr_array:
    points = unit(space.target * space.whitening(GRAPH_WHITENING))
    return neighbour_graph(points, neighbour_count(space, neighbours))


def _weak_teaches_strong(head: CentredLogistic, moves: np.ndarray, seed: int) -> None:
    """The plain item gives the label, and the item as a view would move it learns that label."""
    target, generator = head.space.target, numpy_generator(seed, "strong views")
    # What a family does to every item alike would only put the target off its centre.
    moves = moves - moves.mean(0)
    for share in np.linspace(FIRST_SHARE, 1, ROUNDS):
        probabilities = head.on_target()
        sure = np.flatnonzero(confident_weights(probabilities, share))
        strong = target[sure] + generator.choice(moves, len(sure))
        head.refit(strong, probabilities[sure].argmax(1))


@dataclass(frozen=True)
class ContrastiveSelfTraining(Adapter):
    description = "contrastive learning on views, then self-training"

    ensemble: SelfTrainingEnsemble = field(default_factory=SelfTrainingEnsemble)
    """Its settings apply here too."""

    def suits(self, data: FeatureSet) -> bool:
        return bool(data.views)

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return embedding_obstacle(diagnosis)

    def self_train(self, data: FeatureSet, learnt: ContrastiveMap, multiple: float) -> np.ndarray:
        """The ensemble wins where classes form clusters, and can go far astray where they do not.

        So half of the say goes to two self-trainers that stay close to the centred head.
        """
        space, priors, settings = learnt.space(multiple), first_priors(data), self.ensemble
        is_stated = data.stated_priors is not None
        found = vote(space, priors, is_stated, settings.neighbours, settings.rounds, quick=True)
        if not is_stated:
            priors = supported_priors(found.probabilities, priors, found.agreement)
        head = CentredLogistic(space, priors)
        smoothed = propagated(target_graph(space, settings.neighbours), head.on_target())
        _weak_teaches_strong(head, learnt.moves(space), data.seed)
        mixed = (2 * found.probabilities + smoothed + head.on_target()) / 4
        return balance(mixed, priors, is_stated)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        learnt = ContrastiveMap.of(data, self.ensemble.components)
        multiples = MULTIPLES if learnt.strength else (0,)
        labels = np.mean([self.self_train(data, learnt, one) for one in multiples], 0)
        return distil(learnt.space(), labels, self.ensemble.landmarks, data.seed)

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        learnt = ContrastiveMap.of(data, self.ensemble.components, quick=True)
        return self.self_train(data, learnt, 1)


# What the report says of the two stages: which views were kept, and what each stage changed.


def _labels(head: Head, features: np.ndarray) -> np.ndarray:
    return np.asarray(head.all_scores(features).argmax(1))


def findings(
    data: FeatureSet, source_only: Head, adapted: Head, components: int | None = None
) -> ContrastiveFindings:
    learnt, priors = ContrastiveMap.of(data, components), first_priors(data)
    unmapped = learnt.space(0)
    heads = {
        "source-only": source_only,
        "centring": CentredLogistic(unmapped, priors).head(),
        "contrastive map": CentredLogistic(learnt.space(), priors).head(),
        "self-training": adapted,
    }
    pairs = ViewPairs.join((learnt.kept or data.views).values())
    plain, viewed = pairs.plain[pairs.in_target], pairs.viewed[pairs.in_target]
    graph, before, stages = target_graph(unmapped), _labels(source_only, data.target), []
    for name, head in heads.items():
        labels = _labels(head, data.target)
        stages.append(
            StageEffect(
                name=name,
                relabelled=float(np.mean(labels != before)),
                view_agreement=float(np.mean(_labels(head, plain) == _labels(head, viewed))),
                neighbour_agreement=max(0, coherence(graph, labels)),
            )
        )
        before = labels
    families = [
        ViewFamily(
            name=name,
            kept=name in learnt.kept,
            source_gain=trial.accuracy - learnt.without_map.accuracy,
            gap_left=trial.gap / (learnt.without_map.gap + 1e-12),
        )
        for name, trial in learnt.trials.items()
    ]
    return ContrastiveFindings(families=families, strength=learnt.strength, stages=stages)
