"""The scores from the last `evaluate`."""

from typing import Any

from acclimate.report import figures
from acclimate.runs.files import read_json
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary


def values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if not (summary.classes and (path := run / "evaluation.json").exists()):
        return None
    scores = read_json(path)
    return {"scores": scores, "plot": figures.finding_plot(scores)}
