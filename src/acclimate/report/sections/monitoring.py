"""The batches that `monitor` has checked."""

from typing import Any

from acclimate.report import figures
from acclimate.report.registry import wording_of
from acclimate.runs.files import read_json
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary


def batches(run: Run) -> list[dict[str, Any]]:
    path = run / "monitoring.json"
    return read_json(path)["batches"] if path.exists() else []


def values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if not (history := batches(run)):
        return None
    wording = wording_of(summary)
    return {
        "history": history,
        "score": wording.SCORE,
        "plot": figures.history_plot(history, wording.SCORE),
        "batch_figures": wording.batch_figures,
    }
