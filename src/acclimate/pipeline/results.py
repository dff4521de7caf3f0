"""Writing a run: its summary, models, predictions, stored features and report.

`adapt`, `transfer` and `update` all end in `write_run`. The summary is written last, so it marks a
finished run and a kill loses nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import distributions
from platform import python_version
from typing import Any

import numpy as np
import pandas as pd

from acclimate import compute
from acclimate.data.dataset import Loaded
from acclimate.data.domains import FROM_TARGET, Domains, Labelled, training_order
from acclimate.data.items import Items, Pool
from acclimate.data.label_files import OTHER
from acclimate.data.tables import write_csv
from acclimate.files import save_arrays, write_bytes
from acclimate.models.tasks.evaluation import evaluate_numbers, findings, quartiles
from acclimate.models.tasks.metrics import LIKELIEST, Decision, rare_class
from acclimate.models.tasks.regression import Regression, fewest_to_calibrate
from acclimate.pipeline.baselines import Baseline
from acclimate.pipeline.trial import Outcome
from acclimate.report.page import Details, write_report
from acclimate.selection import regression, user_model, verdict
from acclimate.store.features import LoadedRun, StoredFeatures, sample_source, sample_target
from acclimate.store.feed import Feed, with_faults
from acclimate.store.labels import LabelRecord
from acclimate.store.model_files import save_model
from acclimate.store.run import Run
from acclimate.store.summary import ABSENT, BY_ACCURACY, Counts, Role, Summary, UserModel
from acclimate.store.target import GivenPredictions, save_target

EXAMPLES = 16
PACKAGES = ("acclimate", "numpy", "scikit-learn", "lightgbm", "torch", "timm", "transformers")
"""The summary records the versions of those that are installed."""
WITH_UNKNOWN_CLASSES = (
    "These are estimates made without any target labels. They assume that each class has the same "
    "meaning in the target as in the source. An unknown class that resembles a known one is not "
    "detected, and a known class that has changed a great deal may be mistaken for an unknown one."
)


@dataclass(frozen=True)
class Target:
    """A run's target, in the order of predictions.csv."""

    ids: np.ndarray
    items: Items | None
    """None if there is no target, or if an updated run's can no longer be read."""
    pool: Callable[[], Pool]
    """An update prepares the items only if the run has not stored the features that it needs."""
    theirs: GivenPredictions | None = None
    """The user's predictions, if those are the baseline."""


def write_run(run: Run, loaded: LoadedRun, target: Target, feed: Feed, details: Details) -> None:
    """Write all that every run has. Every rank must call this, and one of them writes."""
    predictions = loaded.predict(len(target.ids), target.pool)
    if not compute.is_writer():
        return
    models, summary = loaded.models, with_faults(loaded.summary, feed.faults)
    tables = {name: models[name].task.table(target.ids, predictions[name], None) for name in models}
    by_role = {role: tables[name] for role, name in summary.models.items()}
    if target.theirs:
        by_role = {"baseline": target.theirs.rows(target.ids), "adapted": tables[loaded.delivered]}
        summary = _against_predictions(summary, by_role, target.theirs.has_probabilities)
        tables = dict(by_role.items())

    names = dict.fromkeys(summary.models.values())
    for name in names:
        save_model(models[name], run / "models" / name)
    write_csv(run / "predictions.csv", written := by_role[summary.delivered])
    for role, table in by_role.items():
        if table is written:  # Copying a large table is much quicker than formatting it again.
            write_bytes(run / f"{role}_predictions.csv", (run / "predictions.csv").read_bytes())
        else:
            write_csv(run / f"{role}_predictions.csv", table)
    compute.release_memory()
    loaded.stored.for_models(lambda features: {name: features[name] for name in names}).save(run)
    feed.save(run)
    shown = target.items and target.items.without_unread(loaded.model.layout.columns_read)
    if shown and not run.record()["target"]:
        save_target(run, shown)
    write_report(run, replace(loaded, summary=summary), target.items, tables, details)
    run.write_summary(summary)


def _against_predictions(
    summary: Summary, tables: dict[Role, pd.DataFrame], has_probabilities: bool
) -> Summary:
    """Give the user's predictions the baseline's role, and acclimate's best model the other."""
    theirs, ours = (table["label"].to_numpy() for table in tables.values())
    share, said = user_model.disagreement(theirs, ours, "the target")
    estimates = summary.estimates
    if not summary.cross_validated:  # Labels have measured the two roles as they now are.
        estimates = estimates | {"adapted": estimates[summary.delivered]}
    summary = summary.changed(
        models={"baseline": "baseline", "adapted": summary.delivered_name},
        estimates=estimates,
        reasons=[said, *summary.reasons],
        own_model=UserModel(disagreement=share, has_probabilities=has_probabilities),
    )
    return user_model.against_user_predictions(summary)


# From an outcome to a run.


def source_scores(outcome: Outcome, domains: Domains) -> dict[str, Any] | None:
    """Return the baseline's scores on held-out items, or None if its accuracy is enough."""
    known = outcome.held_out.probabilities, outcome.held_out.labels
    if isinstance(task := outcome.baseline.task, Regression):
        return evaluate_numbers(task.calibrated(*known), *known)
    if outcome.baseline.encoder.architecture.checkpoint and not len(domains.validation):
        return None  # The user's network may have been trained on every item of the source.
    if (rule := outcome.baseline.decision) == LIKELIEST:
        rule = Decision(positive=rare_class(domains.source_priors))
    return None if rule == LIKELIEST else findings(rule, *known, domains.classes, rule)


def _task_fields(outcome: Outcome, domains: Domains) -> dict[str, Any]:
    """Return the summary's fields that differ between classes and numbers."""
    task, held_out = outcome.model.task, outcome.held_out
    if not isinstance(task, Regression):
        priors, rule = domains.source_priors, outcome.model.decision
        positive = None if rule.positive is None else task.classes[rule.positive]
        scores = {k: v for k, v in (source_scores(outcome, domains) or {}).items() if k != "curves"}
        usual = WITH_UNKNOWN_CLASSES if OTHER in task.classes else verdict.ASSUMPTIONS
        return {
            "reasons": outcome.verdict.reasons,
            "assumptions": outcome.verdict.assumptions or usual,
            "source_accuracy": held_out.accuracy if len(held_out.labels) else ABSENT,
            "classes": list(task.classes),
            "source_shares": np.pad(priors, (0, len(task.classes) - len(priors))).tolist(),
            "decision": dict(rule) | {"positive": positive, "held_out": scores or None},
        }
    count, needed = len(held_out.labels), fewest_to_calibrate(task.level)
    too_few = (
        f"The source's {count:,} held-out items are too few to calibrate prediction intervals at a "
        f"level of {task.level:g}, which needs {needed:,}. So the intervals are made wider, and "
        "assume that the errors are normally distributed."
    )
    return {
        "reasons": outcome.verdict.reasons + [too_few] * (count < needed),
        "assumptions": outcome.verdict.assumptions or regression.ASSUMPTIONS,
        "source_error": task.losses(held_out.probabilities, held_out.labels).mean(),
        "source_labels": quartiles(domains.source.labels),
        "level": task.level,
        "decision": BY_ACCURACY.changed(metric=task.metric),
    }


def summarise(
    outcome: Outcome, domains: Domains, names: dict[Role, str], **about_the_run: Any
) -> Summary:
    """Return the summary of an outcome whose models are saved under `names`."""
    validated = {}
    for one in outcome.evidence.candidates:
        gains = dict(one.validation.gains) if one.validation else {}
        if gains := gains | ({"groups": one.on_groups.mean} if one.on_groups else {}):
            validated[one.description] = gains
    return Summary(
        task=outcome.model.task.name,
        verdict=outcome.verdict.word,
        chance_helped=outcome.verdict.chance_helped,
        delivered=outcome.delivered,
        choice=outcome.choice,
        models=names,
        estimates={role: outcome.verdict.estimates[role] for role in names},
        signals=outcome.verdict.signals,
        rehearsal=validated,
        groups=outcome.groups,
        contrastive=outcome.contrastive,
        unknown_share=outcome.unknown_share,
        **outcome.estimate.stated,
        **_task_fields(outcome, domains),
        **about_the_run,
    )


def as_run(outcome: Outcome, baseline: Baseline, data: Loaded, seconds: float) -> LoadedRun:
    """Return an outcome as a run in memory. Every rank must call this."""
    domains = data.domains
    models = {"baseline": outcome.baseline}
    names: dict[Role, str] = {"baseline": "baseline"}
    if outcome.adapted is not outcome.baseline:
        models["adapted"], names["adapted"] = outcome.adapted, "adapted"
    elif not outcome.evidence.collapse:
        names["adapted"] = "baseline"
    versions = {k: one.version for k in PACKAGES for one in list(distributions(name=k))[:1]}
    source = Labelled.join([domains.source, domains.validation])
    about = {
        "counts": Counts(source=len(source), target=len(domains.target)),
        "skipped": data.skipped,
        "notices": list(data.notices) or None,
        "versions": {"python": python_version(), **versions},
        "seconds": round(seconds, 1),
    }
    summary = baseline.describe(summarise(outcome, domains, names, **about))
    if not len(source) and (chosen := outcome.pseudo_labels):
        # Later commands compare with a labelled sample, so the model-labelled target stands in.
        source = Labelled(domains.target.select(chosen.positions), chosen.labels, 0 * chosen.labels)
    target = sample_target(models, data.target.pool if data.target else domains.target)
    stored = StoredFeatures(*sample_source(models, source), outcome.held_out, *target)
    return LoadedRun(models, stored, summary, {})


def write_outcome(
    run: Run, outcome: Outcome, baseline: Baseline, data: Loaded, seconds: float
) -> None:
    """Write the run of `adapt` or `transfer`. Every rank must call this."""
    domains, prepared, loaded = data.domains, data.target, as_run(outcome, baseline, data, seconds)
    pool, given = prepared.pool if prepared else domains.target, data.user_predictions
    ids, items = (prepared.ids, prepared.items) if prepared else (np.arange(0), None)
    theirs = GivenPredictions.of(given, outcome.model.task) if given else None
    target = Target(ids, items, lambda: pool, theirs)
    if compute.is_writer():
        _write_records(run, outcome, domains, target)
    viewed = pool if outcome.contrastive else None
    details = Details(outcome.comparison, source_scores(outcome, domains), viewed)
    assert data.feed
    write_run(run, loaded, target, data.feed, details)


def _write_records(run: Run, outcome: Outcome, domains: Domains, target: Target) -> None:
    """Write the files that record how the models were fitted."""
    if outcome.comparison:
        outcome.comparison.save(run / "evidence.safetensors")
    # A few real inputs, on which an export is checked wherever the run has been moved.
    examples = domains.target if len(domains.target) else domains.source.pool
    save_arrays(run / "examples.safetensors", {"inputs": examples.take(slice(EXAMPLES))}, {})
    if chosen := outcome.pseudo_labels:
        rows = training_order(target.pool())[chosen.positions]
        names = np.array(domains.classes, object)[chosen.labels]
        columns = {"id": target.ids[rows], "label": names, "confidence": chosen.confidence}
        write_csv(run / "pseudo_labels.csv", pd.DataFrame(columns).iloc[np.argsort(rows)])
    # Target items that were also given as labelled must stay out of the audit's sample.
    labelled = domains.source.pool.keys[domains.source.sample_domain == FROM_TARGET]
    if len(ids := target.ids[np.isin(target.pool().keys, labelled)]):
        record = LabelRecord(run)
        record.target.train(map(str, ids), in_source=True)
        record.save()
