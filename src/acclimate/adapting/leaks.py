"""What could make held-out items too easy: groups that nobody named, and duplicates."""

import re

import numpy as np
import pandas as pd

from acclimate.data.dataset import Dataset, Loaded
from acclimate.data.tables import find_column, is_among, is_text, listing
from acclimate.modalities.registry import modality_of
from acclimate.runtime.progress import warn
from acclimate.runtime.shell import quoted
from acclimate.runtime.wording import counted

SAMPLE = 20_000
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
    some = cells.iloc[:: 1 + len(cells) // SAMPLE].dropna().astype(str)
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
