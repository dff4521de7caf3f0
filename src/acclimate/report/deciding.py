"""What the summary and the report say about the metric, a rare class and unknown classes."""

from collections.abc import Mapping
from typing import Any

from acclimate.data.sheets import OTHER
from acclimate.runs.summary import Summary
from acclimate.tasks.classification.metrics import TITLES

NOTABLY_UNKNOWN = 0.1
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


def _unknown_notes(summary: Summary) -> list[str]:
    if (share := summary.unknown_share) is None:
        return []
    found = f"About {share:.0%} of the target resembles no class of the source"
    if OTHER in summary.classes:
        return [f"{found}. Such items are labelled {OTHER}."]
    advice = f"If it has classes that the source lacks, --unknown labels them {OTHER}."
    return [f"{found}. {advice}"] if share >= NOTABLY_UNKNOWN else []


def decision_notes(summary: Summary) -> list[str]:
    said = summary.decision
    held_out, notes = said.held_out, _unknown_notes(summary)
    if said.threshold is not None:
        notes.append(
            f"An item is labelled {said.positive!r} from a probability of {said.threshold:g}."
        )
    if held_out and held_out["positive"] is not None and held_out["recall"] is not None:
        notes.append(
            f"On held-out source items, {summary.held_out_title} model {finding(held_out)}."
        )
        if said.metric == "accuracy":
            share = summary.source_shares[summary.classes.index(held_out["positive"])]
            notes.append(
                f"That class is {100 * share:.2g}% of the source. If finding it matters more than "
                "accuracy, give --metric f1, auc or average-precision, and --positive."
            )
    return notes
