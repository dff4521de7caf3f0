"""The stages that train no network: heads solved on fixed features, and pseudo-labelling."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from acclimate.adapters.average import Average, SelfTraining
from acclimate.adapters.registry import adapters_for
from acclimate.adapters.reweighting import with_stated_priors
from acclimate.compute import release_memory
from acclimate.console import say
from acclimate.data.dataset import Profile
from acclimate.data.domains import Labelled
from acclimate.errors import AcclimateError
from acclimate.models.heads import Linear
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.linear import labelled_features, linear_path
from acclimate.models.learners.source_only import fit_source_only
from acclimate.models.priors import balance
from acclimate.models.view_embedding import embed_views
from acclimate.selection.delivery import best_candidate
from acclimate.selection.validation import assess
from acclimate.training.stage import SOLVER_TARGET_SAMPLE, PseudoLabels, Stage, State

if TYPE_CHECKING:
    from acclimate.training.recipe import Runner

SEARCHED = (1000, 100, 10, 1, 0.1)
"""The strengths of regularisation that "search" tries."""
FEWEST_TO_SEARCH_ON = 50


class SourceOnlyConfig(Stage):
    """Fits the source-only model."""

    needs_classes: ClassVar[bool] = False

    def describe(self) -> str:
        return "fitting the source-only model"

    def run(self, state: State, runner: Runner) -> State:
        fit = fit_source_only(state.features(runner.recipe.seed))
        release_memory()
        model = replace(state.model, head=fit.head, task=fit.data.task)
        return replace(state, model=model, source_only=fit)


class PropagateConfig(Stage):
    """Adapts on fixed features: by self-training, or by whichever adapter suits the data."""

    reads_target: ClassVar[bool] = True

    neighbours: int = Field(SelfTraining.neighbours, ge=0)
    rounds: int = Field(SelfTraining.rounds, ge=0)
    components: int | None = Field(None, ge=1)
    landmarks: int = Field(SelfTraining.landmarks, ge=0)
    sample: int = Field(SOLVER_TARGET_SAMPLE, ge=10)
    rehearse: bool = False
    """Whether to consider every adapter, which for classes usually gives their average."""

    @property
    def needs_classes(self) -> bool:
        return not self.rehearse

    def describe(self) -> str:
        return "trying several ways to adapt" if self.rehearse else self.method

    def run(self, state: State, runner: Runner) -> State:
        settings = self.neighbours, self.rounds, self.components, self.landmarks
        domains, priors = state.domains, state.domains.target_shares
        if fit := runner.source_only:
            data = replace(fit.data, target=state.embed_target(self.sample))
        else:
            data = state.features(runner.recipe.seed, self.sample)
        if self.rehearse:
            if not data.views:
                views = embed_views(state.model.encoder, domains.target, domains.source.pool)
                data = replace(data, views=views)
            fit = replace(fit, data=data) if fit else fit_source_only(data)
            stated = {"average": Average(*settings), "self-training": SelfTraining(*settings)}
            adapters = {key: stated.get(key, one) for key, one in adapters_for(data.task).items()}
            candidates = assess(fit, adapters, runner.groups, priors is not None)
            data, best, found = fit.data, best_candidate(candidates).adapter, None
            assert best
            if isinstance(best, Average):
                head, found = best.fit_with_findings(data, fit.head)
            else:
                head = best.fit(data, fit.head)
            state = replace(state, candidates=candidates, contrastive=found)
        else:
            head = SelfTraining(*settings).fit(data.unweighted(), state.model.head)
        head = with_stated_priors(head, data.target, priors)
        if data.task.classes:
            guesses = head.all_scores(data.target).argmax(1)
            found_priors = np.bincount(guesses, minlength=data.classes) / len(guesses)
            domains = replace(domains, estimated_priors=found_priors)
        model = replace(state.model, head=head, task=data.task)
        return replace(state, model=model, domains=domains)


class LogisticConfig(Stage):
    """Fits plain logistic regression: a head that later stages can train on."""

    regularisation: PositiveFloat | Literal["search"] = 1.0

    def run(self, state: State, runner: Runner) -> State:
        source, strength = state.solver_source(runner.recipe.seed), self.regularisation
        features = state.model.encoder.embed(source.pool, "Embedding the source")
        data = labelled_features(features, source.labels, len(state.model.classes))
        data = replace(data, weights=source.weights)
        if strength == "search":
            strength = best_regularisation(data)
        return state.with_head(fit_logistic(data, strength))


def fit_logistic(data: FeatureSet, regularisation: float = 1) -> Linear:
    """Fit on standardised features, with C = 1 / regularisation. The head includes the scaling."""
    (solved,) = linear_path(data, (regularisation,), bounded=False)
    return Linear(solved.weight, solved.bias - solved.weight @ solved.centre)


def best_regularisation(data: FeatureSet) -> float:
    """Return the strength with the lowest loss on a held-out third."""
    rest = data.without(held := data.folds()[0])
    # A class that is missing from the rest would favour the least confident head.
    held = held[np.isin(data.labels[held], rest.labels)]
    if len(held) < FEWEST_TO_SEARCH_ON:
        return 1
    true_class = np.arange(len(held)), data.labels[held]
    fits = [
        np.log(head.probabilities(data.source[held])[true_class] + 1e-12).mean()
        for head in linear_path(rest, SEARCHED, bounded=False)
    ]
    return SEARCHED[int(np.argmax(fits))]


class PseudoLabelConfig(Stage):
    """Lets the model so far label the target once, for a student (Deng et al. 2021)."""

    fits_classes: ClassVar[bool] = False
    percent: float | None = Field(None, ge=0)
    student: Literal["fresh", "teacher"] = "fresh"

    @property
    def reads_target(self) -> bool:
        return self.percent != 0

    def count(self, labelled: int, pool: int) -> int:
        """Return how many items to add: `percent` of the labelled ones, or else the whole pool."""
        wanted = pool if self.percent is None else round(self.percent * labelled / 100)
        if wanted > pool:
            raise AcclimateError(
                f"{self.name}.percent = {self.percent:g} asks for {wanted:,} pseudo-labels, but "
                f"there are only {pool:,} unlabelled items. Use at most {100 * pool // labelled}."
            )
        return wanted

    def labelled_after(self, labelled: int, profile: Profile) -> int:
        return labelled + self.count(profile.source_count, profile.target_count)

    def run(self, state: State, runner: Runner) -> State:
        domains = state.domains
        if count := self.count(len(domains.source) + len(domains.validation), len(domains.target)):
            probabilities = state.model.on_pool(domains.target, "Making pseudo-labels")
            stated = domains.target_shares
            priors = domains.source_priors if stated is None else stated
            positions, labels = assign(probabilities, priors, count)
            added = Labelled(domains.target.select(positions), labels, np.zeros(count, np.int64))
            say(f"{self.name}: added {count:,} items with pseudo-labels.")
            domains = replace(domains, source=Labelled.join([domains.source, added]))
            chosen = PseudoLabels(positions, labels, probabilities[positions, labels])
            state = replace(state, domains=domains, pseudo_labels=chosen)
        if self.student == "fresh" and state.untaught:
            state = replace(state, model=state.untaught)
        return state


def assign(
    probabilities: np.ndarray, priors: np.ndarray, total: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return pool positions and labels for `total` items, with exactly the given class priors.

    Each class takes the items that most probably belong to it. The probabilities are balanced
    first, so that a class with room left gets near misses, and not just the items that remain.
    """
    room = np.floor(priors * total).astype(np.int64)  # The largest remainders are rounded up.
    room[np.argsort(room - priors * total, kind="stable")[: total - room.sum()]] += 1
    balanced = balance(probabilities, priors, 1, iterations=50)
    labels = np.full(len(balanced), -1)
    while room.any():
        free, wanting = np.flatnonzero(labels < 0), np.flatnonzero(room)
        best = wanting[balanced[np.ix_(free, wanting)].argmax(1)]
        for label in np.unique(best):
            candidates = free[best == label]
            order = np.argsort(-balanced[candidates, label], kind="stable")[: room[label]]
            labels[candidates[order]] = label
            room[label] -= len(order)
    positions = np.flatnonzero(labels >= 0)
    return positions, labels[positions]
