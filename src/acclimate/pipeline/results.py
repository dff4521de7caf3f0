"""Writing a finished run: models, predictions, evidence, summary and report."""

from dataclasses import asdict
from importlib.metadata import version
from platform import python_version
from typing import Any

import numpy as np
import pandas as pd
import torch

from acclimate.data.domains import training_order
from acclimate.data.tables import write_csv
from acclimate.data.task import Loaded
from acclimate.engine import inference
from acclimate.models.model import Model
from acclimate.pipeline.fit import Outcome
from acclimate.pipeline.model_files import save_model
from acclimate.pipeline.prediction import prediction_table
from acclimate.report.page import prepare_report, render_report
from acclimate.runtime import distributed
from acclimate.storage.files import write_json
from acclimate.storage.run import Run
from acclimate.storage.tensor_files import save_tensors
from acclimate.verdict.judge import ASSUMPTIONS

EXAMPLES = 16


def _predictions(model: Model, data: Loaded) -> pd.DataFrame:
    if data.target is None:
        return prediction_table(np.arange(0), np.empty((0, len(model.classes))), model.classes)
    probabilities = inference.probabilities(model, data.target.pool, "Predicting the target")
    return prediction_table(data.target.ids, probabilities, model.classes)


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
    rows = torch.from_numpy(pool.take(slice(EXAMPLES)))
    save_tensors(run / "examples.safetensors", {"inputs": rows}, {})


def _summary(outcome: Outcome, data: Loaded, names: dict[str, str]) -> dict[str, Any]:
    verdict, domains = outcome.verdict, data.domains
    estimate = verdict.estimates[outcome.delivered]
    return {
        "verdict": verdict.word,
        "estimated_accuracy": estimate.accuracy,
        "estimated_interval": list(estimate.interval),
        "reasons": verdict.reasons,
        "assumptions": ASSUMPTIONS,
        "delivered": outcome.delivered,
        "models": names,
        "estimates": {name: asdict(verdict.estimates[name]) for name in names},
        "signals": verdict.signals,
        "source_accuracy": outcome.source_accuracy,
        "classes": list(domains.classes),
        "source_shares": domains.source_shares.tolist(),
        "counts": {
            "source": len(domains.source) + len(domains.validation),
            "target": len(domains.target),
        },
        "skipped": data.skipped,
        "versions": {"python": python_version()}
        | {package: version(package) for package in ("acclimate", "torch", "timm", "numpy")},
    }


def write_results(run: Run, outcome: Outcome, data: Loaded, seconds: float) -> None:
    names = {"baseline": "baseline"}
    if outcome.adapted:
        names["adapted"] = "baseline" if outcome.adapted is outcome.baseline else "adapted"
    models = {"baseline": outcome.baseline, "adapted": outcome.adapted or outcome.baseline}
    tables = {name: _predictions(models[name], data) for name in sorted(set(names.values()))}
    if not distributed.is_writer():
        return
    for name in tables:
        save_model(models[name], run / "models" / name)
    write_csv(run / "predictions.csv", tables[names[outcome.delivered]])
    for role, name in names.items():
        write_csv(run / f"{role}_predictions.csv", tables[name])
    _write_pseudo_labels(run, outcome, data)
    run.write_metrics(outcome.records)
    if outcome.evidence:
        outcome.evidence.save(run / "evidence.safetensors")
    _write_examples(run, data)
    summary = _summary(outcome, data, names) | {"seconds": round(seconds, 1)}
    prepare_report(run, outcome.evidence, data.target, tables, names[outcome.delivered])
    render_report(run, summary)
    write_json(run / "summary.json", summary)
    run.drop_checkpoints()
