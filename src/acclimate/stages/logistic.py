"""Plain logistic regression on standardised features: a head that later stages can train on."""

from typing import Literal

import numpy as np
from pydantic import PositiveFloat
from torch import nn

from acclimate.learners.feature_set import FeatureSet, probabilities
from acclimate.learners.linear import linear_path
from acclimate.learners.source_only import split, without
from acclimate.stages.base import Stage
from acclimate.stages.state import Context, State

SEARCHED = (1000, 100, 10, 1, 0.1)
FEWEST_TO_SEARCH_ON = 50


class LogisticConfig(Stage):
    regularisation: PositiveFloat | Literal["search"] = 1.0

    def run(self, state: State, context: Context) -> State:
        model, (features, source) = state.model, state.embed_source(context.seed)
        problem, strength = (features, source.labels, len(model.classes)), self.regularisation
        if strength == "search":
            strength = best_regularisation(*problem)
        model.head = fit_logistic(*problem, strength).to(model.device)
        return state


def _problem(features: np.ndarray, labels: np.ndarray, classes: int) -> FeatureSet:
    return FeatureSet(features, labels, np.zeros_like(labels), features[:0], classes)


def fit_logistic(
    features: np.ndarray, labels: np.ndarray, classes: int, regularisation: float = 1
) -> nn.Linear:
    """With scikit-learn's C = 1 / regularisation. The scaling is folded into the head."""
    (solved,) = linear_path(_problem(features, labels, classes), (regularisation,), bounded=False)
    head: nn.Linear = nn.utils.skip_init(nn.Linear, features.shape[1], classes)
    head.load_state_dict(
        {"weight": solved.weight, "bias": solved.bias - solved.weight @ solved.centre}
    )
    return head


def best_regularisation(features: np.ndarray, labels: np.ndarray, classes: int) -> float:
    """By the loss on a held-out third."""
    problem = _problem(features, labels, classes)
    held = split(problem)[0]
    rest = without(problem, held)
    # A class that the rest never shows would favour the head that is least sure of anything.
    held = held[np.isin(labels[held], rest.labels)]
    if len(held) < FEWEST_TO_SEARCH_ON:
        return 1
    own = np.arange(len(held)), labels[held]
    fits = [
        np.log(probabilities(head, features[held])[own] + 1e-12).mean()
        for head in linear_path(rest, SEARCHED, bounded=False)
    ]
    return SEARCHED[int(np.argmax(fits))]


def cross_validated(
    features: np.ndarray, labels: np.ndarray, classes: int, folds: int = 3
) -> np.ndarray:
    """(N, classes) probabilities, each from a head that did not see that row."""
    problem, found = _problem(features, labels, classes), np.empty((len(labels), classes), "f4")
    for held in split(problem, folds, whole=True):
        (head,) = linear_path(without(problem, held), (1,))
        found[held] = probabilities(head, features[held])
    return found
