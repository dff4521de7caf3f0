"""A look at the data before any training."""

from typing import Any

import numpy as np
import pandas as pd

from acclimate.adapting.leaks import group_like_columns, group_notices
from acclimate.data.dataset import Dataset
from acclimate.data.items import Items
from acclimate.data.margins import ID, LEFT_OUT
from acclimate.data.prepare import Prepared
from acclimate.errors import AcclimateError
from acclimate.faults.feed import Feed
from acclimate.learners.linear import cross_validated
from acclimate.modalities.registry import modality_of
from acclimate.recipe.plan import make_plan
from acclimate.runs.summary import DataFault

SAMPLE = 1000
EXAMPLES = 5
FEWEST_TO_SEPARATE = 10


def _sketched(dataset: Dataset, items: Items) -> Prepared:
    return Prepared.of(items, *modality_of(dataset.kind).sketch(dataset, items))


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
        "between_groups": _repeats(in_source.dropna(subset="group_x").query("group_x != group_y")),
        "target": _repeats(within(target)),
        "across": _repeats(source.drop_duplicates("key").merge(target, on="key")),
    }


def _separability(source: np.ndarray, target: np.ndarray) -> float | None:
    """How often a classifier tells an item's domain, given as many rows of each."""
    count = min(len(source), len(target))
    if count < FEWEST_TO_SEPARATE:
        return None
    rows = np.concatenate([source[:count], target[:count]]).astype(np.float32)
    domains = np.repeat([0, 1], count)
    # Distances from the mean expose a change in spread, which a linear model would miss.
    rows = np.concatenate([rows, np.abs(rows - rows.mean(0))], 1)
    guesses = cross_validated(rows, domains, 2).argmax(1)
    return max(0.5, float(np.mean(guesses == domains)))


def _roles(dataset: Dataset) -> dict[str, str]:
    found = modality_of(dataset.kind).roles(dataset)
    stated = dataset.sources[0].margins.roles
    roles = {name: role or found.get(name, LEFT_OUT) for name, role in stated.items()}
    if (
        dataset.target
        and (ids := dataset.target.margins.ids) is not None
        and ID not in roles.values()
    ):
        roles[str(ids.name)] = ID
    return roles


def _faults(dataset: Dataset) -> list[DataFault]:
    layout = modality_of(dataset.kind).column_layout(dataset)
    return Feed.of(dataset, layout).faults if layout else []


def check_dataset(dataset: Dataset, minutes: float | None) -> dict[str, Any]:
    assert dataset.target
    sides = {
        "source": _sketched(dataset, dataset.sources[0]),
        "target": _sketched(dataset, dataset.target),
    }
    frames = [
        pd.DataFrame({"key": side.pool.keys, "id": side.ids}).assign(
            label=side.items.labels, group=side.items.groups
        )
        for side in sides.values()
    ]
    samples = [side.pool.take(np.argsort(side.pool.keys)[:SAMPLE]) for side in sides.values()]
    faults, roles = _faults(dataset), _roles(dataset)
    findings: dict[str, Any] = {
        "counts": {name: len(side.items) for name, side in sides.items()},
        "task": dataset.task.name,
        **dataset.task.described(dataset.task.encode(sides["source"].items)),
        "notices": [*dataset.notices, *group_notices(dataset)],
        "group_like_columns": group_like_columns(dataset),
        "data_faults": [fault.as_dict() for fault in faults],
        "columns": roles | {f.column: LEFT_OUT for f in faults if f.left_out and f.column in roles},
        "unreadable": {name: side.skipped for name, side in sides.items()},
        "duplicates": _duplicates(*frames),
        "separability": _separability(*samples),
    }
    try:
        plan = make_plan("auto", {}, dataset, minutes=minutes)
    except AcclimateError as error:  # Such as no network: the findings above still stand.
        return findings | {"plan": [f"auto cannot start: {error}"], "recipe": None, "seconds": None}
    plan = plan.with_lengths(fill=bool(minutes))
    return findings | {"plan": plan.describe(), "recipe": plan.recipe.name, "seconds": plan.seconds}
