"""Adapting with the user's scikit-learn classifier as the reference, and predicting with both."""

from dataclasses import replace
from typing import Any

import numpy as np

from acclimate.adapting.fit import Outcome, fit
from acclimate.data.domains import Domains
from acclimate.data.items import Items
from acclimate.deep.network import Network
from acclimate.learners.estimator import OwnEstimator, rows_of
from acclimate.learners.recalled import (
    Answers,
    probabilities_given,
    tell,
    with_own_reference,
)
from acclimate.predicting.prediction import Results, features_of
from acclimate.recipe.schema import Recipe
from acclimate.stages.state import State


def fit_against(
    recipe: Recipe, start: Network, domains: Domains, known: list[tuple[Items, np.ndarray]]
) -> Outcome:
    """`known` has the estimator's probabilities: any target's, then the source's out of fold."""

    def as_baseline(base: State) -> State:
        answers = []
        for items, probabilities in known:
            embedded = features_of(base.model, items)
            answers.append(Answers(embedded.values, probabilities[embedded.positions]))
        return with_own_reference(base, answers)

    outcome = fit(recipe, start, domains, as_baseline=as_baseline)
    tell(outcome.model.head, [])  # A fitted model need not carry its data.
    return outcome


def probabilities_with(own: OwnEstimator, X: Any, model: Network, items: Items) -> Results:
    """`X` holds the same items in the form that the estimator takes."""
    embedded = features_of(model, items)
    theirs = own.probabilities(rows_of(X, embedded.positions))
    return replace(embedded, values=probabilities_given(model.head, embedded.values, theirs))
