"""How the run was made."""

from typing import Any

from acclimate.runs.run import Run
from acclimate.runs.summary import Summary


def values(run: Run, summary: Summary) -> dict[str, Any]:
    return {"plan": run.record()["plan"], "recipe": (run / "recipe.toml").read_text("utf-8")}
