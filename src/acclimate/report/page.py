"""RUN/report.html.

Its examples and maps are made once, when the run is written, and kept in report.json. The page
is filled from that again whenever a result changes.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.changes import beyond_chance, column_changes
from acclimate.data.items import Items, Pool
from acclimate.errors import AcclimateError
from acclimate.files import read_json, write_json
from acclimate.modalities.prediction import leaned_on
from acclimate.models.formats import InputFormat
from acclimate.models.tasks.evaluation import quartiles
from acclimate.models.view_embedding import viewed
from acclimate.report import figures, html
from acclimate.report.html import dispensable
from acclimate.report.sections import VALUES
from acclimate.selection.verdict import Comparison
from acclimate.store.features import LoadedRun
from acclimate.store.feed import known_columns
from acclimate.store.run import Run
from acclimate.store.summary import LEVEL, Summary

EXAMPLES = 18
VIEWED_PICTURES = 3
"""A sound or a series takes more room, so only one of those is shown."""
CERTAINTY = ("confidence", "low", "high")

Tables = dict[str, pd.DataFrame]
"""The target's predictions by "baseline" and, if there is another model, by "adapted"."""


@dataclass(frozen=True)
class Details:
    """What only a run that has just fitted its models can show."""

    comparison: Comparison | None = None
    held_out: dict[str, Any] | None = None
    """The baseline's scores on held-out source items."""
    viewed: Pool | None = None
    """The target, if the adapted model learnt from views of it."""


def write_report(
    run: Run, loaded: LoadedRun, items: Items | None, tables: Tables, details: Details
) -> None:
    """Work out the examples and maps, and fill the page. `items` are the target's, if at hand."""
    content: dict[str, Any] = {"target": None, "reliance": []}
    delivered = "adapted" if loaded.summary.own_model else loaded.delivered
    layout, stored, has_target = loaded.model.layout, loaded.stored, len(tables[delivered]) > 0
    with dispensable("columns that the model relies on"):
        rows = (stored.target if has_target else stored.source).rows
        content["reliance"] = leaned_on(loaded.model, rows, items)
    if scores := details.held_out:
        content["source_errors" if "bands" in scores else "held_out"] = {"scores": scores}
    if has_target:
        shown = items and items.without_unread(layout.columns_read)
        content["target"] = target = _predictions(shown, tables, delivered)
        changes = column_changes(*known_columns(run, layout, stored))
        shifted = beyond_chance(changes, LEVEL)
        target["columns"] = list(map(asdict, shifted))
        target |= {"shifted_count": len(shifted), "column_count": len(changes)}
        with dispensable("views"):
            if details.viewed:
                target["view_examples"] = _view_examples(details.viewed, layout)
        with dispensable("maps"):
            if (seen := details.comparison) and "adapted" in tables and "shares" in target:
                target["map_points"] = figures.map_points(seen)
    with dispensable("pictures and examples"):
        write_json(run / "report.json", content)
    render_report(run, loaded.summary)


def _predictions(items: Items | None, tables: Tables, delivered: str) -> dict[str, Any]:
    """Return how each model's predictions are spread, with examples that are worth a look."""
    before, final = tables["baseline"], tables[delivered]
    after = tables.get("adapted", before)
    changed = np.flatnonzero(before["label"].to_numpy() != after["label"].to_numpy())
    content: dict[str, Any] = {"changed_count": len(changed)}
    labels = {name: table["label"] for name, table in tables.items()}
    if "confidence" in after:
        shares = {name: one.value_counts(normalize=True) for name, one in labels.items()}
        content["shares"] = {name: one.to_dict() for name, one in shares.items()}
        changed = np.random.default_rng(0).permutation(changed)
        kind, notable = "doubtful", np.argsort(final["confidence"].to_numpy(), kind="stable")
    else:
        content["spreads"] = {name: quartiles(one) for name, one in labels.items()}
        moves = np.abs(after["label"] - before["label"]).to_numpy()
        changed = np.argsort(-moves, kind="stable")[: len(changed)]
        order, each = np.argsort(final["label"].to_numpy(), kind="stable"), EXAMPLES // 3
        kind, notable = "extreme", pd.unique(np.append(order[:each], order[-each:]))
    with dispensable("examples"):
        content["changed"] = _examples(items, changed[:EXAMPLES].tolist(), before, after)
        content[kind] = _examples(items, notable[:EXAMPLES].tolist(), final, final)
    return content


def _examples(
    items: Items | None, positions: list[int], before: pd.DataFrame, after: pd.DataFrame
) -> list[dict[str, Any]]:
    cards = html.cards(items, positions, brief=True) if items else [{} for _ in positions]
    for card, position in zip(cards, positions, strict=True):
        name = str(after["id"].iloc[position])
        card |= {"id": name, "row": position + 1 if name == str(position) else None}
        card |= {"before": before["label"].iloc[position], "after": after["label"].iloc[position]}
        card |= {key: float(after[key].iloc[position]) for key in CERTAINTY if key in after}
    return cards


def _view_examples(target: Pool, layout: InputFormat) -> list[dict[str, Any]]:
    """Return a few items' cards under each family of views, after the "plain" one."""
    items = target.select(np.argsort(target.keys)[:VIEWED_PICTURES])
    pools = {"plain": items} | {name: viewed(items, layout, name) for name in layout.view_families}
    examples = [
        {name: html.row_card(pool.take(place)[0], layout) for name, pool in pools.items()}
        for place in np.arange(len(items))[:, None]
    ]
    return examples if "picture" in examples[0]["plain"] else examples[:1]


def render_report(run: Run, summary: Summary) -> None:
    """Fill the page. What cannot be drawn or written is left out with a warning, never an error."""
    content: dict[str, Any] = {}
    with dispensable("pictures and examples"):
        content = read_json(run / "report.json")
    shared = {"summary": summary, "content": content, "figures": figures}
    sections: dict[str, str | None] = {}
    for name, template in html.section_templates().items():
        sections[name] = None
        with dispensable(f"section {name!r}"):
            values = VALUES[name](run, summary) if name in VALUES else {}
            sections[name] = "" if values is None else html.filled(template, **shared | values)
    with dispensable("page"):
        path, name = run / "report.html", run.folder.resolve().name
        html.write_page(path, "report.html", name=name, summary=summary, sections=sections)


def add_evaluation(folder: Path, scores: dict[str, Any], data_name: str) -> None:
    """Add `evaluate`'s scores to the page. A read-only run is no error."""
    run = Run(folder)
    try:
        write_json(run / "evaluation.json", scores | {"data": data_name})
        render_report(run, run.summary())
    except (AcclimateError, OSError) as error:
        warn(f"The report was not updated. {error}")
