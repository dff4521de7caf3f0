"""Where the label is a number: the errors on each set of labelled items that the run has met."""

from collections.abc import Callable
from typing import Any

import numpy as np

from acclimate.console import counted
from acclimate.data.faults import described
from acclimate.files import read_json
from acclimate.report import figures
from acclimate.report.figures import error_plots
from acclimate.report.headline import wording_of, written
from acclimate.report.steps import labelling_steps, monitoring_steps, using_steps
from acclimate.report.subgroups import subgroup_table
from acclimate.store.run import Run
from acclimate.store.summary import Summary
from acclimate.store.target import Predicted, best_known_accuracy, positive_class, usual_shares

# Where the label is a number: the errors on each set of labelled items that the run has met.


def errors_values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if summary.classes:
        return None
    parts = []
    if (path := run / "evaluation.json").exists():
        scores = read_json(path)
        parts.append((f"Measured on {scores['data']}", "", scores))
    if labelled := summary.on_labels:
        note = "The intervals were calibrated on these items, so only their spread over the fifths"
        note += " is news."
        if not summary.measured:
            note = f"Each item was predicted by a model fitted without it. {note}"
        parts.append((f"Errors on your {counted(labelled['count'], 'label')}", note, labelled))
    shown = [
        {"title": title, "note": note, "scores": scores, "plots": error_plots(scores)}
        for title, note, scores in parts
    ]
    return {"parts": shown, "written": written}


# The scores from the last `evaluate`.


def evaluation_values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if not (summary.classes and (path := run / "evaluation.json").exists()):
        return None
    scores = read_json(path)
    return {"scores": scores, "plot": figures.finding_plot(scores)}


# Signs that the target's feed is broken, which come before any verdict on it.


def faults_values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if not summary.data_faults:
        return None
    *found, advice = described(summary.data_faults)
    return {"found": found, "advice": advice}


# The batches that `monitor` has checked.


def batches(run: Run) -> list[dict[str, Any]]:
    path = run / "monitoring.json"
    return read_json(path)["batches"] if path.exists() else []


def monitoring_values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if not (history := batches(run)):
        return None
    wording = wording_of(summary)
    return {
        "history": history,
        "score": wording.SCORE,
        "plot": figures.history_plot(history, wording.SCORE),
        "batch_figures": wording.batch_figures,
    }


# The scores by subgroup from the last `evaluate`.


def subgroups_values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if not (path := run / "evaluation.json").exists() or "by" not in (scores := read_json(path)):
        return None
    headers, rows = subgroup_table(scores["by"])
    return {"data": scores["data"], "headers": headers, "rows": rows}


# What another threshold would cost on the target, by the model's own probabilities.

POINTS = 60


def _running(order: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts of items, and the sum of `values` over so many, from the highest by `order`."""
    counts = np.unique(np.linspace(len(values) / POINTS, len(values), POINTS).astype(int).clip(1))
    return counts, values[np.argsort(-order, kind="stable")].cumsum()[counts - 1]


def tradeoffs_values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if not (summary.classes and summary.counts.target):
        return None
    shares = usual_shares(summary, summary.runnable)
    predicted = Predicted.of_run(run, tuple(summary.classes), summary.runnable, shares)
    accuracy = best_known_accuracy(summary, summary.runnable)
    counts, errors = _running(predicted.priority, predicted.error_chances(accuracy))
    found: dict[str, Any] = {
        "accepting": np.column_stack([counts / counts[-1], errors / counts]).tolist(),
        "flagging": None,
    }
    if (positive := positive_class(summary)) is not None and predicted.probabilities is not None:
        chances, is_flagged = predicted.chances_of(positive, accuracy), predicted.chosen == positive
        counts, hits = _running(predicted.probabilities[:, positive], chances)
        own = chances[is_flagged].sum()
        found |= {
            "positive": summary.classes[positive],
            "flagging": np.column_stack([hits / hits[-1], hits / counts]).tolist(),
            "in_use": (own / hits[-1], own / is_flagged.sum()) if is_flagged.any() else None,
        }
    return found


# How the run was made.


def training_values(run: Run, summary: Summary) -> dict[str, Any]:
    return {"plan": run.record()["plan"], "recipe": (run / "recipe.toml").read_text("utf-8")}


# The first screen: what the run found, how the latest batch looks, and what to do next.


def verdict_values(run: Run, summary: Summary) -> dict[str, Any]:
    run = Run(run.folder.resolve())  # The commands are pasted in any folder.
    latest = next(reversed(batches(run)), None)
    batch_steps = monitoring_steps(run, latest) if latest else []
    return {
        "headline": wording_of(summary).headline(run, summary),
        "latest": latest,
        "batch_steps": batch_steps,
        "steps": labelling_steps(run, summary) or using_steps(run)[:1],
    }


VALUES: dict[str, Callable[[Run, Summary], dict[str, Any] | None]] = {
    "errors": errors_values,
    "evaluation": evaluation_values,
    "faults": faults_values,
    "monitoring": monitoring_values,
    "subgroups": subgroups_values,
    "tradeoffs": tradeoffs_values,
    "training": training_values,
    "verdict": verdict_values,
}
"""What each file templates/sections/NN-NAME.html is given, beside `summary` and `content`.

A section whose function returns None is left out. A fault in one costs that section alone.
"""
