"""From domains to an outcome: the source-only model, the adapted one, the checks, the delivery."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from acclimate.adapters.base import structure_obstacle
from acclimate.adapters.self_training import SelfTrainingEnsemble
from acclimate.console import say, warn
from acclimate.data.class_descriptions import class_texts
from acclimate.data.domains import FROM_TARGET, Domains
from acclimate.data.label_files import OTHER
from acclimate.errors import CollapseError
from acclimate.modalities.reading import modality_of
from acclimate.models.heads import Head, Novelty, OpenSet, padded
from acclimate.models.learners.base import CrossFit, FeatureSet
from acclimate.models.learners.novelty import FEWEST_TARGET, fit_novelty, is_unknown
from acclimate.models.model import Model
from acclimate.models.priors import supported_priors
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.user_estimator.estimator import OwnEstimator
from acclimate.models.view_embedding import Families
from acclimate.pipeline.baselines import against_estimator
from acclimate.pipeline.outcome import Outcome, Samples
from acclimate.pipeline.target_groups import Part, adapted_by_group, reported_by_group, target_parts
from acclimate.selection.delivery import (
    Candidate,
    Delivery,
    Evidence,
    best_candidate,
    deliver,
    nothing_to_adapt,
)
from acclimate.selection.groups import (
    GroupValidation,
    HeldOutGroups,
    for_a_new_group,
    group_findings,
    on_groups,
)
from acclimate.selection.registry import selector_of
from acclimate.selection.selector import Judged
from acclimate.selection.validation import first_diagnosis
from acclimate.selection.verdict import Comparison, HeldOut, ModelOutputs, Verdict, claimed
from acclimate.store.run import Record
from acclimate.store.summary import DataFault, Estimate
from acclimate.training.recipe import Recipe
from acclimate.training.stage import Context, Stage, State

# Passing a model through a recipe's stages.


@dataclass(frozen=True)
class Runner:
    """Trained stages are filed under all that led to them, so runs can share a `store`."""

    recipe: Recipe
    store: Path | None = None
    on_records: Callable[[list[Record]], None] = lambda _: None
    source_only: CrossFit | None = None
    """One already fitted on the starting model's features."""
    groups: GroupValidation | None = None

    def context(self, place: int = 0) -> Context:
        recipe = self.recipe
        source_only = None if place else self.source_only
        return Context(
            recipe.seed,
            place,
            recipe.views,
            recipe.compile,
            self.store,
            self.on_records,
            source_only,
            recipe.bfloat16,
            self.groups if source_only else None,
        )

    def run(self, model: Model, stages: tuple[Stage, ...], domains: Domains) -> State:
        state = State(model, domains)
        needs_student = any(stage.labels_target for stage in stages)
        # A teacher that labels nothing and is then replaced need not be trained.
        restart = next((place for place, stage in enumerate(stages) if stage.discards_model), 0)
        for place, stage in enumerate(stages):
            if place < restart and stage.fits_classes:
                continue
            if needs_student and stage.fits_classes and state.untaught is None:
                state = replace(state, untaught=state.model)
            state = stage.run(state, self.context(place))
        return state


# `--unknown`: adapting without the items of unknown classes, then giving them their own label.

ASSUMPTIONS = (
    "These are estimates made without any target labels. They assume that each class means in the "
    "target what it means in the source. An unknown class that resembles a known one goes unseen, "
    "and a known one that has changed a great deal may be taken for unknown."
)

Seen = TypeVar("Seen", HeldOut, ModelOutputs)


def _widened(seen: Seen, classes: int) -> Seen:
    """With no probability for the classes that were added."""
    return replace(seen, probabilities=padded(seen.probabilities, classes))


@dataclass
class NoveltyScreen:
    """What a model's features say about unknown classes."""

    samples: Samples
    model: Model

    @cached_property
    def outputs(self) -> ModelOutputs:
        return self.samples.outputs(self.model)

    @cached_property
    def novelty(self) -> Novelty:
        return fit_novelty(self.outputs.source, self.samples.source.labels, self.outputs.target)

    @cached_property
    def share(self) -> float:
        features = self.outputs.target
        return float(is_unknown(self.novelty, features).sum() / max(1, len(features)))

    @cached_property
    def known(self) -> np.ndarray:
        """The positions in the target that may be learnt from: all, if hardly any would be left."""
        target, features = self.samples.domains.target, self.outputs.target
        if len(features) < len(target):
            features = self.model.encoder.embed(target, "Looking for unknown classes")
        kept = np.flatnonzero(~is_unknown(self.novelty, features))
        return kept if len(kept) >= FEWEST_TARGET else np.arange(len(target))

    def _with_other(self, model: Model) -> Model:
        screen = self if model.encoder is self.model.encoder else NoveltyScreen(self.samples, model)
        classes, decision = tuple(dict.fromkeys([*model.classes, OTHER])), model.decision
        if weights := decision.weights:
            usual = float(f"{1 / np.mean(np.reciprocal(weights)):.3g}")
            weights += (usual,) * (len(classes) - len(weights))
            decision = decision.model_copy(update={"weights": weights})
        marker = [float(name == OTHER) for name in classes]
        head = OpenSet(marker, parts=(model.head, screen.novelty))
        return Model(model.encoder, head, Classification(classes, decision))

    def _estimate(self, on_known: Estimate) -> Estimate:
        """As many unknown items may have been missed as found, and half the found may be known."""
        share, (low, high) = self.share, on_known.interval
        low = max(0, 1 - 2 * share) * low + share / 2
        accuracy = (1 - share) * on_known.accuracy + 0.75 * share
        return Estimate(accuracy=accuracy, interval=(low, (1 - share) * high + share))

    def opened(self, outcome: Outcome) -> Outcome:
        """From models fitted on the known items to models for the whole target."""
        baseline, adapted = self._with_other(outcome.baseline), outcome.adapted
        if adapted:
            adapted = baseline if adapted is outcome.baseline else self._with_other(adapted)
        estimates = {name: self._estimate(one) for name, one in outcome.verdict.estimates.items()}
        classes, chosen = len(baseline.classes), outcome.pseudo_labels
        held_out, comparison = _widened(outcome.held_out, classes), outcome.comparison
        if comparison:
            old, new = (_widened(one, classes) for one in (comparison.baseline, comparison.adapted))
            comparison = replace(comparison, baseline=old, adapted=new, held_out=held_out)
        return replace(
            outcome,
            baseline=baseline,
            adapted=adapted,
            verdict=replace(outcome.verdict, estimates=estimates, assumptions=None),
            held_out=held_out,
            comparison=comparison,
            learnt_from=self.known,
            pseudo_labels=chosen and replace(chosen, positions=self.known[chosen.positions]),
        )


# From domains to an outcome: the source-only model, the adapted one, the checks, the delivery.


def _joined(baseline: list[Record], adapted: list[Record]) -> list[Record]:
    """A stage that both models went through is logged once."""
    return baseline + [record for record in adapted if record not in baseline]


def _settled(model: Model, predictions: np.ndarray, domains: Domains) -> Model:
    return replace(model, task=model.task.settled(predictions, domains.source.labels))


def _explain(base: State, delivery: Delivery, candidate: Candidate | None = None) -> str:
    fit, model = base.source_only, "the adapted model,"
    if delivery.role == "baseline":
        model = f"the source-only model, {fit.description}," if fit else "the source-only model"
    elif candidate and (candidate.validation or candidate.on_groups):
        model = f"the model adapted by {candidate.description},"
    return f"You get {model} because {delivery.reason}. {fit.note if fit else ''}".rstrip()


def _without_target(base: State, held_out: HeldOut, groups: HeldOutGroups | None) -> Outcome:
    model = _settled(base.model, held_out.probabilities, base.domains)
    explanation = _explain(base, Delivery("baseline", "there is no target"))
    judged = selector_of(model.task).without_target(model.task, held_out)
    validation = GroupValidation.of(groups, groups.fit.data.target) if groups else None
    judged = for_a_new_group(judged, validation) if validation else judged
    model, verdict = replace(model, task=judged.baseline), judged.verdict
    found = group_findings(validation, judged, None)
    return Outcome(
        model, model, "baseline", explanation, verdict, held_out, base.records, groups=found
    )


def _adapt(runner: Runner, start: Model, base: State, domains: Domains, seen: FeatureSet) -> State:
    """The recipe's own stages, which the source-only model's records precede."""
    recipe, log = runner.recipe, runner.on_records
    if recipe.trains and domains.target_shares is None:
        # Training balances towards these, so they come from the steadiest method that there is.
        _, vote = SelfTrainingEnsemble().label(seen)
        priors = supported_priors(vote.probabilities, domains.source_priors, vote.agreement)
        domains = replace(domains, estimated_priors=priors)
    runner = replace(
        runner,
        on_records=lambda records: log(_joined(base.records, records)),
        source_only=base.source_only if len(recipe.baseline) == 1 else None,
    )
    return runner.run(start, recipe.stages, domains)


def _trained_candidate(seen: FeatureSet, held_out: HeldOut, before: ModelOutputs) -> Candidate:
    """A network costs too much to validate, so it faces only the obstacles."""
    diagnosis = first_diagnosis(seen, held_out, before.probabilities)
    obstacle = nothing_to_adapt(diagnosis) or structure_obstacle(diagnosis)
    return Candidate("trained", "training", obstacle)


def _judged(
    comparison: Comparison,
    tasks: tuple[Task, Task],
    base: State,
    best: Candidate | None,
    validation: GroupValidation | None,
) -> Judged:
    judged = selector_of(tasks[0]).judge(comparison, tasks, base.source_only, best)
    return on_groups(judged, comparison, validation, best) if validation else judged


def _with_target(
    runner: Runner, start: Model, base: State, samples: Samples, held_out: HeldOut
) -> Outcome:
    recipe, domains, source = runner.recipe, samples.domains, samples.source
    before, columns = samples.outputs(base.model), base.model.encoder.columns
    seen = FeatureSet(
        before.source, source.labels, source.sample_domain, before.target, start.task, columns
    )
    adapted, collapse = base, None
    try:
        adapted = _adapt(runner, start, base, domains, seen) if recipe.baseline else base
    except CollapseError as error:
        if not recipe.fallback:
            raise
        warn(f"{error} Falling back to the source-only model.")
        collapse = str(error)

    say("Comparing with the source-only model.")
    old = new = _settled(base.model, before.probabilities, domains)
    after, candidates = before, []
    if adapted is not base:
        after = samples.outputs(adapted.model)
        new = _settled(adapted.model, after.probabilities, domains)
        candidates = adapted.candidates or [_trained_candidate(seen, held_out, before)]
    measured = seen.measured if columns else None
    comparison = Comparison(before, after, source.labels, held_out, domains.target_shares, measured)
    if recipe.trains and not base.model.encoder.same_as(start.encoder):
        comparison = replace(comparison, untrained=start.encoder.embed(samples.target))
    best = best_candidate(candidates) if candidates else None
    judged = _judged(comparison, (old.task, new.task), base, best, runner.groups)
    verdict, old = judged.verdict, replace(old, task=judged.baseline)
    new = old if adapted is base else replace(new, task=judged.adapted)
    evidence = Evidence(
        candidates,
        verdict.checks,
        collapsed=collapse is not None,
        priors_stated=domains.target_shares is not None,
        fallback=recipe.fallback,
        validates=bool(adapted.candidates),
    )
    delivery, verdict = deliver(evidence), claimed(verdict, evidence, collapse)
    if caveat := recipe.stages[-1].caveat:
        verdict = replace(verdict, reasons=[*verdict.reasons, caveat])
    return Outcome(
        old,
        None if collapse else new,
        delivery.role,
        _explain(base, delivery, best),
        verdict,
        held_out,
        _joined(base.records, adapted.records),
        comparison,
        evidence,
        adapted.pseudo_labels,
        groups=group_findings(runner.groups, judged, best),
        contrastive=adapted.contrastive,
    )


def _facing(base: State, **changes: Any) -> State:
    """With another `target`, or its `views`, in the data of its fit."""
    if not (fit := base.source_only):
        return base
    return replace(base, source_only=replace(fit, data=replace(fit.data, **changes)))


def _with_each_group(
    runner: Runner,
    start: Model,
    base: State,
    samples: Samples,
    held_out: HeldOut,
    groups: HeldOutGroups | None,
    may_part: bool,
) -> Outcome:
    """The whole target first. Any groups in it then get models or figures of their own."""

    def validation(some: Samples, is_one: bool) -> GroupValidation | None:
        encoder = base.model.encoder
        return GroupValidation.of(groups, encoder.embed(some.target), is_one) if groups else None

    def adapt(part: Part) -> Outcome:
        own = replace(runner, groups=validation(part.samples, part.is_one))
        faced = _facing(base, target=base.model.encoder.embed(part.samples.target))
        return _with_target(own, start, faced, part.samples, held_out)

    def judge(part: Part) -> Verdict:
        assert whole.comparison
        old, new = whole.baseline, whole.adapted or whole.baseline
        before = part.samples.outputs(old, whole.comparison.baseline.source)
        after = part.samples.outputs(new, whole.comparison.adapted.source)
        seen = replace(
            whole.comparison, baseline=before, adapted=after, stated_priors=None, untrained=None
        )
        best = best_candidate(tried) if (tried := whole.evidence.candidates) else None
        own = of_all.for_one_group(before.target) if of_all else None
        faced = _facing(base, target=before.target)
        return _judged(seen, (old.task, new.task), faced, best, own).verdict

    parts, domains = target_parts(samples), samples.domains
    of_all = validation(samples, len(parts) == 1 and parts[0].is_one)
    whole = _with_target(replace(runner, groups=of_all), start, base, samples, held_out)
    # Stated shares and labelled items are the whole target's, and a network is too slow to repeat.
    may_part &= domains.target_shares is None and FROM_TARGET not in domains.source.sample_domain
    may_part &= bool(runner.recipe.baseline) and len(runner.recipe.stages) == 1
    may_part &= not runner.recipe.trains
    may_part &= not (groups and groups.have_one_class)
    parted = adapted_by_group(whole, samples, parts, adapt) if may_part else None
    return parted or reported_by_group(whole, parts, judge)


def fit(
    recipe: Recipe,
    start: Model,
    domains: Domains,
    store: Path | None = None,
    on_records: Callable[[list[Record]], None] = lambda _: None,
    own: OwnEstimator | None = None,
    to_beat: Head | None = None,
    views: Families | None = None,
    faults: Sequence[DataFault] = (),
) -> Outcome:
    """`own`, whose scores the source must carry, or `to_beat` takes the source-only model's place.

    The refitted model still stands in for either under the simulated shifts. `views` are for
    domains that are already features, of which none can be made. `faults` are the target's.
    """
    task = start.task.aimed(recipe.metric, recipe.positive, domains.source.labels, recipe.level)
    start, runner = replace(start, task=task), Runner(recipe, store, on_records)
    base = runner.run(start, recipe.baseline or recipe.stages, domains)
    if to_beat and base.source_only:
        base = replace(base.with_head(to_beat), source_only=replace(base.source_only, head=to_beat))
    base, samples = _facing(base, views=views) if views else base, Samples(domains, recipe.seed)
    held_out, screen = samples.held_out(start, base), NoveltyScreen(samples, base.model)
    groups = HeldOutGroups.of(base.source_only, domains)
    if not len(domains.target):
        outcome = _without_target(base, held_out, groups)
    else:
        if recipe.unknown:
            samples = Samples(domains.with_target(screen.known), recipe.seed)
        outcome = _with_each_group(runner, start, base, samples, held_out, groups, not own)
        outcome = replace(outcome, unknown_share=screen.share if task.classes else None)
    if own:
        outcome = replace(
            against_estimator(outcome, own, task, samples, base, faults), own=own, groups=None
        )
    return screen.opened(outcome) if recipe.unknown else outcome


# Placing the classes among an encoder's features, by their names or descriptions.


def _unused(recipe: Recipe, reason: str) -> dict[str, np.ndarray]:
    if recipe.class_descriptions:
        warn(f"The class descriptions are not used, since {reason}.")
    return {}


def class_vectors(model: Model, recipe: Recipe) -> dict[str, np.ndarray]:
    """For `Encoder.class_vectors`. Every rank must call it."""
    if recipe.class_names is False or not model.classes:
        return {}
    if recipe.trains:
        return _unused(recipe, "training changes the encoder. Use --recipe frozen")
    if (texts := class_texts(model.classes, recipe.class_descriptions or {})) is None:
        return _unused(recipe, "some classes still have only a code. Describe every class")
    encoder, vectors = model.encoder, None
    if encoder.is_pretrained:
        vectors = modality_of(model.layout.kind).embed_texts(encoder, texts)
    if vectors is None:
        return _unused(recipe, "that takes a sentence encoder, or an image-text one like SigLIP")
    return dict(zip(model.classes, vectors, strict=True))
