"""Plain logistic regression on standardised features: a head that later stages can train on."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from acclimate.adapters.contrastive import ContrastiveSelfTraining, findings
from acclimate.adapters.self_training import LANDMARKS, NEIGHBOURS, ROUNDS, SelfTrainingEnsemble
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
from acclimate.selection.delivery import best_candidate
from acclimate.selection.registry import assess, selector_of
from acclimate.training.stage import SOLVER_TARGET_SAMPLE, Context, PseudoLabels, Stage, State

# Plain logistic regression on standardised features: a head that later stages can train on.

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


# Adapting on frozen features: by the ensemble, or by whichever adapter earns its place.


class PropagateConfig(Stage):
    neighbours: int = Field(NEIGHBOURS, ge=0)
    rounds: int = Field(ROUNDS, ge=0)
    components: int | None = Field(None, ge=1)
    landmarks: int = Field(LANDMARKS, ge=0)
    sample: int = Field(SOLVER_TARGET_SAMPLE, ge=10)
    rehearse: bool = False
    """Whether to validate every adapter under simulated shifts, and take the best."""

    @property
    def reads_target(self) -> bool:
        return True

    @property
    def needs_classes(self) -> bool:
        return not self.rehearse

    def describe(self) -> str:
        return "a trial of several ways to adapt" if self.rehearse else self.method

    def source_only(self, pretrained: bool) -> dict[str, Any]:
        return {"method": "reference"}

    def run(self, state: State, context: Context) -> State:
        ensemble = SelfTrainingEnsemble(
            self.neighbours, self.rounds, self.components, self.landmarks
        )
        if fit := context.source_only:
            data = replace(fit.data, target=state.embed_target(self.sample))
        else:
            data = state.features(context.seed, self.sample)
        if self.rehearse:
            data = replace(data, views=data.views or state.embed_views())
            fit = replace(fit, data=data) if fit else fit_source_only(data)
            own = {"contrastive": ContrastiveSelfTraining(ensemble), "ensemble": ensemble}
            usual = selector_of(data.task).adapters
            adapters = {name: own.get(name, adapter) for name, adapter in usual.items()}
            state = replace(state, candidates=assess(fit, adapters, context.groups))
            data, best = fit.data, best_candidate(state.candidates).adapter
            assert best
            head = best.fit(data, fit.head)
            if isinstance(best, ContrastiveSelfTraining):
                state = replace(state, contrastive=findings(data, fit.head, head, self.components))
        else:
            head = ensemble.alone(data.unweighted())
        state = replace(state, model=replace(state.model, head=head, task=data.task))
        if not data.task.classes:
            return state
        guesses = head.all_scores(data.target).argmax(1)
        priors = np.bincount(guesses, minlength=data.classes) / len(guesses)
        return replace(state, domains=replace(state.domains, estimated_priors=priors))


# Offline pseudo-labelling (Deng et al. 2021): a teacher labels the pool once.


class PseudoLabelConfig(Stage):
    fits_classes: ClassVar[bool] = False
    labels_target: ClassVar[bool] = True
    percent: float | None = Field(None, ge=0)
    student: Literal["fresh", "teacher"] = "fresh"

    @property
    def reads_target(self) -> bool:
        return self.percent != 0

    def count(self, labelled: int, pool: int) -> int:
        """How many to add: `percent` of the labelled count, or the whole pool if unset."""
        wanted = pool if self.percent is None else round(self.percent * labelled / 100)
        if wanted > pool:
            raise AcclimateError(
                f"{self.name}.percent = {self.percent:g} asks for {wanted:,} pseudo-labels, but "
                f"the pool holds {pool:,} items. Use at most {100 * pool // labelled}."
            )
        return wanted

    def added_labels(self, profile: Profile) -> int:
        return self.count(profile.source_count, profile.target_count)

    @property
    def discards_model(self) -> bool:
        return self.percent == 0 and self.student == "fresh"

    def run(self, state: State, context: Context) -> State:
        domains = state.domains
        if count := self.count(len(domains.source) + len(domains.validation), len(domains.target)):
            state = self._labelled(state, count)
        if self.student == "fresh" and state.untaught:
            state = replace(state, model=state.untaught)
        return state

    def _labelled(self, state: State, count: int) -> State:
        domains = state.domains
        probabilities = state.model.on_pool(domains.target, "Labelling the pool")
        priors = domains.source_priors if domains.target_shares is None else domains.target_shares
        positions, labels = assign(probabilities, priors, count)
        added = Labelled(domains.target.select(positions), labels, np.zeros(count, np.int64))
        say(f"{self.name}: added {count:,} model-labelled items.")
        return replace(
            state,
            domains=replace(domains, source=Labelled.join([domains.source, added])),
            pseudo_labels=PseudoLabels(positions, labels, probabilities[positions, labels]),
        )


def quotas(priors: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers that add up to `total`, by largest remainder."""
    counts = np.floor(priors * total).astype(np.int64)
    counts[np.argsort(counts - priors * total, kind="stable")[: total - counts.sum()]] += 1
    return counts


def assign(
    probabilities: np.ndarray, priors: np.ndarray, total: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pool positions and labels for `total` items with exactly the given class shares.

    Each class takes the items most confidently its own. Balancing first means that the places
    left over go to near misses and not to whatever remains.
    """
    balanced = balance(probabilities, priors, 1, iterations=50)
    room, labels = quotas(priors, total), np.full(len(balanced), -1)
    while room.any():
        free, wanting = np.flatnonzero(labels < 0), np.flatnonzero(room)
        best = wanting[balanced[np.ix_(free, wanting)].argmax(1)]
        for label in np.unique(best):
            candidates = free[best == label]
            chosen = candidates[
                np.argsort(-balanced[candidates, label], kind="stable")[: room[label]]
            ]
            labels[chosen] = label
            room[label] -= len(chosen)
    positions = np.flatnonzero(labels >= 0)
    return positions, labels[positions]


# The source-only model as a step of a recipe.


class SourceOnlyConfig(Stage):
    @property
    def needs_classes(self) -> bool:
        return False

    def run(self, state: State, context: Context) -> State:
        fit = fit_source_only(state.features(context.seed))
        release_memory()
        model = replace(state.model, head=fit.head, task=fit.data.task)
        return replace(state, model=model, source_only=fit)
