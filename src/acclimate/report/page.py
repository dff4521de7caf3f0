"""RUN/report.html. Its pictures are drawn once; the page is refilled when results change."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.prepare import Prepared
from acclimate.errors import AcclimateError
from acclimate.geometry.changes import beyond_chance, column_changes
from acclimate.modalities.registry import modality_of
from acclimate.models.formats import InputFormat
from acclimate.report import figures
from acclimate.report.cards import card
from acclimate.report.headline import headline, is_vague
from acclimate.report.html import write_page
from acclimate.report.steps import labelling_steps
from acclimate.runs.files import read_json, write_json
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary
from acclimate.runtime.progress import warn
from acclimate.selection.outputs import Comparison

EXAMPLES = 18
THUMBNAIL_SIDE = 112
CELLS_SHOWN, CHARACTERS_SHOWN = 200, 600
COLUMNS_LISTED, SHIFT_LEVEL = 15, 0.05


def shifted_columns(layout: InputFormat, source: np.ndarray, target: np.ndarray) -> dict[str, Any]:
    """From model-ready rows of each domain. It is empty for data that has no columns."""
    if not (len(source) and len(target)):
        return {}
    modality = modality_of(layout.kind)
    changes = column_changes(modality.columns(source, layout), modality.columns(target, layout))
    shifted = beyond_chance(changes, SHIFT_LEVEL)
    return {
        "columns": list(map(asdict, shifted[:COLUMNS_LISTED])),
        "shifted_count": len(shifted),
        "column_count": len(changes),
    }


def _example(
    items: Items | None, position: int, before: pd.Series, after: pd.Series
) -> dict[str, Any]:
    shown = card(items, position, THUMBNAIL_SIDE) if items else {}
    if "cells" in shown:
        shown["cells"] = [(name, _cut(cell)) for name, cell in shown["cells"][:CELLS_SHOWN]]
    if "text" in shown:
        shown["text"] = _cut(shown["text"])
    return shown | {
        "id": str(after["id"]),
        "row": position + 1 if str(after["id"]) == str(position) else None,
        "before": before["label"],
        "after": after["label"],
        "confidence": float(after["confidence"]),
    }


def _cut(text: str) -> str:
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:CHARACTERS_SHOWN]}…"


def target_content(
    items: Items | None, predictions: dict[str, pd.DataFrame], delivered: str
) -> dict[str, Any]:
    """`predictions` has "baseline" and, if there is another model, "adapted"."""
    before, after = predictions["baseline"], predictions.get("adapted", predictions["baseline"])
    changed = np.flatnonzero(before["label"].to_numpy() != after["label"].to_numpy())
    shown = np.random.default_rng(0).permutation(changed)[:EXAMPLES].tolist()
    final = predictions[delivered]
    doubtful = np.argsort(final["confidence"].to_numpy(), kind="stable")[:EXAMPLES].tolist()
    return {
        "maps": None,
        "shares": {
            name: table["label"].value_counts(normalize=True).to_dict()
            for name, table in predictions.items()
        },
        "changed_count": len(changed),
        "changed": [_example(items, n, before.iloc[n], after.iloc[n]) for n in shown],
        "doubtful": [_example(items, n, final.iloc[n], final.iloc[n]) for n in doubtful],
    }


def prepare_report(
    run: Run,
    comparison: Comparison | None,
    target: Prepared | None,
    predictions: dict[str, pd.DataFrame],
    delivered: str,
    columns: dict[str, Any],
    held_out: dict[str, Any] | None = None,
) -> None:
    content: dict[str, Any] = {"curves": figures.training_curves(run.metrics()), "target": None}
    if held_out:
        content["held_out"] = {"scores": held_out, "picture": figures.finding_plot(held_out)}
    if target:
        content["target"] = target_content(target.items, predictions, delivered) | columns
    if target and comparison and "adapted" in predictions:
        same_encoder = np.array_equal(comparison.baseline.target, comparison.adapted.target)
        content["target"]["maps"] = figures.feature_maps(comparison, same_encoder)
    write_json(run / "report.json", content)


def render_report(run: Run, summary: Summary) -> None:
    scores = run / "evaluation.json"
    watched = run / "monitoring.json"
    history = read_json(watched)["batches"] if watched.exists() else []
    evaluation = read_json(scores) if scores.exists() else None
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
        evaluation=evaluation,
        evaluation_plot=evaluation and figures.finding_plot(evaluation),
        history=history,
        history_plot=figures.history_plot(history) if history else None,
        status_colours=figures.STATUS_COLOURS,
        is_vague=is_vague,
        class_colour=figures.class_colour,
    )


def add_evaluation(run: Run, scores: dict[str, Any], data_name: str) -> None:
    """The scores are the result and the report a convenience, so a read-only run is no error."""
    try:
        write_json(run / "evaluation.json", scores | {"data": data_name})
        render_report(run, run.summary())
    except (AcclimateError, OSError) as error:
        warn(f"The report was not updated. {error}")
