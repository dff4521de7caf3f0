"""STOC on fixed features: a contrastive map in closed form, then self-training in its space.

A linear map that keeps views of an item together and items apart is given by the generalised
eigenvectors of the features' covariance against that between views (Garg et al. 2023). Which
families of views to use, and how strongly, is chosen from the data.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy import linalg, sparse

from acclimate.adapters import self_training
from acclimate.adapters.self_training import CentredLogistic, Centring, SelfTrainingEnsemble, Space
from acclimate.compute import numpy_generator
from acclimate.models import feature_space
from acclimate.models.feature_space import NEIGHBOURS, class_means, squared_distances, unit
from acclimate.models.heads import Head, signed_root
from acclimate.models.learners.base import FeatureSet
from acclimate.models.priors import balance, supported_priors
from acclimate.models.view_embedding import Families, ViewPairs
from acclimate.store.summary import ContrastiveFindings, StageEffect, ViewFamily

STRENGTHS = (1 / 3, 1, 3)
"""The weights of the views' covariance that are tried, against a ridge of the same trace."""
MOST_LOSS = 0.1
"""Of accuracy on the source, that a family may cost if it closes most of the domains' gap."""
SPARE_COMPONENTS = 2
"""The map picks its components from this many times as many principal ones."""


# The contrastive map.


@dataclass(frozen=True)
class Trial:
    """What a map does, as far as can be told without the target's labels."""

    right: np.ndarray
    """For each labelled item, whether the nearest class mean is its own."""
    weights: np.ndarray
    """They sum to 1, and give each class the same."""
    gap: float
    """The squared distance between the domains' means, over the variance within a domain."""

    @classmethod
    def of(cls, space: Space) -> Self:
        """Score the space by its nearest class means. A fitted head would undo any linear map."""
        _, labels, counts = np.unique(space.labels, return_inverse=True, return_counts=True)
        points = unit(space.labelled)
        distances = squared_distances(points, class_means(points, labels))
        # As if each item had been left out of its own class's mean.
        distances[np.arange(len(labels)), labels] *= ((counts / (counts - 1).clip(1)) ** 2)[labels]
        gap = np.square(space.shift).sum() / (space.variances.sum() / 2 + 1e-12)
        return cls(distances.argmin(1) == labels, 1 / counts[labels] / len(counts), float(gap))

    @property
    def accuracy(self) -> float:
        return float(self.weights @ self.right)

    def trails(self, other: Self) -> bool:
        """Return whether it is less accurate than `other` by more than a standard error."""
        error = np.linalg.norm(self.weights[self.right != other.right])
        return bool(self.accuracy < other.accuracy - error)


def _displacements(space: Space, families: Families) -> np.ndarray:
    """Return (N, components): how far each view lies from its item. Without views, a zero row."""
    if not families:
        return np.zeros_like(space.target[:1])
    pairs = ViewPairs.join(families.values())
    plain, viewed = (signed_root(rows, space.rooted) for rows in (pairs.plain, pairs.viewed))
    return np.asarray((viewed - plain) @ space.axes)


def _mapped(space: Space, families: Families, strength: float, components: int) -> Space:
    """Shrink the directions along which views move an item, and keep the leading ones left."""
    ridged = np.eye(len(space.variances))
    if (moves := _displacements(space, families)).any():
        within = moves.T @ moves
        ridged += strength * len(within) / np.trace(within) * within
    variances, axes = linalg.eigh(np.diag(space.variances), ridged)
    variances, axes = variances[-components:].clip(0), axes[:, -components:]
    return space.projected(axes.astype(np.float32), variances.astype(np.float32))


def _is_useful(trial: Trial, unmapped: Trial) -> bool:
    """Return whether a map brings the domains closer or parts the classes, and keeps the classes.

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
    """Of each family by itself, at the greatest strength."""
    without_map: Trial
    kept: Families
    strength: float
    """At 0 nothing is mapped."""

    @classmethod
    def of(cls, data: FeatureSet, components: int | None = None, quick: bool = False) -> Self:
        """Keep the useful families, at the weakest strength that is as good as any on the source.

        A map that the labels do not ask for may remove what parts the classes in the target.
        """
        components = components or self_training.usual_components(data.labels)
        space = Space.of(data, SPARE_COMPONENTS * components, quick)

        def tried(families: Families, strength: float) -> Trial:
            return Trial.of(_mapped(space, families, strength, components))

        without = tried({}, 0)
        trials = {name: tried({name: pairs}, max(STRENGTHS)) for name, pairs in data.views.items()}
        kept = {name: data.views[name] for name in trials if _is_useful(trials[name], without)}
        together = {one: tried(kept, one) for one in STRENGTHS} if kept else {0.0: without}
        best = max(together.values(), key=lambda trial: trial.accuracy)
        strength = min(strength for strength, trial in together.items() if not trial.trails(best))
        return cls(space, components, trials, without, kept, strength)

    def space(self, is_mapped: bool = True) -> Space:
        return _mapped(self.unmapped, self.kept, is_mapped * self.strength, self.components)


# Self-training in the mapped space.


def _target_graph(space: Space, neighbours: int = NEIGHBOURS) -> sparse.csr_array:
    points = unit(space.whitened(self_training.USUAL_WHITENING).target)
    return feature_space.neighbour_graph(points, neighbours, len(space.means))


def _train_on_strong_views(head: CentredLogistic, moves: np.ndarray, seed: int) -> None:
    """Self-train the head on items that are moved as views move them, with their unmoved labels."""
    generator = numpy_generator(seed, "strong views")
    # What a family does to every item alike would only put the target off its centre.
    moves = moves - moves.mean(0)
    for share in np.linspace(self_training.FIRST_SHARE, 1, self_training.FEW_ROUNDS):
        probabilities = head.on_target()
        sure = np.flatnonzero(self_training.confident_weights(probabilities, share))
        strong = head.space.target[sure] + generator.choice(moves, len(sure))
        head.refit(strong, probabilities[sure].argmax(1))


@dataclass(frozen=True)
class ContrastiveSelfTraining(Centring):
    description = "contrastive learning on views, then self-training"

    ensemble: SelfTrainingEnsemble = field(default_factory=SelfTrainingEnsemble)
    """Its settings apply here too."""

    def _label(self, data: FeatureSet, space: Space, families: Families) -> np.ndarray:
        """Return probabilities for the target.

        The ensemble wins where classes form clusters, and can go far astray where they do not. So
        half of the say goes to two self-trainers that stay close to the centred head.
        """
        priors, is_stated = self_training.first_priors(data), data.stated_priors is not None
        vote = self.ensemble.vote(data, space, quick=True)
        if not is_stated:
            priors = supported_priors(vote.probabilities, priors, vote.agreement)
        head, graph = CentredLogistic(space, priors), _target_graph(space, self.ensemble.neighbours)
        smoothed = feature_space.propagated(graph, head.on_target(), *self_training.SMOOTHING)
        _train_on_strong_views(head, _displacements(space, families), data.seed)
        mixed = (2 * vote.probabilities + smoothed + head.on_target()) / 4
        return balance(mixed, priors, is_stated)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        """Average the labels with and without the map, as a hedge against views that mislead."""
        learnt = ContrastiveMap.of(data, self.ensemble.components)
        spaces = [learnt.space(False), learnt.space()] if learnt.kept else [learnt.space()]
        labels = np.mean([self._label(data, space, learnt.kept) for space in spaces], 0)
        return self.ensemble.distil(spaces[-1], labels, data.seed)

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        learnt = ContrastiveMap.of(data, self.ensemble.components, quick=True)
        return self._label(data, learnt.space(), learnt.kept)


def findings(
    data: FeatureSet, source_only: Head, adapted: Head, components: int | None = None
) -> ContrastiveFindings:
    """Return what the report says: which views were kept, and what each stage changed."""
    learnt, priors = ContrastiveMap.of(data, components), self_training.first_priors(data)
    unmapped, without = learnt.space(is_mapped=False), learnt.without_map
    heads = {
        "source-only": source_only,
        "centring": CentredLogistic(unmapped, priors).head(),
        "contrastive map": CentredLogistic(learnt.space(), priors).head(),
        "self-training": adapted,
    }
    pairs = ViewPairs.join((learnt.kept or data.views).values())
    inputs = data.target, pairs.plain[pairs.in_target], pairs.viewed[pairs.in_target]
    graph, before = _target_graph(unmapped), source_only.all_scores(data.target).argmax(1)
    stages = []
    for name, head in heads.items():
        labels, plain, viewed = (head.all_scores(rows).argmax(1) for rows in inputs)
        effect = StageEffect(
            name=name,
            relabelled=float(np.mean(labels != before)),
            view_agreement=float(np.mean(plain == viewed)),
            neighbour_agreement=max(0, feature_space.coherence(graph, labels)),
        )
        stages.append(effect)
        before = labels
    families = [
        ViewFamily(
            name=name,
            kept=name in learnt.kept,
            source_gain=trial.accuracy - without.accuracy,
            gap_left=trial.gap / (without.gap + 1e-12),
        )
        for name, trial in learnt.trials.items()
    ]
    return ContrastiveFindings(families=families, strength=learnt.strength, stages=stages)
