"""The default way to adapt a classifier: one weighted average of diverse candidates.

Without labels, nothing shows reliably which candidate is best on a target, and each fails badly
on some. Their mistakes differ, so the average gains about as much as the best of them usually does,
and harms far less often. Its core is STOC (Garg et al. 2023): self-training in the space of a
contrastive map.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import softmax

from acclimate.adapters import contrastive
from acclimate.adapters.base import MOST_OVERLAP, ONLY_PRIORS, Adapter, Diagnosis
from acclimate.adapters.contrastive import Spaces
from acclimate.adapters.scaling import DomainScaling
from acclimate.adapters.self_training import distil, self_train, smoothed
from acclimate.adapters.space import USUAL_WHITENING, Space, density_offset, first_priors
from acclimate.compute import thread_pools
from acclimate.data.domains import FROM_TARGET
from acclimate.models.feature_space import NEIGHBOURS, SMALL_SAMPLE, coherence
from acclimate.models.heads import Head, Mixture
from acclimate.models.learners.base import FeatureSet
from acclimate.models.view_embedding import ViewPairs
from acclimate.store.summary import ContrastiveFindings, StageEffect

Votes = dict[str, np.ndarray]
"""Each candidate's (target items, classes) probabilities, by its name."""

CANDIDATES = ("source-only", "rescaled", "recentred", "centred", "self-trained", "balanced")
"""In order, they are:

- the source-only model;
- the same model, given the target with the source's means and spreads;
- the same model, with its scores centred by density and smoothed over similar items;
- a ridge classifier, with the target centred by density;
- that classifier after self-training;
- self-training that expects the source's class priors, and so starts from plain centring.
"""
WEIGHTS = {"encoder": (1, 1, 2, 1, 2, 1), "table": (1, 2, 1, 1, 1, 2)}
"""The weights of the `CANDIDATES`. A new instrument changes a table's columns one by one, which
rescaling undoes. Many other weights do about as well, as benchmarks/adapting.py shows."""
TRAINED_WEIGHT, TUNED_WEIGHT = 0.5, 0.3
"""The weights of a network trained from scratch, and of a tuned encoder. The rest goes to the
average on fixed features, which is far stronger where the encoder is pretrained."""


def weighted(votes: Votes, weights: Mapping[str, float]) -> np.ndarray:
    return np.average([votes[name] for name in weights], 0, list(weights.values()))


@dataclass(frozen=True)
class SelfTraining(Adapter):
    """Only the self-trained candidates. That is riskier, so it must win on held-out groups."""

    description = "training on its own most confident predictions for the target (self-training)"

    neighbours: int = NEIGHBOURS
    rounds: int = 5
    components: int | None = None
    landmarks: int = SMALL_SAMPLE

    def ridge_votes(self, data: FeatureSet, spaces: Spaces) -> Votes:
        """Return the votes of the ridge classifiers.

        Each is the mean of two, since views may mislead and no whitening suits all data: one
        without the contrastive map, and one with it that is whitened further for self-training.
        """
        priors = first_priors(data)

        @cache  # Without a contrastive map, the two spaces are the same one.
        def vote(space: Space, whitening: float, rounds: int, is_balanced: bool) -> np.ndarray:
            space, graph = space.whitened(whitening), space.graph(self.neighbours)
            # On matrices this small, BLAS threads spend longer waiting than working.
            with thread_pools().limit(limits=1, user_api="blas"):
                offset = priors @ space.means if is_balanced else space.offset_by_density(priors)
                return self_train(space, graph, offset, rounds, priors if is_balanced else None)

        each = []
        for space, whitening in ((spaces.plain, USUAL_WHITENING), (spaces.mapped, 1)):
            centred = vote(space, USUAL_WHITENING, 0, is_balanced=False)
            trained = vote(space, whitening, self.rounds, is_balanced=False)
            each.append((centred, trained, vote(space, whitening, self.rounds, is_balanced=True)))
        return dict(zip(CANDIDATES[3:], np.mean(each, 0), strict=True))

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        spaces = Spaces.of(data, self.components)
        labels = weighted(self.ridge_votes(data, spaces), {"self-trained": 1, "balanced": 1})
        return distil(spaces.mapped, labels, data.seed, self.landmarks)


def _recentred(data: FeatureSet, head: Head) -> np.ndarray:
    """Return the head's probabilities for the target, once its scores are centred by density."""
    some = data.with_source(np.flatnonzero(data.sample_domain != FROM_TARGET)).sampled(SMALL_SAMPLE)
    source, target = head.all_scores(some.source), head.all_scores(data.target)
    differences = np.eye(data.classes) - 1 / data.classes  # Only these decide a label.
    offset = density_offset(source, some.labels, target, first_priors(data), differences)
    return softmax(target + offset, 1)


class Average(SelfTraining):
    description = "combining several methods (rescaling, centring and self-training)"

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        if diagnosis.explained_by_priors >= 1:
            return ONLY_PRIORS
        if diagnosis.overlap > MOST_OVERLAP:
            return "the classes overlap too much to adapt safely without target labels"
        return None

    def _target_votes(self, data: FeatureSet, source_only: Head, spaces: Spaces) -> Votes:
        """Return the votes of the candidates that label the target but give no head."""
        recentred = smoothed(spaces.plain.graph(self.neighbours), _recentred(data, source_only))
        return {"recentred": recentred} | self.ridge_votes(data, spaces)

    def votes(self, data: FeatureSet, source_only: Head, spaces: Spaces) -> Votes:
        return {
            "source-only": source_only.probabilities(data.target),
            "rescaled": DomainScaling().preview(data, source_only),
        } | self._target_votes(data, source_only, spaces)

    def weights(self, data: FeatureSet) -> dict[str, float]:
        counts = np.array(WEIGHTS["encoder" if data.columns is None else "table"])
        return dict(zip(CANDIDATES, counts / counts.sum(), strict=True))

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        votes = self.votes(data, source_only, Spaces.of(data, self.components))
        return weighted(votes, self.weights(data))

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        return self.fit_with_findings(data, source_only)[0]

    def fit_with_findings(
        self, data: FeatureSet, source_only: Head
    ) -> tuple[Head, ContrastiveFindings | None]:
        """Return the head and, if the data has views, the report's figures about them.

        Two candidates are heads already. One more head learns the labels of all the others.
        """
        spaces, weights = Spaces.of(data, self.components), self.weights(data)
        votes = self._target_votes(data, source_only, spaces)
        shares = weights.pop("source-only"), weights.pop("rescaled"), sum(weights.values())
        learnt = distil(spaces.mapped, weighted(votes, weights), data.seed, self.landmarks)
        head = Mixture(shares, parts=(source_only, DomainScaling().fit(data, source_only), learnt))
        if not data.views:
            return head, None
        centred = distil(spaces.mapped, votes["centred"], data.seed)
        trained = distil(spaces.mapped, votes["self-trained"], data.seed)
        stages = {
            "Source-only model, before adapting": source_only,
            "After aligning the target with the source (contrastive map and centring)": centred,
            "After training on its own confident predictions (self-training)": trained,
            "After averaging with the other methods": head,
        }
        return head, _findings(data, spaces, stages)


def joined(trained: Head, weight: float, data: FeatureSet, others: np.ndarray) -> Head:
    """Return the average of a trained network's head, with that `weight`, and the other candidates.

    `data` has the network's features, and `others` the others' probabilities for its target. They
    come from another encoder, so a head on the network's features learns them.
    """
    learnt = distil(Spaces.of(data).plain, others, data.seed)
    return Mixture((weight, 1 - weight), parts=(trained, learnt))


def _findings(data: FeatureSet, spaces: Spaces, heads: Mapping[str, Head]) -> ContrastiveFindings:
    """Return which views were kept, and what each of the `heads` changed from the one before."""
    kept = [data.views[one.name] for one in spaces.families if one.kept]
    pairs, graph = ViewPairs.join(kept or data.views.values()), spaces.plain.graph(NEIGHBOURS)
    inputs = data.target, pairs.plain[pairs.in_target], pairs.viewed[pairs.in_target]
    stages, before = [], None
    for name, head in heads.items():
        labels, plain, viewed = (head.all_scores(rows).argmax(1) for rows in inputs)
        effect = StageEffect(
            name=name,
            relabelled=0 if before is None else float(np.mean(labels != before)),
            view_agreement=float(np.mean(plain == viewed)),
            neighbour_agreement=max(0, coherence(graph, labels)),
        )
        stages.append(effect)
        before = labels
    strength = contrastive.STRENGTH * bool(kept)
    return ContrastiveFindings(families=spaces.families, strength=strength, stages=stages)
