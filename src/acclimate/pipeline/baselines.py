"""The user's estimator in the source-only model's place: the one to beat, and the fallback."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from acclimate.adapters.base import NEGLIGIBLE, ONLY_PRIORS
from acclimate.adapters.reweighting import ClassPriors
from acclimate.console import say, warning_only_if
from acclimate.data.dataset import Dataset, Loaded
from acclimate.data.domains import repeat_by_nature, training_order
from acclimate.data.items import Pool
from acclimate.data.label_files import same_class
from acclimate.data.labels import class_name
from acclimate.data.options import Reading
from acclimate.data.splitters import BY_ROW
from acclimate.data.tables import listing
from acclimate.data.user_predictions import OwnPredictions
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import modality_of
from acclimate.models.heads import Mixture, OwnScores
from acclimate.models.learners.base import CrossFit, FeatureSet, best_sharpness
from acclimate.models.model import Model
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.decision import checked_metric
from acclimate.models.tasks.metrics import RANKING
from acclimate.models.tasks.regression import as_regression
from acclimate.models.user_estimator.columns import likely_forms
from acclimate.models.user_estimator.estimator import (
    Fold,
    OwnEstimator,
    Usage,
    WithOwnScores,
    check_estimator,
    fit_own,
    is_fitted,
)
from acclimate.models.user_estimator.storage import dumped, read_estimator
from acclimate.pipeline.outcome import Outcome, Samples
from acclimate.report.headline import metric_title
from acclimate.selection.delivery import (
    Candidate,
    Delivery,
    OwnEvidence,
    best_candidate,
    deliver,
    failure,
    own_obstacle,
)
from acclimate.selection.registry import selector_of
from acclimate.selection.user_model import (
    deficit,
    disagreement,
    judge_against_own,
    judge_own_numbers,
    shares_the_flaw,
    understated,
)
from acclimate.selection.verdict import Comparison, HeldOut, Verdict, claimed
from acclimate.store.summary import Audit, DataFault, OwnModel, Summary
from acclimate.training.stage import State

# The user's estimator in the source-only model's place: the one to beat, and the fallback.
#
# acclimate adapts its own model first, since the adapters work on its features. The result then has
# to earn its place again, against the estimator.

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


# A run whose model to beat is the user's own.
#
# Their predictions take the baseline's place in the verdict and in baseline_predictions.csv.
# acclimate's best model, adapted or not, takes the adapted one's, so the audit compares those two.


def against_own(outcome: Outcome, data: Loaded) -> Outcome:
    own, comparison, verdict = data.own, outcome.comparison, outcome.verdict
    assert own and comparison and data.target
    if outcome.delivered == "baseline":
        comparison = replace(comparison, adapted=comparison.baseline)
    seen = training_order(data.target.pool)[outcome.learnt_from]
    seen = seen[: len(comparison.baseline.probabilities)]
    if outcome.model.classes:
        word, reasons = judge_against_own(
            comparison,
            outcome.model.decision,
            verdict.word,
            own.labels[seen],
            None if own.probabilities is None else own.probabilities[seen],
        )
    else:
        old = outcome.baseline.task.labels(comparison.baseline.probabilities)
        new = outcome.model.task.labels(comparison.adapted.probabilities)
        word, reasons = judge_own_numbers(verdict.word, own.labels[seen], old, new)
    estimates = verdict.estimates | {"adapted": verdict.estimates[outcome.delivered]}
    return replace(
        outcome,
        adapted=outcome.model,
        delivered="adapted",
        verdict=replace(verdict, word=word, reasons=reasons, estimates=estimates),
        comparison=comparison,
    )


def own_table(own: OwnPredictions, ids: np.ndarray, model: Model) -> pd.DataFrame:
    """With the columns of the model's own predictions."""
    return model.task.given_table(ids, own.labels, own.probabilities)


def with_own(summary: Summary, has_probabilities: bool, tables: dict[str, pd.DataFrame]) -> Summary:
    theirs, ours = (tables[role]["label"].to_numpy() for role in ("baseline", "adapted"))
    differ, said = disagreement(theirs, ours, "the target")
    facts = OwnModel(disagreement=differ, has_probabilities=has_probabilities)
    return by_verdict(summary.changed(reasons=[said, *summary.reasons], own_model=facts))


def by_verdict(summary: Summary) -> Summary:
    """Deliver the user's predictions, unless acclimate's model has been shown to be better."""
    if summary.verdict == "helped":
        choice = "You get acclimate's model, because it appears to be better than yours."
        return summary.changed(delivered="adapted", choice=choice)
    why = "it is the better one" if summary.verdict == "hurt" else "none has been shown to beat it"
    choice = (
        f"Keep your own model, because {why}. predictions.csv has its predictions. The figures "
        "here are for acclimate's model, whose predictions are in adapted_predictions.csv."
    )
    return summary.changed(delivered="baseline", choice=choice)


def audited_against_own(own: OwnModel, result: Audit) -> Audit:
    """The audit's result, with its verdict in words that fit."""
    metric, word = result.metric, result.verdict
    if result.too_few or result.gain is None or result.gain_interval is None:
        return result
    low, high = result.gain_interval
    title = metric_title(metric.name, metric.positive) if metric else "accuracy"
    reasons = [
        f"By your {result.labelled} labels, acclimate's model differs from yours by "
        f"{100 * result.gain:+.1f} points of {title} (95% interval {100 * low:+.1f} to "
        f"{100 * high:+.1f})." + " That range includes zero." * (word == "unsure")
    ]
    if word == "hurt":
        reasons.append("Yours is the better one. Keep it, or update the run with these labels.")
    elif metric and metric.name in RANKING and not own.has_probabilities:
        word, reasons = "unsure", [*reasons, understated(checked_metric(metric.name))]
    return result.changed(verdict=word, reasons=reasons)


# Putting the user's estimator to a run's source: fitting it if need be, and holding rows out.


def _copies(dataset: Dataset) -> np.ndarray:
    """Return keys that are equal for copies of an item, whatever ids the copies were given."""
    if not isinstance(dataset.sources[0].content, pd.DataFrame):
        return np.concatenate([items.keys for items in dataset.sources])
    modality, apart = modality_of(dataset.kind), replace(dataset)
    with warning_only_if(lambda _: False):  # The run itself reads these columns, and warns then.
        source = Pool.join([modality.sketch(apart, items)[0] for items in dataset.sources])
        target = (
            modality.sketch(apart, dataset.target)[0].keys if dataset.target else source.keys[:0]
        )
        layout = modality.column_layout(apart)
    blocks = columns.categories if layout and (columns := layout.native_columns) else None
    return (
        np.arange(len(source))
        if repeat_by_nature(source, dataset.labels, target, blocks)
        else source.keys
    )


def _folds(dataset: Dataset, seed: int) -> list[Fold]:
    if grouping := dataset.grouping:
        splitter, groups = grouping.splitter, [*map(grouping.numbers, dataset.sources)]
    else:
        splitter, groups = BY_ROW, [_copies(dataset)]
    together = np.concatenate(groups)
    held = splitter.split(dataset.task.strata(dataset.labels), together, seed)
    rests = [splitter.rest(together, each) for each in held]
    if grouping:  # Another group may have a copy of a held-out item.
        copies = _copies(dataset)
        clean = [r[~np.isin(copies[r], copies[h])] for r, h in zip(rests, held, strict=True)]
        rests = [some if len(some) else rest for some, rest in zip(clean, rests, strict=True)]
    return list(zip(rests, held, strict=True))


def scored(
    dataset: Dataset, estimator: Any, usage: Usage, X: Any, seed: int = 0
) -> tuple[Dataset, OwnEstimator]:
    """`X` has the items of the sources, in turn, and they come back with held-out scores."""
    if not dataset.classes:
        usage = usage.model_copy(update={"scale": as_regression(dataset.task).transform})
    stated = [items.weights for items in dataset.sources if items.weights is not None]
    weights = np.concatenate(stated) if stated else None
    own, scores = fit_own(estimator, usage, X, dataset.labels, _folds(dataset, seed), weights)
    parts = np.split(scores, np.cumsum([len(items) for items in dataset.sources])[:-1])
    pairs = zip(dataset.sources, parts, strict=True)
    return replace(dataset, sources=tuple(replace(s, own_scores=part) for s, part in pairs)), own


def _own_labels(estimator: Any, classes: Sequence[str], reading: Reading) -> tuple[Any, ...]:
    """What the estimator calls each class. One still to be fitted gets them as pandas would."""
    if not classes or getattr(estimator, "classes_", None) is None:
        are_whole = all(name.lstrip("-").isdecimal() and str(int(name)) == name for name in classes)
        return tuple(map(int, classes) if are_whole else classes)
    theirs = np.asarray(estimator.classes_).tolist()
    found = {
        same_class(reading.renamed(class_name(label)), list(classes)): label for label in theirs
    }
    if None in found or len(found) < len(theirs):
        raise AcclimateError(
            f"Your estimator's classes are {listing(theirs, 10)}, but the source's are "
            f"{listing(classes, 10)}. Write the source's labels as the estimator has them."
        )
    return tuple(found.get(name, name) for name in classes)


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], pd.DataFrame):
        # Joining turns Categoricals into objects if one of them has a category of its own.
        categorical = dict.fromkeys(parts[0].select_dtypes("category"), "category")
        return pd.concat(parts, ignore_index=True).astype(categorical)
    return (
        [one for part in parts for one in part]
        if isinstance(parts[0], list)
        else np.concatenate(parts)
    )


def with_estimator(dataset: Dataset, given: Any) -> tuple[Dataset, OwnEstimator]:
    """A fitted one is used as it is. Otherwise a clone is fitted on the source."""
    if dataset.own:
        raise AcclimateError("Give your model as --estimator or --baseline-predictions, not both.")
    estimator = read_estimator(given)
    check_estimator(estimator, bool(dataset.classes))
    was_fitted, labels = (
        is_fitted(estimator),
        _own_labels(estimator, dataset.classes, dataset.reading),
    )
    say("Testing your estimator on the source.")
    errors: list[Exception] = []
    # XGBoost learns only classes that are numbered from 0.
    namings = dict.fromkeys([labels] if was_fitted else [labels, tuple(range(len(labels)))])
    for labels, form in product(namings, likely_forms(estimator, dataset.sources[0], was_fitted)):
        usage = Usage(labels=labels, form=form, was_fitted=was_fitted)
        try:
            X = _joined([*map(form.of, dataset.sources)])
            dataset, own = scored(dataset, estimator, usage, X)
        except Exception as error:  # The user's code may raise anything.
            errors.append(error)
        else:
            dumped(own.fitted)  # Refuse now what the run could not keep.
            return dataset, own
    raise AcclimateError(
        f"Your estimator fails on {dataset.sources[0].name}: {errors[0]}\nIt gets the columns as "
        "they are in the table, so put any preprocessing with it in a Pipeline, or give its "
        "predictions with --baseline-predictions."
    ) from errors[0]
