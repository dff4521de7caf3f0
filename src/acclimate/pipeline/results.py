"""Writing a finished run: models, predictions, evidence, summary and report."""

from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any

import numpy as np
import pandas as pd

from acclimate import compute as distributed
from acclimate.compute import release_memory
from acclimate.data.dataset import Loaded
from acclimate.data.domains import FROM_TARGET, Domains, Labelled, training_order
from acclimate.data.label_files import OTHER
from acclimate.data.tables import write_csv
from acclimate.files import save_arrays, write_bytes
from acclimate.labels.intervals import by_metric_described, held_out_findings
from acclimate.modalities.prediction import leaned_on
from acclimate.models.model import Model
from acclimate.models.tasks.regression import (
    Regression,
    as_regression,
    fewest_to_calibrate,
    quartiles,
)
from acclimate.pipeline import fit as unknowns
from acclimate.pipeline.baselines import against_own, own_table, with_own
from acclimate.pipeline.dead_columns import with_faults
from acclimate.pipeline.outcome import Outcome
from acclimate.report.html import dispensable
from acclimate.report.page import prepare_report, render_report, shifted_columns
from acclimate.selection import regression as selector
from acclimate.selection.delivery import Candidate
from acclimate.selection.regression import absolute_errors
from acclimate.selection.verdict import ASSUMPTIONS
from acclimate.store.features import Stored, gather, target_predictions
from acclimate.store.feed import Feed
from acclimate.store.labels import LabelRecord
from acclimate.store.model_files import save_model
from acclimate.store.run import Run
from acclimate.store.summary import BY_ACCURACY, Counts, Summary
from acclimate.store.target import save_target

# The fields of the summary that describe the models.


def source_findings(outcome: Outcome, domains: Domains) -> dict[str, Any] | None:
    """The source-only model's scores on held-out items, where they say more than its accuracy."""
    if isinstance(task := outcome.baseline.task, Regression):
        held_out = outcome.held_out.probabilities, outcome.held_out.labels
        return task.calibrated(*held_out).against(*held_out)
    decision = outcome.baseline.decision
    return held_out_findings(decision, outcome.held_out, domains.classes, domains.source_priors)


def _of_classes(outcome: Outcome, domains: Domains) -> dict[str, Any]:
    classes, priors = outcome.model.classes, domains.source_priors
    found = source_findings(outcome, domains)
    return {
        "assumptions": unknowns.ASSUMPTIONS if OTHER in classes else ASSUMPTIONS,
        "source_accuracy": outcome.held_out.accuracy,
        "classes": list(classes),
        "source_shares": priors.tolist() + [0.0] * (len(classes) - len(priors)),
        "decision": by_metric_described(outcome.model.decision, domains.classes, found),
    }


def _of_numbers(outcome: Outcome, domains: Domains) -> dict[str, Any]:
    task = as_regression(outcome.model.task)
    count, needed = len(outcome.held_out.labels), fewest_to_calibrate(task.level)
    doubt = (
        f"The source's {count:,} held-out items are too few to calibrate intervals at a level of "
        f"{task.level:g}, which takes {needed:,}. They are widened, and assume normal errors."
    )
    return {
        "reasons": outcome.verdict.reasons + [doubt] * (count < needed),
        "assumptions": selector.ASSUMPTIONS,
        "source_error": absolute_errors(task, outcome.held_out).mean(),
        "source_labels": quartiles(domains.source.labels),
        "level": task.level,
        "decision": BY_ACCURACY.changed(metric=task.metric),
    }


_BY_TASK = {"classification": _of_classes, "regression": _of_numbers}


def _gains(candidate: Candidate) -> dict[str, float]:
    simulated = dict(candidate.validation.gains) if candidate.validation else {}
    return simulated | ({"groups": candidate.on_groups.mean} if candidate.on_groups else {})


def judgement(outcome: Outcome, domains: Domains, names: dict[str, str]) -> dict[str, Any]:
    verdict, task = outcome.verdict, outcome.model.task
    estimate = verdict.estimates[outcome.delivered]
    of_task = _BY_TASK[task.name](outcome, domains)
    return of_task | {
        "assumptions": verdict.assumptions or of_task["assumptions"],
        "groups": outcome.groups,
        "contrastive": outcome.contrastive,
        "task": task.name,
        "verdict": verdict.word,
        **estimate.stated,
        "reasons": of_task.get("reasons", verdict.reasons),
        "delivered": outcome.delivered,
        "own_estimator": own.name if (own := outcome.own) else None,
        "choice": outcome.explanation,
        "rehearsal": {
            one.description: gains for one in outcome.evidence.candidates if (gains := _gains(one))
        },
        "models": names,
        "estimates": {name: verdict.estimates[name] for name in names},
        "signals": verdict.signals,
        "unknown_share": outcome.unknown_share,
    }


# Writing a finished run: models, predictions, evidence, summary and report.

EXAMPLES = 16
RECORDED_PACKAGES = (
    "acclimate",
    "numpy",
    "scikit-learn",
    "lightgbm",
    "torch",
    "timm",
    "transformers",
)


def _predictions(models: dict[str, Model], stored: Stored, data: Loaded) -> dict[str, pd.DataFrame]:
    if data.target is None:
        task = models["baseline"].task
        return dict.fromkeys(models, task.table(np.arange(0), np.empty((0, task.outputs)), None))
    each = target_predictions(models, stored, data.target.pool)
    return {name: one.task.table(data.target.ids, each[name], None) for name, one in models.items()}


def _note_taught(run: Run, data: Loaded) -> None:
    """Target items that were also given as labelled must stay out of the audit's sample."""
    source = data.domains.source
    keys = source.pool.keys[source.sample_domain == FROM_TARGET]
    if data.target and len(ids := data.target.ids[np.isin(data.target.pool.keys, keys)]):
        record = LabelRecord(run)
        record.target.train(map(str, ids), in_source=True)
        record.save()


def _write_pseudo_labels(run: Run, outcome: Outcome, data: Loaded) -> None:
    if (chosen := outcome.pseudo_labels) and data.target:
        positions = training_order(data.target.pool)[chosen.positions]
        table = {
            "id": data.target.ids[positions],
            "label": np.array(data.domains.classes, object)[chosen.labels],
            "confidence": chosen.confidence,
        }
        write_csv(run / "pseudo_labels.csv", pd.DataFrame(table).iloc[np.argsort(positions)])


def _write_examples(run: Run, data: Loaded) -> None:
    """A few real inputs, on which an export is checked wherever the run has been moved."""
    pool = data.domains.target if data.target else data.domains.source.pool
    save_arrays(run / "examples.safetensors", {"inputs": pool.take(slice(EXAMPLES))}, {})


def _summary(outcome: Outcome, data: Loaded, names: dict[str, str], seconds: float) -> Summary:
    domains, versions = data.domains, {"python": python_version()}
    for package in RECORDED_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return Summary(
        **judgement(outcome, domains, names),
        counts=Counts(
            source=len(domains.source) + len(domains.validation), target=len(domains.target)
        ),
        skipped=data.skipped,
        notices=list(data.notices) or None,
        versions=versions,
        seconds=round(seconds, 1),
    )


def write_results(run: Run, outcome: Outcome, data: Loaded, feed: Feed, seconds: float) -> None:
    outcome = against_own(outcome, data) if data.own else outcome
    names = {"baseline": "baseline"}
    if outcome.adapted:
        names["adapted"] = "baseline" if outcome.adapted is outcome.baseline else "adapted"
    models = {"baseline": outcome.baseline, "adapted": outcome.adapted or outcome.baseline}
    models = {name: models[name] for name in dict.fromkeys(names.values())}
    source = Labelled.join([data.domains.source, data.domains.validation])
    target = data.target.pool if data.target else data.domains.target
    stored = gather(models, source, outcome.held_out, target)
    tables = _predictions(models, stored, data)
    if not distributed.is_writer():
        return
    for name in tables:
        save_model(models[name], run / "models" / name)
    by_role, delivered = (
        {role: tables[name] for role, name in names.items()},
        names[outcome.delivered],
    )
    summary = with_faults(_summary(outcome, data, names, seconds), feed.faults)
    if data.own and data.target:
        by_role["baseline"] = own_table(data.own, data.target.ids, outcome.model)
        summary = with_own(summary, data.own.probabilities is not None, by_role)
        tables, delivered = by_role, "adapted"
    write_csv(run / "predictions.csv", written := by_role[summary.delivered])
    for role, table in by_role.items():
        if table is written:
            write_bytes(run / f"{role}_predictions.csv", (run / "predictions.csv").read_bytes())
        else:
            write_csv(run / f"{role}_predictions.csv", table)
    release_memory()
    _write_pseudo_labels(run, outcome, data)
    run.write_metrics(outcome.records)
    if outcome.comparison:
        outcome.comparison.save(run / "evidence.safetensors")
    _write_examples(run, data)
    shown = data.target and replace(
        data.target, items=data.target.items.without_unread(outcome.baseline.layout.columns_read)
    )
    if shown and not run.record()["target"]:
        save_target(run, shown.items)
    stored.save(run)
    feed.save(run)
    _note_taught(run, data)
    found = source_findings(outcome, data.domains)
    columns = shifted_columns(run, outcome.baseline.layout, stored)
    viewed_as = outcome.baseline.layout if outcome.contrastive else None
    reliance = []
    with dispensable("columns that the model leans on"):
        rows = (stored.target if data.target else stored.source).rows
        reliance = leaned_on(outcome.model, rows, data.target.items if data.target else None)
    prepare_report(
        run, outcome.comparison, shown, tables, delivered, columns, found, viewed_as, reliance
    )
    render_report(run, summary)
    run.write_summary(summary)
    run.drop_checkpoints()
