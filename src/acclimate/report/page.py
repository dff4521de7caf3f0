"""RUN/report.html. Its pictures are drawn once; the page is refilled when results change."""

from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.prepare import Prepared
from acclimate.errors import AcclimateError
from acclimate.report import figures
from acclimate.report.cards import card
from acclimate.report.headline import headline
from acclimate.report.html import write_page
from acclimate.report.steps import labelling_steps
from acclimate.runtime.progress import warn
from acclimate.storage.files import read_json, write_json
from acclimate.storage.run import Run
from acclimate.verdict.evidence import Evidence

EXAMPLES = 18
THUMBNAIL_SIDE = 112


def _examples(
    target: Prepared, positions: np.ndarray, before: pd.DataFrame, after: pd.DataFrame
) -> list[dict[str, Any]]:
    return [
        {
            "id": str(target.ids[position]),
            "before": before["label"].iloc[position],
            "after": after["label"].iloc[position],
            "confidence": float(after["confidence"].iloc[position]),
            "picture": card(target.items, position, THUMBNAIL_SIDE).get("picture"),
        }
        for position in positions
    ]


def prepare_report(
    run: Run,
    evidence: Evidence | None,
    target: Prepared | None,
    predictions: dict[str, pd.DataFrame],
    delivered: str,
) -> None:
    """`predictions` has "baseline" and, if there is another model, "adapted"."""
    content: dict[str, Any] = {"curves": figures.training_curves(run.metrics()), "target": None}
    if evidence and target:
        before, after = predictions["baseline"], predictions.get("adapted", predictions["baseline"])
        changed = np.flatnonzero(before["label"] != after["label"])
        shown = np.random.default_rng(0).permutation(changed)[:EXAMPLES]
        final = predictions[delivered]
        doubtful = np.argsort(final["confidence"].to_numpy(), kind="stable")[:EXAMPLES]
        same_encoder = np.array_equal(evidence.baseline.target, evidence.adapted.target)
        content["target"] = {
            "maps": figures.feature_maps(evidence, same_encoder) if after is not before else None,
            "shares": {
                name: table["label"].value_counts(normalize=True).to_dict()
                for name, table in predictions.items()
            },
            "changed_count": len(changed),
            "changed": _examples(target, shown, before, after),
            "doubtful": _examples(target, doubtful, final, final),
        }
    write_json(run / "report.json", content)


def render_report(run: Run, summary: dict[str, Any]) -> None:
    scores = run / "evaluation.json"
    write_page(
        run / "report.html",
        "report.html",
        name=run.folder.resolve().name,
        summary=summary,
        headline=headline(run, summary),
        steps=labelling_steps(Run(run.folder.resolve()), summary),
        content=read_json(run / "report.json"),
        plan=run.record()["plan"],
        recipe=(run / "recipe.toml").read_text("utf-8"),
        evaluation=read_json(scores) if scores.exists() else None,
        class_colour=figures.class_colour,
    )


def add_evaluation(run: Run, scores: dict[str, Any], data_name: str) -> None:
    """The scores are the result and the report a convenience, so a read-only run is no error."""
    try:
        write_json(run / "evaluation.json", scores | {"data": data_name})
        render_report(run, run.summary())
    except (AcclimateError, OSError) as error:
        warn(f"The report was not updated. {error}")
