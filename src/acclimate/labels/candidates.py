"""The adapted models that a run did not keep. Labels may show one of them to be the best."""

from dataclasses import replace

import numpy as np

from acclimate.data.label_files import OTHER
from acclimate.models.feature_space import sample
from acclimate.models.heads import GaussianProcessHead
from acclimate.models.learners.base import FeatureSet
from acclimate.models.model import Model
from acclimate.selection.delivery import FEWEST_TARGET
from acclimate.selection.registry import selector_of
from acclimate.store.features import LoadedRun

SAMPLE = 2000
"""Of each domain. The user is waiting, and labels will correct these models anyway."""


def _can_adapt(loaded: LoadedRun) -> bool:
    """The adapters need a source-only model that knows just the classes of the stored source."""
    baseline, stored = loaded.models["baseline"], loaded.stored
    return (
        len(stored.positions) >= FEWEST_TARGET
        and not loaded.summary.baseline_is_earlier
        and OTHER not in baseline.classes
        and loaded.task.for_refit(stored.labels)[0].classes == baseline.classes
    )


def other_candidates(loaded: LoadedRun) -> dict[str, Model]:
    """Every adapter's model, by its description, unless it predicts just what another does."""
    has_chosen = any(isinstance(one.head, GaussianProcessHead) for one in loaded.models.values())
    if has_chosen or not _can_adapt(loaded):
        return {}
    baseline, stored = loaded.models["baseline"], loaded.stored
    data = FeatureSet(
        stored.source.features["baseline"],
        stored.labels,
        stored.sample_domain,
        sample(stored.target.features["baseline"], SAMPLE),
        baseline.task,
        baseline.encoder.columns,
        unlearnt=baseline.encoder.is_unlearnt,
    ).sampled(SAMPLE)
    known = [
        model.task.labels(model.on_features(sample(stored.target.features[name], SAMPLE)))
        for name, model in loaded.models.items()
    ]
    found = {}
    for adapter in [one for one in selector_of(data.task).adapters.values() if one.suits(data)]:
        model = replace(baseline, head=adapter.fit(data, baseline.head))
        chosen = model.task.labels(model.on_features(data.target))
        if not any(np.array_equal(chosen, other) for other in known):
            known.append(chosen)
            found[adapter.description] = model
    return found
