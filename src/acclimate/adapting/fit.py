"""From domains to an outcome: the source-only model, the adapted one, the checks, the delivery."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.adapters.base import structure_obstacle
from acclimate.adapters.ensemble.adapter import SelfTrainingEnsemble
from acclimate.adapting.outcome import Outcome
from acclimate.adapting.own_estimator import against_estimator
from acclimate.adapting.runner import Runner
from acclimate.adapting.sampling import Samples
from acclimate.adapting.target_groups import Part, adapted_by_group, reported_by_group, target_parts
from acclimate.adapting.unknowns import NoveltyScreen
from acclimate.data.domains import FROM_TARGET, Domains
from acclimate.errors import CollapseError
from acclimate.geometry.priors import supported_priors
from acclimate.heads.base import Head
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.own.estimator import OwnEstimator
from acclimate.models.model import Model
from acclimate.models.view_pairs import Families
from acclimate.recipe.schema import Recipe
from acclimate.runs.run import Record
from acclimate.runs.summary import DataFault
from acclimate.runtime.progress import say, warn
from acclimate.selection.delivery import (
    Candidate,
    Delivery,
    Evidence,
    best_candidate,
    deliver,
    nothing_to_adapt,
)
from acclimate.selection.groups.held_out import HeldOutGroups
from acclimate.selection.groups.judging import for_a_new_group, group_findings, on_groups
from acclimate.selection.groups.validation import GroupValidation
from acclimate.selection.outputs import Comparison, HeldOut, ModelOutputs
from acclimate.selection.registry import selector_of
from acclimate.selection.selector import Judged
from acclimate.selection.validation import first_diagnosis
from acclimate.selection.verdict import Verdict, claimed
from acclimate.stages.state import State
from acclimate.tasks.base import Task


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
