"""A look at the data before any training: `check`, and the warnings that `adapt` shares with it.

Those are about what could make held-out items too easy: groups that nobody named, and duplicates.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import counted, quoted, warn
from acclimate.data.dataset import Dataset, Loaded
from acclimate.data.domains import Domains
from acclimate.data.items import ID, LEFT_OUT, Prepared
from acclimate.data.numbers import is_text
from acclimate.data.tables import find_column, is_among, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import modality_of
from acclimate.models.feature_space import FEWEST
from acclimate.models.learners.linear import cross_validated
from acclimate.models.tasks.evaluation import describe_labels
from acclimate.pipeline.plan import make_plan
from acclimate.selection.regression import ENOUGH_FOR_A_MEAN
from acclimate.store.feed import Feed

EXAMPLES = 5
MOST_CELLS = 20_000
"""The most cells of a column that are read to decide whether it names groups."""
NOTEWORTHY = 0.01
"""A smaller share of duplicates cannot move an accuracy by a point."""
_GROUP_NAME = re.compile(
    r"(^| )(site|hospital|clinic|cent(er|re)|subject|patient|participant|speaker|donor|user"
    r"|customer|session|batch|plate|station|store|project|group)( ?(id|no|nr|number|name|code))?$"
)
_NO_GROUP = re.compile(
    r"(age|blood|income|ethnic|risk|product) group|(^| )(in|at|of|per|to|from|since|num|is|has) "
)
"""Names that only look like a group's: "age group", say, or "time in hospital"."""


def check_dataset(dataset: Dataset, minutes: float | None) -> dict[str, Any]:
    """Return the findings of `check`."""
    assert dataset.target
    modality = modality_of(dataset.kind)
    given = {"source": dataset.sources[0], "target": dataset.target}
    sides = {name: Prepared.of(one, *modality.sketch(dataset, one)) for name, one in given.items()}
    layout = modality.named_columns.layout(dataset)
    faults, roles = Feed.of(dataset, layout).faults if layout else [], _roles(dataset)
    findings: dict[str, Any] = {
        "counts": {name: len(side.items) for name, side in sides.items()},
        "task": dataset.task.name,
        **describe_labels(dataset.task, dataset.task.encode(sides["source"].items)),
        "notices": [*dataset.notices, *_group_notices(dataset)],
        "group_like_columns": _group_like_columns(dataset),
        "data_faults": [fault.as_dict() for fault in faults],
        "columns": roles | {f.column: LEFT_OUT for f in faults if f.left_out and f.column in roles},
        "unreadable": {name: side.skipped for name, side in sides.items()},
        "duplicates": _duplicates(*sides.values()),
        "separability": _separability(*sides.values()),
    }
    try:
        plan = make_plan("auto", {}, dataset, minutes=minutes)
    except AcclimateError as error:  # A failed download, say. The findings above still stand.
        return findings | {"plan": [f"auto cannot start: {error}"], "recipe": None, "seconds": None}
    plan = plan.with_lengths(fill=bool(minutes))
    return findings | {"plan": plan.describe(), "recipe": plan.recipe.name, "seconds": plan.seconds}


def with_warnings(data: Loaded, dataset: Dataset) -> Loaded:
    """Warn of faults, duplicates and likely groups before a run. Its summary repeats the last."""
    assert data.feed
    data.feed.warn()
    _warn_of_duplicates(data.domains)
    return replace(data, notices=(*data.notices, *_group_notices(dataset)))


def _roles(dataset: Dataset) -> dict[str, str]:
    """Return each column's role."""
    found = modality_of(dataset.kind).named_columns.roles(dataset)
    stated = dataset.sources[0].metadata.roles
    roles = {name: role or found.get(name, LEFT_OUT) for name, role in stated.items()}
    ids = dataset.target.metadata.ids if dataset.target else None
    return roles if ids is None or ID in roles.values() else roles | {str(ids.name): ID}


def _separability(*sides: Prepared) -> float | None:
    """Return a classifier's accuracy at predicting an item's domain, on equal samples of both."""
    count = min(ENOUGH_FOR_A_MEAN, *(len(side.pool) for side in sides))
    if count < FEWEST:
        return None
    samples = [side.pool.take(np.argsort(side.pool.keys)[:count]) for side in sides]
    rows, domains = np.concatenate(samples).astype(np.float32), np.repeat([0, 1], count)
    # Distances from the mean expose a change in spread, which a linear model would miss.
    rows = np.concatenate([rows, np.abs(rows - rows.mean(0))], 1)
    return max(0.5, float(np.mean(cross_validated(rows, domains, 2).argmax(1) == domains)))


# Duplicates.


def _duplicates(*sides: Prepared) -> dict[str, Any]:
    """Return the count of each kind of duplicate, with a few pairs of ids."""
    source, target = (
        pd.DataFrame({"key": one.pool.keys, "id": one.ids}).assign(
            label=one.items.labels, group=one.items.groups
        )
        for one in sides
    )
    in_source, in_target = (
        frame.drop_duplicates("key").merge(frame[frame["key"].duplicated()], on="key")
        for frame in (source, target)
    )
    found = {
        "source": in_source,
        "conflicting": in_source[in_source["label_x"] != in_source["label_y"]],
        "between_groups": in_source.dropna(subset="group_x").query("group_x != group_y"),
        "target": in_target,
        "across": source.drop_duplicates("key").merge(target, on="key"),
    }
    ids = {kind: pairs[["id_x", "id_y"]][:EXAMPLES].astype(str) for kind, pairs in found.items()}
    return {k: {"count": len(found[k]), "examples": ids[k].values.tolist()} for k in ids}


def _warn_of_duplicates(domains: Domains) -> None:
    if domains.repeats_by_nature:
        return
    keys, groups = domains.source.pool.keys, domains.source.groups
    again = "in both the target and the source, so scores on them say little about new data"
    found = {again: np.isin(domains.target.keys, keys)}
    if groups is None:
        together = "repeated within the source. Copies are held out together, to keep scores fair"
        found[together] = pd.Index(keys).duplicated()
    else:
        shared = "in more than one group, so the held-out accuracy may be too optimistic"
        found[shared] = np.asarray(pd.Series(groups).groupby(keys).transform("nunique") > 1)
    for place, is_copy in found.items():
        if is_copy.sum() > NOTEWORTHY * len(is_copy):
            count = counted(is_copy.sum(), "item")
            warn(f"Duplicates: {count} {place}. Run acclimate check to see examples.")


# Columns that look like a site or a subject.


def _has_group_name(column: str) -> bool:
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column)).lower()
    return bool(_GROUP_NAME.search(words)) and not _NO_GROUP.search(words)


def _values(cells: pd.Series) -> pd.Series:
    some = cells.iloc[:: 1 + len(cells) // MOST_CELLS].dropna()
    return some.astype(str).str.strip().str.casefold()


def _looks_like_group(column: str, cells: pd.Series, target: object) -> bool:
    """Return whether a column seems to name each row's group.

    Its values must repeat. Then either its name suggests a group, or its values are words that the
    target mostly lacks.
    """
    if not (is_named := _has_group_name(column)):
        has_words = is_text(cells) or isinstance(cells.dtype, pd.CategoricalDtype)
        if not has_words or pd.to_numeric(_values(cells.head(100)), errors="coerce").notna().any():
            return False
    values = _values(cells)
    if not 2 <= values.nunique() <= len(values) / 2:
        return False
    if is_named or not isinstance(target, pd.DataFrame):
        return is_named
    theirs = find_column(target, column)
    return theirs is None or bool(_values(target[theirs]).isin(set(values)).mean() < 0.2)


def _group_like_columns(dataset: Dataset) -> list[str]:
    """Return the source's columns that look like a group, unless the user has named one."""
    if not dataset.sources or (dataset.grouping and dataset.grouping.is_stated):
        return []
    source, reading = dataset.sources[0], dataset.reading
    stated = [*reading.categorical, *reading.text_columns]
    free = [k for k, role in source.metadata.roles.items() if not role and not is_among(k, stated)]
    if not isinstance(source.content, pd.DataFrame):  # Of a listing, only the names are kept.
        return list(filter(_has_group_name, free))
    target = dataset.target and dataset.target.content
    roles = modality_of(dataset.kind).named_columns.roles(dataset)
    return [
        name
        for name, cells in source.content.items()
        if name in free and roles.get(name) != "date" and _looks_like_group(name, cells, target)
    ]


def _group_notices(dataset: Dataset) -> list[str]:
    """Warn of columns that look like a group, and return the warning for the run's summary."""
    if not (columns := _group_like_columns(dataset)):
        return []
    looks = "looks like a group" if len(columns) == 1 else "each look like a group"
    notice = (
        f"{listing(columns, 3)} {looks}, such as a site or a subject. If so, add --group-column "
        f"{quoted(columns[0])}. Rows of one group are alike, so without it the model is tested on "
        "groups that it was trained on, and its scores are too optimistic."
    )
    warn(notice)
    return [notice]
