"""Signs that the target's feed is broken, which come before any verdict on it."""

from typing import Any

from acclimate.faults.search import described
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary


def values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if not summary.data_faults:
        return None
    *found, advice = described(summary.data_faults)
    return {"found": found, "advice": advice}
