"""RUN/report.html. Its pictures are drawn once; the page is refilled when results change."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.changes import beyond_chance, column_changes
from acclimate.data.items import Items, Pool, Prepared
from acclimate.errors import AcclimateError
from acclimate.files import read_json, write_json
from acclimate.models.formats import InputFormat
from acclimate.models.tasks.regression import quartiles
from acclimate.models.view_embedding import viewed
from acclimate.report import figures
from acclimate.report.figures import error_plots
from acclimate.report.html import (
    cards,
    dispensable,
    filled,
    row_card,
    section_templates,
    write_page,
)
from acclimate.report.sections import VALUES
from acclimate.selection.verdict import Comparison
from acclimate.store.features import Stored
from acclimate.store.feed import known_columns
from acclimate.store.run import Run
from acclimate.store.summary import Summary

# A few target items under each family of views, as the encoder was given them.

PICTURES = 3
"""A sound or a series takes more room, so one of those is shown."""


def view_examples(target: Pool, layout: InputFormat) -> list[dict[str, Any]]:
    """For each item, its cards by family, after the "plain" one."""
    items = target.select(np.argsort(target.keys)[:PICTURES])
    pools = {"plain": items} | {name: viewed(items, layout, name) for name in layout.view_families}
    examples = []
    for place in np.arange(len(items))[:, None]:
        cards = {name: row_card(pool.take(place)[0], layout) for name, pool in pools.items()}
        examples.append(cards)
        if "picture" not in cards["plain"]:
            break
    return examples


# RUN/report.html. Its pictures are drawn once; the page is refilled when results change.

EXAMPLES = 18
CERTAINTY = ("confidence", "low", "high")
COLUMNS_LISTED, SHIFT_LEVEL = 15, 0.05


def shifted_columns(run: Run, layout: InputFormat, stored: Stored) -> dict[str, Any]:
    """It is empty for data that has no columns."""
    changes = column_changes(*known_columns(run, layout, stored))
    shifted = beyond_chance(changes, SHIFT_LEVEL)
    return {
        "columns": list(map(asdict, shifted[:COLUMNS_LISTED])),
        "shifted_count": len(shifted),
        "column_count": len(changes),
    }


def _examples(
    items: Items | None, positions: list[int], before: pd.DataFrame, after: pd.DataFrame
) -> list[dict[str, Any]]:
    shown = cards(items, positions, brief=True) if items else [{} for _ in positions]
    return [
        card
        | {
            "id": (name := str(after["id"].iloc[position])),
            "row": position + 1 if name == str(position) else None,
            "before": before["label"].iloc[position],
            "after": after["label"].iloc[position],
            **{key: float(after[key].iloc[position]) for key in CERTAINTY if key in after},
        }
        for card, position in zip(shown, positions, strict=True)
    ]


def _of_numbers(
    items: Items | None, predictions: dict[str, pd.DataFrame], delivered: str
) -> dict[str, Any]:
    before, after = predictions["baseline"], predictions.get("adapted", predictions["baseline"])
    moves, final = np.abs(after["label"] - before["label"]).to_numpy(), predictions[delivered]
    content: dict[str, Any] = {"changed_count": int(np.count_nonzero(moves))}
    content["spreads"] = {name: quartiles(one["label"]) for name, one in predictions.items()}
    with dispensable("examples"):
        most = np.argsort(-moves, kind="stable")[: min(EXAMPLES, content["changed_count"])]
        content["changed"] = _examples(items, most.tolist(), before, after)
        order = np.argsort(final["label"].to_numpy(), kind="stable")
        ends = pd.unique(np.append(order[: EXAMPLES // 3], order[-EXAMPLES // 3 :]))
        content["extreme"] = _examples(items, ends.tolist(), final, final)
    return content


def target_content(
    items: Items | None, predictions: dict[str, pd.DataFrame], delivered: str
) -> dict[str, Any]:
    """`predictions` has "baseline" and, if there is another model, "adapted"."""
    before, after = predictions["baseline"], predictions.get("adapted", predictions["baseline"])
    if "confidence" not in after:
        return _of_numbers(items, predictions, delivered)
    changed = np.flatnonzero(before["label"].to_numpy() != after["label"].to_numpy())
    content: dict[str, Any] = {"changed_count": len(changed)}
    with dispensable("class shares"):
        content["shares"] = {
            name: table["label"].value_counts(normalize=True).to_dict()
            for name, table in predictions.items()
        }
    with dispensable("examples"):
        shown = np.random.default_rng(0).permutation(changed)[:EXAMPLES].tolist()
        content["changed"] = _examples(items, shown, before, after)
        final = predictions[delivered]
        doubtful = np.argsort(final["confidence"].to_numpy(), kind="stable")[:EXAMPLES].tolist()
        content["doubtful"] = _examples(items, doubtful, final, final)
    return content


def _held_out_content(scores: dict[str, Any]) -> dict[str, Any]:
    if "bands" in scores:
        return {"source_errors": {"scores": scores, "plots": error_plots(scores)}}
    return {"held_out": {"scores": scores, "picture": figures.finding_plot(scores)}}


def prepare_report(
    run: Run,
    comparison: Comparison | None,
    target: Prepared | None,
    predictions: dict[str, pd.DataFrame],
    delivered: str,
    columns: dict[str, Any],
    held_out: dict[str, Any] | None = None,
    viewed_as: InputFormat | None = None,
    reliance: Sequence[tuple[str, float]] = (),
) -> None:
    """`viewed_as` is the layout of a model that learnt from views."""
    content: dict[str, Any] = {"target": None, "reliance": reliance}
    with dispensable("training curves"):
        content["curves"] = figures.training_curves(run.metrics())
    if held_out:
        with dispensable("held-out scores"):
            content |= _held_out_content(held_out)
    if target:
        content["target"] = target_content(target.items, predictions, delivered) | columns
    if target and viewed_as:
        with dispensable("views"):
            content["target"]["view_examples"] = view_examples(target.pool, viewed_as)
    if target and comparison and "adapted" in predictions and "shares" in content["target"]:
        with dispensable("maps"):
            same_encoder = np.array_equal(comparison.baseline.target, comparison.adapted.target)
            content["target"]["maps"] = figures.feature_maps(comparison, same_encoder)
    with dispensable("pictures and examples"):
        write_json(run / "report.json", content)


def _section(run: Run, summary: Summary, template: str, name: str, content: object) -> str:
    values = VALUES[name](run, summary) if name in VALUES else {}
    if values is None:
        return ""
    shared = {"summary": summary, "content": content, "class_colour": figures.class_colour}
    return filled(template, **shared | values)


def render_report(run: Run, summary: Summary) -> None:
    """It never fails: what cannot be drawn or written is left out, with a warning."""
    content: dict[str, Any] = {}
    with dispensable("pictures and examples"):
        content = read_json(run / "report.json")
    sections: dict[str, str | None] = {}
    for name, template in section_templates().items():
        sections[name] = None
        with dispensable(f"section {name!r}"):
            sections[name] = _section(run, summary, template, name, content)
    with dispensable("page"):
        name = run.folder.resolve().name
        write_page(
            run / "report.html", "report.html", name=name, summary=summary, sections=sections
        )


def add_evaluation(run: Run, scores: dict[str, Any], data_name: str) -> None:
    """The scores are the result and the report a convenience, so a read-only run is no error."""
    try:
        write_json(run / "evaluation.json", scores | {"data": data_name})
        render_report(run, run.summary())
    except (AcclimateError, OSError) as error:
        warn(f"The report was not updated. {error}")
