"""What the summary and the report say about the metric and a rare class."""

from collections.abc import Mapping
from typing import Any

from acclimate.decisions.metrics import TITLES

SCORE_TITLES = {
    "recall": "recall",
    "precision": "precision",
    "f1": "F1",
    "auc": "AUC",
    "average_precision": "average precision",
}


def metric_title(metric: Any, positive: str | None) -> str:
    title = TITLES[metric]
    if metric in ("accuracy", "balanced-accuracy"):
        return title
    return f"mean {title} over the classes" if positive is None else f"{title} for {positive!r}"


def finding(scores: Mapping[str, Any]) -> str:
    """Recall and precision, to follow a model's name."""
    name, recall, precision = scores["positive"], scores["recall"], scores["precision"]
    if precision is None:
        return f"never predicts {name!r} (recall 0%, and so no precision)"
    return f"has a recall of {recall:.0%} and a precision of {precision:.0%} for {name!r}"


def decision_notes(summary: Mapping[str, Any]) -> list[str]:
    said = summary.get("decision") or {}
    held_out, notes = said.get("held_out"), []
    if said.get("threshold") is not None:
        notes.append(
            f"An item is labelled {said['positive']!r} from a probability of {said['threshold']:g}."
        )
    if held_out and held_out["positive"] is not None and held_out["recall"] is not None:
        notes.append(f"On held-out source items, the source-only model {finding(held_out)}.")
        if said["metric"] == "accuracy":
            share = summary["source_shares"][summary["classes"].index(held_out["positive"])]
            notes.append(
                f"That class is {100 * share:.2g}% of the source. If finding it matters more than "
                "accuracy, give --metric f1, auc or average-precision, and --positive."
            )
    return notes
