"""A look at the data before any training."""

import re
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import counted, quoted, warn
from acclimate.data.dataset import Dataset, Loaded
from acclimate.data.items import ID, LEFT_OUT, Items, Prepared
from acclimate.data.tables import find_column, is_among, is_text, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import modality_of
from acclimate.models.learners.linear import cross_validated
from acclimate.pipeline.plan import make_plan
from acclimate.store.feed import Feed
from acclimate.store.summary import DataFault

# What could make held-out items too easy: groups that nobody named, and duplicates.

LEAKS_SAMPLE = 20_000
NOTEWORTHY = 0.01
"""A smaller share of duplicates cannot move an accuracy by a point."""
_GROUP_NAME = re.compile(
    r"(^| )(site|hospital|clinic|cent(er|re)|subject|patient|participant|speaker|donor|user"
    r"|customer|session|batch|plate|station|store|project|group)( ?(id|no|nr|number|name|code))?$"
)
_NO_GROUP = re.compile(
    r"(age|blood|income|ethnic|risk|product) group|(^| )(in|at|of|per|to|from|since|num|is|has) "
)
"""Bands of people, and measurements such as "time in hospital"."""


def _has_group_name(column: str) -> bool:
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column)).lower()
    return bool(_GROUP_NAME.search(words)) and not _NO_GROUP.search(words)


def _values(cells: pd.Series) -> pd.Series:
    some = cells.iloc[:: 1 + len(cells) // LEAKS_SAMPLE].dropna().astype(str)
    return some.str.strip().str.casefold()


def _looks_like_group(column: str, cells: pd.Series, target: pd.DataFrame | None) -> bool:
    """Its values repeat, and either its name says so, or they are words that the target lacks."""
    is_named = _has_group_name(column)
    if not (is_named or is_text(cells) or isinstance(cells.dtype, pd.CategoricalDtype)):
        return False
    if not is_named and pd.to_numeric(_values(cells.head(100)), errors="coerce").notna().any():
        return False
    values = _values(cells)
    if not 2 <= values.nunique() <= len(values) / 2:
        return False
    if is_named or target is None:
        return is_named
    theirs = find_column(target, column)
    return theirs is None or bool(_values(target[theirs]).isin(set(values)).mean() < 0.2)


def group_like_columns(dataset: Dataset) -> list[str]:
    """Of the source, unless the user has said how to split it."""
    source, reading = dataset.sources[0], dataset.reading
    if dataset.grouping and dataset.grouping.is_stated:
        return []
    stated = [*reading.categorical, *reading.text_columns]
    free = [name for name, role in source.margins.roles.items() if not role]
    free = [name for name in free if not is_among(name, stated)]
    if not isinstance(source.content, pd.DataFrame):  # Of a listing, only the names are kept.
        return list(filter(_has_group_name, free))
    target = dataset.target.content if dataset.target else None
    target = target if isinstance(target, pd.DataFrame) else None
    roles = modality_of(dataset.kind).roles(dataset)
    return [
        name
        for name, cells in source.content.items()
        if name in free and roles.get(name) != "date" and _looks_like_group(name, cells, target)
    ]


def group_notices(dataset: Dataset) -> list[str]:
    """It also warns."""
    if not (columns := group_like_columns(dataset)):
        return []
    looks = "looks like a group" if len(columns) == 1 else "each look like a group"
    notice = (
        f"{listing(columns, 3)} {looks}, such as a site or a subject. Rows of one group are alike, "
        f"so splitting by row flatters the model. If so, add --group-column {quoted(columns[0])}."
    )
    warn(notice)
    return [notice]


def across_groups(keys: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A mask of the items that have a duplicate in another group."""
    return np.asarray(pd.Series(groups).groupby(keys).transform("nunique") > 1)


def warn_of_duplicates(data: Loaded) -> None:
    domains = data.domains
    source, keys = domains.source, domains.source.pool.keys
    if domains.repeats_by_nature:
        return
    found = {
        "in the target, and again in the source, so they say little about new items": np.isin(
            domains.target.keys, keys
        ),
    }
    if source.groups is None:
        together = "repeated within the source. Copies are held out together, or they would leak"
        found[together] = pd.Index(keys).duplicated()
    if source.groups is not None:
        flatter = "in more than one group, so the held-out accuracy may flatter the model"
        found[flatter] = across_groups(keys, source.groups)
    for place, is_copy in found.items():
        if is_copy.sum() > NOTEWORTHY * len(is_copy):
            warn(f"Duplicates: {counted(is_copy.sum(), 'item')} {place}. `check` lists some.")


# A look at the data before any training.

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
