"""The user's network as the model to beat, and as the one that is adapted.

It takes the place of the source-only model, so the source is optional. The recipe's stages start
from it, and the same delivery policy as always decides whether the user gets the result.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import linear_sum_assignment

from acclimate.adapters.average import Average
from acclimate.adapters.refinement import SecondOpinion
from acclimate.compute import release_memory
from acclimate.console import quoted, warning_only_if
from acclimate.data.dataset import Dataset
from acclimate.data.domains import Domains
from acclimate.data.items import Pool
from acclimate.errors import AcclimateError, CollapseError
from acclimate.modalities.base import Choices
from acclimate.modalities.reading import modality_of
from acclimate.models.feature_space import FEWEST_TARGET, SMALL_SAMPLE, unit
from acclimate.models.learners.base import HeldOut
from acclimate.models.learners.source_only import fit_source_only
from acclimate.models.model import Model
from acclimate.pipeline.baselines import Baseline
from acclimate.pipeline.trial import Outcome, fall_back
from acclimate.selection.delivery import TOO_FEW, Candidate, Evidence, nothing_to_adapt
from acclimate.selection.user_network import judge_networks
from acclimate.selection.validation import diagnose_classes
from acclimate.store.summary import Role, Summary
from acclimate.training.recipe import Runner, build_recipe, read_draft
from acclimate.training.stage import PseudoLabels, State

UNCHANGED = "the recipe finds nothing in it to change"
CHECKED_ITEMS = 200
NEAR_CHANCE = 0.15
"""An accuracy is near chance within this share of the range from guessing to 100%."""
BETTER_ORDER = 0.2
"""If another order of the classes gains this much accuracy, it must be the true order."""


def on_source(model: Model, domains: Domains) -> HeldOut:
    """Return the network's predictions for a source sample. It may have been trained on it."""
    sample = domains.source.unweighted().sampled(CHECKED_ITEMS, 0)
    return HeldOut(model.on_pool(sample.pool, "Checking the network"), sample.labels)


def check_on_source(model: Model, domains: Domains) -> None:
    """Refuse a network that does badly on the source, which shows that it is set up wrongly."""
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
            f"{stated}, where guessing gives {1 / count:.0%}. It is probably not set up as it was "
            f"in training. Check {causes}, the order of --classes, and that these are the trained "
            "weights. If the network was trained on other data than SOURCE, leave SOURCE out."
        )


def _run_stages(
    runner: Runner, start: Model, theirs: Model, domains: Domains
) -> tuple[State, Evidence]:
    """Run the recipe. If it cannot adapt, return `theirs`, with the reason as the evidence."""
    recipe, unchanged = runner.recipe, State(theirs, domains)
    if len(domains.target) < FEWEST_TARGET:
        return unchanged, Evidence([Candidate("none", "nothing", TOO_FEW)])
    try:
        state = runner.run(start, recipe.stages, domains, untaught=theirs)
    except CollapseError as error:
        return unchanged, Evidence(collapse=fall_back(error, recipe, "your network"))
    if state.model is start and start.encoder is theirs.encoder and not state.teaching:
        return unchanged, Evidence([Candidate("none", "nothing", UNCHANGED)])
    candidates = state.candidates or [Candidate("trained", f"the recipe {recipe.name}")]
    return state, Evidence(candidates, fallback=recipe.fallback or state.model is theirs)


@dataclass(frozen=True)
class UserNetworkBaseline(Baseline):
    """The user's network, with the inputs of its run."""

    model: Model
    dataset: Dataset

    def adapt_directly(self, runner: Runner, start: Model, domains: Domains) -> Outcome:
        """Run the stages from `start`, which is this network or an earlier adaptation of it."""
        theirs = replace(self.model, task=start.task)
        teacher = partial(self._second_opinion, domains.target_shares is not None)
        state, evidence = _run_stages(replace(runner, teacher=teacher), start, theirs, domains)

        teaching, ours = state.teaching, state.model
        count = len(teaching.chances) if teaching else min(SMALL_SAMPLE, len(domains.target))
        sample = domains.target.select(positions := np.arange(count))
        before, after = theirs.on_pool(sample), ours.on_pool(sample)
        chances = teaching.chances if teaching else (before + after) / 2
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

    def _second_opinion(
        self, priors_stated: bool, choices: Choices, sample: Pool
    ) -> SecondOpinion | None:
        """Embed a sample of the target with acclimate's own encoder, and label it where possible.

        The labels come from the source if there is one, and from the classes' names if the encoder
        can embed text. The recipe uses them to correct the network's pseudo-labels.
        """
        from acclimate.pipeline.job import Job, load_job_data  # That module imports this one.

        if choices.backbone == "none":
            return None
        assert sample.originals
        target = sample.originals.stores[0].select(sample.originals.row_of)
        read = self.model.layout.columns_read
        dataset = replace(self.dataset, target=target).without_unread(read)
        recipe = build_recipe(read_draft("frozen") | choices.model_dump(exclude_none=True))
        # Every other warning was given when the network's own data was loaded.
        with warning_only_if(lambda message: "descriptions" in message):
            # Converting the encoder would double the memory, for one pass over a small sample.
            data, model = load_job_data(Job(dataset), recipe, may_convert=False)
        assert data.target
        features = model.encoder.embed(data.target.pool, "Embedding the target")
        by_source = obstacle = by_names = None
        if dataset.sources:
            source = State(model, data.domains).features(0, 0)
            fit = fit_source_only(replace(source, target=features))
            obstacle = nothing_to_adapt(replace(diagnose_classes(fit), priors_stated=priors_stated))
            by_source = Average().preview(fit.data, fit.head)
        if (vectors := model.encoder.vectors_of(model.classes)) is not None:
            reads_words = vectors.any(0)
            cosines = unit(features[:, reads_words]) @ unit(vectors[:, reads_words]).T
            by_names = modality_of(dataset.kind).planner.traits(recipe).name_scale * cosines
        del model
        release_memory()
        return SecondOpinion(features, by_source=by_source, by_names=by_names, obstacle=obstacle)
