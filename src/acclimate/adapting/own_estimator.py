"""Adapting with the user's scikit-learn estimator as the source-only model, and predicting."""

from dataclasses import replace

import numpy as np

from acclimate.adapting.fit import fit
from acclimate.adapting.outcome import Outcome
from acclimate.data.domains import Domains
from acclimate.data.items import Items
from acclimate.data.pool import blocks
from acclimate.heads.base import BLOCK
from acclimate.learners.recalled import Answers, Recalled, recalling, told
from acclimate.models.encoder import Results
from acclimate.models.model import Model
from acclimate.predicting.prediction import features_of
from acclimate.recipe.schema import Recipe
from acclimate.stages.state import State


def fit_against(
    recipe: Recipe, start: Model, domains: Domains, known: list[tuple[Items, np.ndarray]]
) -> Outcome:
    """`known` has the estimator's answers: any target's, then the source's out of fold."""

    def as_baseline(base: State) -> State:
        answers = []
        for items, theirs in known:
            embedded = features_of(base.model, items)
            answers.append(
                Answers(embedded.values, base.model.task.as_scores(theirs[embedded.positions]))
            )
        theirs = base.source_only and recalling(base.source_only, answers)
        return replace(
            base.with_head(Recalled(answers, parts=(base.model.head,))), source_only=theirs
        )

    outcome = fit(recipe, start, domains, as_baseline=as_baseline)
    bare = replace(outcome.model, head=told(outcome.model.head, []))  # It need not carry its data.
    return replace(outcome, baseline=bare, adapted=bare)


def predictions_with(theirs: np.ndarray, model: Model, items: Items) -> Results:
    """`theirs` are the estimator's answers for the same items."""
    embedded = features_of(model, items)
    features, theirs = embedded.values, model.task.as_scores(theirs[embedded.positions])
    parts = [
        told(model.head, [Answers(features[some], theirs[some])]).all_scores(features[some])
        for some in blocks(len(features), BLOCK)
    ]
    return replace(embedded, values=model.task.link(np.concatenate(parts)))
