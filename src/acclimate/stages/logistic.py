"""Plain logistic regression on standardised features: a head that later stages can train on."""

from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from acclimate.heads.linear import Linear
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.linear import labelled_features, linear_path
from acclimate.stages.base import Stage
from acclimate.stages.state import Context, State

SEARCHED = (1000, 100, 10, 1, 0.1)
FEWEST_TO_SEARCH_ON = 50


class LogisticConfig(Stage):
    regularisation: PositiveFloat | Literal["search"] = 1.0

    def run(self, state: State, context: Context) -> State:
        (features, source), strength = state.embed_source(context.seed), self.regularisation
        data = labelled_features(features, source.labels, len(state.model.classes))
        data = replace(data, weights=source.weights)
        if strength == "search":
            strength = best_regularisation(data)
        return state.with_head(fit_logistic(data, strength))


def fit_logistic(data: FeatureSet, regularisation: float = 1) -> Linear:
    """With scikit-learn's C = 1 / regularisation. The scaling is folded into the head."""
    (solved,) = linear_path(data, (regularisation,), bounded=False)
    return Linear(solved.weight, solved.bias - solved.weight @ solved.centre)


def best_regularisation(data: FeatureSet) -> float:
    """By the loss on a held-out third."""
    rest = data.without(held := data.folds()[0])
    # A class that the rest never shows would favour the head that is least sure of anything.
    held = held[np.isin(data.labels[held], rest.labels)]
    if len(held) < FEWEST_TO_SEARCH_ON:
        return 1
    own = np.arange(len(held)), data.labels[held]
    fits = [
        np.log(head.probabilities(data.source[held])[own] + 1e-12).mean()
        for head in linear_path(rest, SEARCHED, bounded=False)
    ]
    return SEARCHED[int(np.argmax(fits))]
