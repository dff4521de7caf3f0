"""A look at the data before any training."""

from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.items import Items, row_keys
from acclimate.data.pool import Pool
from acclimate.data.prepare import prepare
from acclimate.data.task import Task
from acclimate.engine.hardware import pick_device
from acclimate.errors import AcclimateError
from acclimate.modalities.images.pixels import ImageFormat, load_pixels
from acclimate.recipe.plan import make_plan
from acclimate.verdict.signals import separability

THUMBNAIL = ImageFormat(size=16, channels=3)
SAMPLE = 1000
EXAMPLES = 5


def _contents(task: Task, items: Items) -> tuple[Items, Pool, dict[str, str]]:
    """The readable items, keyed by what they show rather than by their files' bytes."""
    if task.is_table:
        return items, prepare(items, task.table_format).pool, {}
    pixels, failures = load_pixels(items, THUMBNAIL)
    kept = np.delete(np.arange(len(items)), list(failures))
    rows = pixels[kept].reshape(len(kept), -1 if len(kept) else 8)
    unreadable = {str(items.ids[position]): reason for position, reason in failures.items()}
    return (
        items.select(kept),
        Pool.of(rows, row_keys(pd.DataFrame(rows.view(np.uint64)))),
        unreadable,
    )


def _repeats(pairs: pd.DataFrame) -> dict[str, Any]:
    return {
        "count": len(pairs),
        "examples": pairs[["id_x", "id_y"]].head(EXAMPLES).astype(str).values.tolist(),
    }


def _duplicates(source: pd.DataFrame, target: pd.DataFrame) -> dict[str, Any]:
    def within(frame: pd.DataFrame) -> pd.DataFrame:
        again = frame["key"].duplicated()
        return frame[~again].merge(frame[again], on="key")

    in_source = within(source)
    return {
        "source": _repeats(in_source),
        "conflicting": _repeats(in_source[in_source["label_x"] != in_source["label_y"]]),
        "target": _repeats(within(target)),
        "across": _repeats(source.drop_duplicates("key").merge(target, on="key")),
    }


def check_task(task: Task, minutes: float | None) -> dict[str, Any]:
    assert task.target
    sides = {"source": _contents(task, task.sources[0]), "target": _contents(task, task.target)}
    frames = [
        pd.DataFrame({"key": pool.keys, "id": items.ids, "label": items.labels})
        for items, pool, _ in sides.values()
    ]
    samples = [pool.take(np.argsort(pool.keys)[:SAMPLE]) for _, pool, _ in sides.values()]
    counts = frames[0]["label"].value_counts()
    findings: dict[str, Any] = {
        "counts": {side: len(items) for side, (items, _, _) in sides.items()},
        "classes": {name: int(counts.get(name, 0)) for name in task.classes},
        "unreadable": {side: unreadable for side, (_, _, unreadable) in sides.items()},
        "duplicates": _duplicates(*frames),
        "separability": separability(*samples),
    }
    try:
        plan = make_plan("auto", {}, task, pick_device(), minutes)
    except AcclimateError as error:  # Such as no network: the findings above still stand.
        return findings | {"plan": [f"auto cannot start: {error}"], "recipe": None, "seconds": None}
    plan = plan.with_lengths(fill=bool(minutes))
    return findings | {"plan": plan.describe(), "recipe": plan.recipe.name, "seconds": plan.seconds}
