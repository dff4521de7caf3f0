"""Writing a finished run: models, predictions, evidence, summary and report."""

from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from platform import python_version

import numpy as np
import pandas as pd

from acclimate.adapting.judgement import judgement, source_findings
from acclimate.adapting.outcome import Outcome
from acclimate.adapting.own_predictions import against_own, own_table, with_own
from acclimate.data.dataset import Loaded
from acclimate.data.domains import FROM_TARGET, Labelled, training_order
from acclimate.data.tables import write_csv
from acclimate.faults.doubt import with_faults
from acclimate.faults.feed import Feed
from acclimate.models.model import Model
from acclimate.predicting.reliance import leaned_on
from acclimate.report.html import dispensable
from acclimate.report.page import prepare_report, render_report, shifted_columns
from acclimate.runs.array_files import save_arrays
from acclimate.runs.files import write_bytes
from acclimate.runs.run import Run
from acclimate.runs.summary import Counts, Summary
from acclimate.runtime import distributed
from acclimate.runtime.process import release_memory
from acclimate.saved.features import Stored, gather, target_predictions
from acclimate.saved.labels import LabelRecord
from acclimate.saved.model_files import save_model
from acclimate.saved.target_copy import save_target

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
