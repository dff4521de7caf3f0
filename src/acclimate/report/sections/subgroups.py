"""The scores by subgroup from the last `evaluate`."""

from typing import Any

from acclimate.report.subgroups import subgroup_table
from acclimate.runs.files import read_json
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary


def values(run: Run, summary: Summary) -> dict[str, Any] | None:
    if not (path := run / "evaluation.json").exists() or "by" not in (scores := read_json(path)):
        return None
    headers, rows = subgroup_table(scores["by"])
    return {"data": scores["data"], "headers": headers, "rows": rows}
