"""What each of the report's sections is given, beside `summary` and `content`.

A section is a file templates/sections/NN-NAME.html, and the numbers give the order. One whose
function here returns None is left out.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from acclimate.console import counted
from acclimate.data.faults import described
from acclimate.report import figures, headline
from acclimate.report.steps import fixing_steps, labelling_steps, monitoring_steps, using_steps
from acclimate.store.history import History
from acclimate.store.run import Run
from acclimate.store.summary import Summary
from acclimate.store.target import Predicted, best_known_accuracy, positive_class, usual_shares

Values = dict[str, Any] | None
CURVE_POINTS = 60


def faults(run: Run, summary: Summary) -> Values:
    """Show signs that the target's data is faulty, which come before any verdict on it."""
    if not summary.data_faults:
        return None
    *found, advice = described(summary.data_faults)
    return {"found": found, "advice": advice}


def verdict(run: Run, summary: Summary) -> Values:
    """Show what the run found, how the latest batch looks, and what to do next."""
    run = Run(run.folder.resolve())  # The commands are pasted in any folder.
    history = History(run)
    latest = next(reversed(history.entries), None)
    usual_steps = labelling_steps(run, summary) or using_steps(run)[:1]
    title, tone = headline.delivery_title(summary)
    return {
        "headline": headline.headline(run, summary),
        "title": title,
        "tone": tone,
        "verdict_title": headline.verdict_title(summary),
        "latest": latest,
        "unresolved": [e for e in history.by_name.values() if e["status"] != "ok" and e != latest],
        "batch_steps": monitoring_steps(run, latest) if latest else [],
        "steps": fixing_steps(run, summary) + usual_steps,
    }


def monitoring(run: Run, summary: Summary) -> Values:
    """Show the batches that `monitor` has checked."""
    if not (history := History(run).entries):
        return None
    score = headline.wording_of(summary).score
    estimates = np.array([batch[f"estimated_{score}"] for batch in history], float)
    highs = [(batch["estimated_interval"] or [np.nan])[-1] for batch in history]
    top = 1 if score == "accuracy" else np.nanmax([*np.fmin(highs, 3 * estimates), 0]) or 1
    return {"history": history, "score": score, "top": top, "batch_figures": headline.batch_figures}


def evaluation(run: Run, summary: Summary) -> Values:
    """Show a classifier's scores from the last `evaluate`."""
    scores = headline.evaluation_of(run) if summary.classes else None
    return {"scores": scores} if scores else None


def errors(run: Run, summary: Summary) -> Values:
    """Show a regressor's errors on each set of labelled items that the run has met."""
    if summary.classes:
        return None
    parts: list[dict[str, Any]] = []
    if scores := headline.evaluation_of(run):
        parts.append({"title": f"Measured on {scores['data']}", "note": "", "scores": scores})
    if labelled := summary.on_labels:
        title = f"Errors on your {counted(labelled['count'], 'label')}"
        note = "" if summary.measured else "Each item was predicted by a model fitted without it. "
        note += (
            "The intervals were calibrated on these items, so their overall coverage is no test."
        )
        parts.append({"title": title, "note": note, "scores": labelled})
    return {"parts": parts, "written": headline.written}


def subgroups(run: Run, summary: Summary) -> Values:
    """Show the scores by subgroup from the last `evaluate`."""
    if "by" not in (scores := headline.evaluation_of(run)):
        return None
    headers, rows = headline.subgroup_table(scores["by"])
    return {"data": scores["data"], "headers": headers, "rows": rows}


def _running(order: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return counts of items, highest by `order` first, and the sum of `values` over each."""
    sizes = np.linspace(len(values) / CURVE_POINTS, len(values), CURVE_POINTS)
    counts = np.unique(sizes.astype(int).clip(1))
    return counts, values[np.argsort(-order, kind="stable")].cumsum()[counts - 1]


def tradeoffs(run: Run, summary: Summary) -> Values:
    """Show what another threshold would cost on the target, by the model's own probabilities."""
    if not (summary.classes and summary.counts.target):
        return None
    is_measured = summary.measured or summary.cross_validated
    if not is_measured and headline.ACCURACY.is_vague(summary.estimated_interval):
        return None  # The curves would show the very estimate that the headline withholds.
    shares = usual_shares(summary, summary.runnable)
    predicted = Predicted.of_run(run, tuple(summary.classes), summary.runnable, shares)
    accuracy = best_known_accuracy(summary, summary.runnable)
    counts, errors = _running(predicted.priority, predicted.error_chances(accuracy))
    accepting = np.column_stack([counts / counts[-1], errors / counts]).tolist()
    found: dict[str, Any] = {"accepting": accepting, "flagging": None}
    if (positive := positive_class(summary)) is not None and predicted.probabilities is not None:
        chances, is_flagged = predicted.chances_of(positive, accuracy), predicted.chosen == positive
        counts, hits = _running(predicted.probabilities[:, positive], chances)
        caught, flagged = chances[is_flagged].sum(), is_flagged.sum()
        found["positive"] = summary.classes[positive]
        found["flagging"] = np.column_stack([hits / hits[-1], hits / counts]).tolist()
        spot = figures.Marks("spot", [caught / hits[-1]], [caught / (flagged or 1)], figures.ORANGE)
        found["in_use"] = [spot] if flagged else []
    return found


def training(run: Run, summary: Summary) -> Values:
    """Show how the run was made."""
    recipe, curves = (
        (run / "recipe.toml").read_text("utf-8"),
        figures.training_curves(run.metrics()),
    )
    return {"plan": run.record()["plan"], "recipe": recipe, "curves": list(curves)}


def closing(run: Run, summary: Summary) -> Values:
    """Say again how to label items, for a reader who has reached the end."""
    steps = labelling_steps(Run(run.folder.resolve()), summary)
    return {"steps": steps} if steps else None


_SECTIONS = faults, verdict, monitoring, evaluation, errors, subgroups, tradeoffs, training, closing
VALUES: dict[str, Callable[[Run, Summary], Values]] = {one.__name__: one for one in _SECTIONS}
