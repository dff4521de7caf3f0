"""The first screen: what the run found, how the latest batch looks, and what to do next."""

from typing import Any

from acclimate.report.registry import wording_of
from acclimate.report.sections.monitoring import batches
from acclimate.report.steps import labelling_steps, monitoring_steps, using_steps
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary


def values(run: Run, summary: Summary) -> dict[str, Any]:
    run = Run(run.folder.resolve())  # The commands are pasted in any folder.
    latest = next(reversed(batches(run)), None)
    batch_steps = monitoring_steps(run, latest) if latest else []
    return {
        "headline": wording_of(summary).headline(run, summary),
        "latest": latest,
        "batch_steps": batch_steps,
        "steps": labelling_steps(run, summary) or using_steps(run)[:1],
    }
