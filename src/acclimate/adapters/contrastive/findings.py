"""What the report says of the two stages: which views were kept, and what each stage changed."""

import numpy as np

from acclimate.adapters.centring import CentredLogistic
from acclimate.adapters.contrastive.adapter import target_graph
from acclimate.adapters.contrastive.linear_map import ContrastiveMap
from acclimate.adapters.ensemble.adapter import first_priors
from acclimate.geometry.neighbours import coherence
from acclimate.heads.base import Head
from acclimate.learners.feature_set import FeatureSet
from acclimate.models.view_pairs import ViewPairs
from acclimate.runs.summary import ContrastiveFindings, StageEffect, ViewFamily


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
