"""The user's network as the model to beat, and as the one that is adapted.

It takes the place of the source-only model, so the source is optional. The recipe's stages start
from it, and the result meets the same delivery policy as any other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from acclimate.console import quoted, warn
from acclimate.data.domains import Domains
from acclimate.errors import AcclimateError, CollapseError
from acclimate.models.feature_space import FEWEST_TARGET, SMALL_SAMPLE
from acclimate.models.learners.base import HeldOut
from acclimate.models.model import Model
from acclimate.pipeline.baselines import Baseline
from acclimate.pipeline.trial import Outcome
from acclimate.selection.delivery import TOO_FEW, Candidate, Evidence
from acclimate.selection.user_network import judge_networks
from acclimate.store.summary import Role, Summary
from acclimate.training.recipe import Runner, Teacher
from acclimate.training.stage import PseudoLabels, State

UNCHANGED = "the recipe finds nothing in it to change"
CHECKED_ITEMS = 200
NEAR_CHANCE = 0.15
"""Of the way from guessing to being always right."""
BETTER_ORDER = 0.2
"""The gain in accuracy from which another order of the classes must be the true one."""


def on_source(model: Model, domains: Domains) -> HeldOut:
    """Return the network's predictions for a sample of the source, which it may have learnt."""
    sample = domains.source.unweighted().sampled(CHECKED_ITEMS, 0)
    return HeldOut(model.on_pool(sample.pool, "Checking the network"), sample.labels)


def check_on_source(model: Model, domains: Domains) -> None:
    """Stop if the network hardly knows the source, since it is then not run as it was trained."""
    if not len(domains.source):
        return
    seen, count = on_source(model, domains), len(model.classes)
    recalls = np.zeros((count, count))
    np.add.at(recalls, (seen.probabilities.argmax(1), seen.labels), 1)
    recalls /= recalls.sum(0).clip(1)
    outputs, labels = linear_sum_assignment(recalls, maximize=True)
    found, best = recalls.diagonal().mean(), recalls[outputs, labels].mean()
    stated = f"Your network's balanced accuracy on the source is only {found:.0%}"
    if best > max(found + BETTER_ORDER, 0.5 + 0.5 / count):
        order = ",".join(model.classes[label] for label in labels)
        raise AcclimateError(
            f"{stated}, so its classes are probably in another order. It would be {best:.0%} with "
            f"--classes {quoted(order)}."
        )
    if found < 1 / count + NEAR_CHANCE * (1 - 1 / count):
        causes = "--image-size, --normalise" if model.layout.attackable else "its tokenizer"
        raise AcclimateError(
            f"{stated}, where guessing gives {1 / count:.0%}. It is probably not run as it was "
            f"trained. Check {causes}, the order of --classes, and that these are the trained "
            "weights. If the source is not what it was trained on, leave the source out."
        )


@dataclass(frozen=True)
class UserNetworkBaseline(Baseline):
    model: Model
    teacher: Teacher

    def in_place_of_source_only(self) -> Callable[[Runner, Model, Domains], Outcome]:
        return self._adapt

    def _adapt(self, runner: Runner, start: Model, domains: Domains) -> Outcome:
        """Run the stages from `start`, which is this network or an earlier adaptation of it."""
        recipe, theirs = runner.recipe, replace(self.model, task=start.task)
        state, collapse, candidates = State(theirs, domains), None, list[Candidate]()
        if len(domains.target) < FEWEST_TARGET:
            candidates = [Candidate("none", "nothing", TOO_FEW)]
        else:
            try:
                runner = replace(runner, teacher=self.teacher)
                state = runner.run(start, recipe.stages, domains, untaught=theirs)
                candidates = state.candidates or [Candidate("trained", f"the recipe {recipe.name}")]
                if state.model is start and start.encoder is theirs.encoder and not state.teaching:
                    state, candidates = (
                        State(theirs, domains),
                        [Candidate("none", "nothing", UNCHANGED)],
                    )
            except CollapseError as error:
                if not recipe.fallback:
                    raise
                warn(f"{error} Falling back to your network.")
                collapse = str(error)

        teaching, ours = state.teaching, state.model
        count = len(teaching.chances) if teaching else min(SMALL_SAMPLE, len(domains.target))
        sample = domains.target.select(positions := np.arange(count))
        before, after = theirs.on_pool(sample), ours.on_pool(sample)
        chances = teaching.chances if teaching else (before + after) / 2
        evidence = Evidence(
            candidates, collapse=collapse, fallback=recipe.fallback or ours is theirs
        )
        lost, has_source = teaching.lost if teaching else None, len(domains.source) > 0
        verdict = judge_networks(before, after, chances, lost, evidence, has_source)
        way = evidence.best.description if evidence.best else "nothing"
        choices: dict[Role, str] = {
            "baseline": "You get your own network unchanged, because {reason}.",
            "adapted": f"You get your network adapted by {way}, because {{reason}}.",
        }
        held_out = on_source(theirs, domains) if has_source else HeldOut(before[:0], positions[:0])
        labelled = PseudoLabels(positions, chances.argmax(1), chances.max(1))
        found = theirs, ours, evidence, verdict, held_out, choices
        return Outcome(*found, groups=None, records=state.records, pseudo_labels=labelled)

    def describe(self, summary: Summary) -> Summary:
        return summary.changed(own_network=self.model.encoder.architecture.name)
