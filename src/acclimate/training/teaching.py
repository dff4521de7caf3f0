"""The stages that adapt the user's trained network, even without its source data.

`refine` gives pseudo-labels to a sample of the target, and an ordinary `erm` stage trains on them.
`last-layer` then refits the head, and checks on held-out items that the network has improved.
"""

import copy
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field
from scipy.special import softmax

from acclimate.adapters.refinement import SecondOpinion, refined
from acclimate.adapters.reweighting import stated_odds
from acclimate.data.dataset import Profile
from acclimate.data.domains import Labelled
from acclimate.modalities.base import Choices
from acclimate.models.heads import logarithm
from acclimate.models.learners.linear import imitating
from acclimate.models.model import Model
from acclimate.models.networks.embedder import as_model, as_network
from acclimate.models.networks.hardware import seeded
from acclimate.selection.delivery import TOLERABLE_LOSS, Candidate
from acclimate.training.loop import has_batch_norm, use_statistics_of
from acclimate.training.recipe import Runner
from acclimate.training.stage import PseudoLabels, Stage, State, Teaching

NORM_BATCH = 64
HELD_OUT_SHARE = 0.2
"""The share of the sample that is not trained on. Source items, if any, take its place."""
SHARPNESS = 3
"""Averaging makes the labels less confident than they should be. This power undoes that."""
NOT_LEARNT = "the adapted network does worse on target items that were held out of its training"


class BatchNormConfig(Stage):
    """Measures the statistics of batch normalisation on the target (Li et al. 2017)."""

    reads_target: ClassVar[bool] = True

    items: int = Field(256, ge=2)

    def describe(self) -> str:
        return "measuring batch-norm statistics on the target"

    def extra_passes(self, profile: Profile) -> float:
        return min(self.items, profile.target_count)

    def run(self, state: State, runner: Runner) -> State:
        network, target = as_network(state.model), state.domains.target
        if len(target) < 2 or not has_batch_norm(state.model):
            return state
        with seeded(runner.recipe.seed, self.method, device=network.device):
            network = copy.deepcopy(network)
            use_statistics_of(target, network, self.items, NORM_BATCH)
        return replace(state, model=as_model(network.eval(), state.model.task))


def _by_name(given: Any) -> Any:
    return {"backbone": given} if isinstance(given, str) else given


class RefineConfig(Stage):
    """Labels a sample of the target with the help of a pretrained encoder, the `teacher`."""

    reads_target: ClassVar[bool] = True

    items: int | None = Field(None, ge=10)
    teacher: Annotated[Choices, BeforeValidator(_by_name)] = Choices()
    """With the backbone "none", the network's own features are used."""

    def describe(self) -> str:
        name = self.teacher.backbone
        return f"refining the pseudo-labels with {'its own features' if name == 'none' else name}"

    def labelled_after(self, labelled: int, profile: Profile) -> int:
        return min(self.items or profile.target_count, profile.target_count)

    def extra_passes(self, profile: Profile) -> float:
        return self.labelled_after(0, profile)

    def run(self, state: State, runner: Runner) -> State:
        domains, original = state.domains, state.untaught or state.model
        positions = np.arange(len(domains.target))[: self.items]
        sample = domains.target.select(positions)
        first_scores = original.head.all_scores(original.encoder.embed(sample, "Predicting"))
        features = state.model.encoder.embed(sample, "Predicting")
        second = runner.teacher(self.teacher, sample) or SecondOpinion(features)
        chances, obstacle = refined(first_scores, state.model.head.all_scores(features), second)
        if domains.target_shares is not None:
            odds, trust = stated_odds(chances, domains.target_shares)
            chances = softmax(logarithm(chances) + trust * odds, 1)
        chances = softmax(SHARPNESS * logarithm(chances), 1)

        labels, held = chances.argmax(1), int(HELD_OUT_SHARE * len(sample))
        taught = Labelled(sample, labels, np.zeros_like(labels)).select(positions[held:])
        if len(domains.source):  # It keeps the classes that the sample lacks.
            taught = Labelled.join([taught, domains.source.unweighted().sampled(held, 0)])
        return replace(
            state,
            domains=replace(domains, source=taught),
            pseudo_labels=PseudoLabels(positions, labels, chances.max(1)),
            teaching=Teaching(chances, held, state.model),
            candidates=[Candidate(self.method, "training on refined pseudo-labels", obstacle)],
        )


class LastLayerConfig(Stage):
    """Refits the head to the refined labels, on the better of the trained and untrained network."""

    def describe(self) -> str:
        return "refitting the last layer"

    def run(self, state: State, runner: Runner) -> State:
        if not (teaching := state.teaching):
            return state
        chances, held, original = teaching.chances, teaching.held, state.untaught or state.model
        sample = state.domains.target.select(np.arange(len(chances)))

        def solved(model: Model, first: int) -> Model:
            if model.encoder.architecture.has_fixed_head:
                return model
            features = model.encoder.embed(sample, "Predicting")
            return replace(model, head=imitating(chances[first:], features[first:], model.head))

        def score(model: Model) -> float:
            """Return its expected accuracy on the held-out items, by the refined probabilities."""
            guesses = model.on_pool(sample)[: max(1, held)].argmax(1)
            return float(chances[np.arange(len(guesses)), guesses].mean())

        scores = {model: score(solved(model, held)) for model in (teaching.student, state.model)}
        best, candidates = max(scores, key=scores.__getitem__), state.candidates
        if scores[best] < score(original) - TOLERABLE_LOSS:
            candidates = [replace(one, obstacle=one.obstacle or NOT_LEARNT) for one in candidates]
        lost = float(chances[: max(1, held)].max(1).mean() - scores[best])
        teaching = replace(teaching, lost=lost)
        return replace(state, model=solved(best, 0), candidates=candidates, teaching=teaching)
