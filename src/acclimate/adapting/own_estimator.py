"""The user's estimator in the source-only model's place: the one to beat, and the fallback.

acclimate adapts its own model first, since the adapters work on its features. The result then has
to earn its place again, against the estimator.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from acclimate.adapters.base import NEGLIGIBLE, ONLY_PRIORS
from acclimate.adapters.class_priors import ClassPriors
from acclimate.adapting.outcome import Outcome
from acclimate.adapting.sampling import Samples
from acclimate.data.tables import listing
from acclimate.heads.mixture import Mixture
from acclimate.heads.own_scores import OwnScores
from acclimate.learners.base import CrossFit
from acclimate.learners.calibration import best_sharpness
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.own.encoder import WithOwnScores
from acclimate.learners.own.estimator import OwnEstimator
from acclimate.models.model import Model
from acclimate.runs.summary import DataFault
from acclimate.selection.delivery import (
    Candidate,
    Delivery,
    OwnEvidence,
    best_candidate,
    deliver,
    failure,
    own_obstacle,
)
from acclimate.selection.outputs import Comparison, HeldOut
from acclimate.selection.own_model import deficit, shares_the_flaw
from acclimate.selection.registry import selector_of
from acclimate.selection.verdict import Verdict, claimed
from acclimate.stages.state import State
from acclimate.tasks.base import Task

PRIORS = "priors"
"""The one adapter that needs nothing of a model but its probabilities."""
OURS_IS_BETTER = (
    "On held-out source items acclimate's own model scores better than yours. An audit will tell "
    "whether it does on the target."
)


def _their_model(own: OwnEstimator, ours: Model, task: Task, samples: Samples) -> Model:
    """One that came fitted keeps its own decisions, whatever the metric."""
    task = task.as_given(own.threshold)
    model = Model(WithOwnScores(ours.encoder, own), OwnScores(own.outputs), task)
    if own.usage.was_fitted or own.threshold:
        return model
    seen = samples.target if len(samples.target) else samples.source.pool
    return replace(model, task=task.settled(model.on_pool(seen), samples.source.labels))


def _with_new_priors(theirs: Model, held_out: HeldOut, samples: Samples) -> Model | None:
    """The correction trusts the probabilities, so they are first freed of any class weights."""
    source, seen = samples.source, samples.outputs(theirs)
    columns, stated = theirs.encoder.columns, samples.domains.target_shares
    data = FeatureSet(
        seen.source, source.labels, source.sample_domain, seen.target, theirs.task, columns, stated
    )
    even, counts = np.ones(data.classes), np.bincount(source.labels)
    sharpness = best_sharpness(held_out.probabilities, held_out.labels, even, counts)
    calibrated = Mixture(parts=(theirs.head,), sharpness=sharpness)
    odds = data.source_priors.clip(1e-9) / calibrated.probabilities(data.source).mean(0).clip(1e-9)
    calibrated = replace(calibrated, log_odds=np.log(odds))
    head = ClassPriors().fit(data, calibrated)
    old, new = (one.all_scores(data.target).argmax(1) for one in (calibrated, head))
    if np.mean(old != new) < NEGLIGIBLE:
        return None
    task = theirs.task.settled(data.predict(head, data.target), source.labels)
    return Model(theirs.encoder, head, task)


def _candidates(ours: Outcome, facts: OwnEvidence) -> list[Candidate]:
    """acclimate's adapted model, and then the estimator with corrected class priors."""
    if not (tried := ours.evidence.candidates):
        return []
    best, first = best_candidate(tried), deliver(replace(ours.evidence, fallback=True))
    obstacle = first.reason if first.role == "baseline" else own_obstacle(best, facts)
    adapted = [] if best.name == PRIORS else [replace(best, obstacle=obstacle)]
    return adapted + [one for one in tried if one.name == PRIORS]


def _judged(
    comparison: Comparison, theirs: Model, other: Model, ours: Outcome, fit: CrossFit | None
) -> tuple[Verdict, Model]:
    """With their model, which now has whatever it needs to answer for the target."""
    judge = selector_of(theirs.task).judge
    if theirs.classes:
        return judge(comparison, (theirs.task, other.task), fit, None).verdict, theirs
    # Each model of a number has its own scale. One that shares our flaw shares our verdict.
    alone = judge(replace(comparison, adapted=comparison.baseline), (theirs.task,) * 2, fit, None)
    estimates = {
        "baseline": alone.verdict.estimates["baseline"],
        "adapted": ours.verdict.estimates[ours.delivered],
    }
    return replace(ours.verdict, estimates=estimates), replace(theirs, task=alone.baseline)


def against_estimator(
    ours: Outcome,
    own: OwnEstimator,
    task: Task,
    samples: Samples,
    base: State,
    faults: Sequence[DataFault],
) -> Outcome:
    """`ours` is the outcome without the estimator, and `base` its source-only model."""
    theirs = _their_model(own, ours.baseline, task, samples)
    held_out = HeldOut(theirs.on_pool(samples.held_out_items(base).pool), ours.held_out.labels)
    yours = f"You get your own model, {own.name}, because"
    if ours.comparison is None:
        judged = selector_of(task).without_target(theirs.task, held_out)
        theirs, why = replace(theirs, task=judged.baseline), f"{yours} there is no target."
        return Outcome(theirs, theirs, "baseline", why, judged.verdict, held_out, ours.records)

    seen, on_target, other = ours.comparison, theirs.on_pool(samples.target), ours.model
    facts = OwnEvidence(
        *deficit((ours.baseline.task, ours.held_out), (theirs.task, held_out)),
        shares_the_flaw(
            theirs.task.labels(on_target),
            ours.baseline.task.labels(seen.baseline.probabilities),
            other.task.labels(seen.adapted.probabilities),
        ),
    )
    candidates = _candidates(ours, facts)
    best, after = best_candidate(candidates) if candidates else None, getattr(seen, ours.delivered)
    adapted = f"acclimate's model, adapted by {best.description if best else 'its recipe'},"
    if best and best.name == PRIORS and not failure(best):
        if corrected := _with_new_priors(theirs, held_out, samples):
            other, adapted = corrected, "your model with corrected class shares,"
            after = replace(seen.baseline, probabilities=other.on_pool(samples.target))
        else:
            candidates[-1] = replace(best, obstacle=ONLY_PRIORS)
    before = replace(seen.baseline, probabilities=on_target)
    comparison = replace(seen, baseline=before, adapted=after, held_out=held_out)
    verdict, theirs = _judged(comparison, theirs, other, ours, base.source_only)
    evidence = replace(ours.evidence, candidates=candidates, checks=verdict.checks)
    delivery, verdict = deliver(evidence), claimed(verdict, evidence)
    explanation = f"You get {adapted} because {delivery.reason}."
    leaks = [fault.column for fault in faults if fault.gives_label_away and fault.left_out]
    if leaks and facts.deficit > facts.allowance:
        delivery, other = Delivery("adapted", ""), ours.model
        estimates = verdict.estimates | {"adapted": ours.verdict.estimates[ours.delivered]}
        verdict = replace(verdict, estimates=estimates)
        explanation = (
            f"You get acclimate's model, because yours owes its score to {listing(leaks)}, which "
            "gives the label away in the source but hardly varies in the target."
        )
    elif delivery.role == "baseline":
        explanation = f"{yours} {delivery.reason}."
        if facts.deficit < -facts.allowance:
            verdict = replace(verdict, reasons=[*verdict.reasons, OURS_IS_BETTER])
    return replace(
        ours,
        baseline=theirs,
        adapted=other,
        delivered=delivery.role,
        explanation=explanation,
        verdict=verdict,
        held_out=held_out,
        comparison=comparison,
        evidence=evidence,
    )
