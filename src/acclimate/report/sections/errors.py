"""Where the label is a number: the errors on each set of labelled items that the run has met."""

from typing import Any

from acclimate.report.regression.figures import error_plots
from acclimate.report.regression.headline import written
from acclimate.runs.files import read_json
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary
from acclimate.runtime.wording import counted


def values(run: Run, summary: Summary) -> dict[str, Any] | None:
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
