"""Checking the columns that the user named against the inputs."""

from collections.abc import Iterable, Sequence

import pandas as pd

from acclimate.data.items import Items
from acclimate.data.reading_options import Reading
from acclimate.data.tables import as_text_cell, choice_of_columns, is_among, listing
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn


def check_exist(flag: str, names: Iterable[str], inputs: Sequence[Items]) -> None:
    columns = [column for items in inputs for column in items.margins.roles]
    where = " or ".join(dict.fromkeys(items.name for items in inputs))
    for name in names:
        if not columns:
            raise AcclimateError(f"{flag} is for tables, and there are no columns in {where}.")
        if not is_among(name, columns):
            raise AcclimateError(
                f"{flag} names {name!r}, which is not in {where}. "
                f"{choice_of_columns(name, columns)}"
            )


def check_stated_columns(reading: Reading, source: Items, target: Items | None) -> None:
    """An id, a group or a dropped column may be in the target alone."""
    both = [source, target] if target else [source]
    check_exist("--drop", reading.dropped, both)
    if reading.group_column:
        check_exist("--group-column", [reading.group_column], both)
    if reading.time_column:
        check_exist("--time-column", [reading.time_column], [source])
    check_exist("--categorical", reading.categorical, [source])
    check_exist("--text-column", reading.text_columns if source.margins.roles else (), [source])
    if reading.id_column:
        is_table = target and target.margins.roles
        check_exist("--id-column", [reading.id_column], both[1:] if is_table else both)
    if target:
        check_ids(target)


def check_ids(target: Items) -> None:
    """A run keeps its target's labels by id."""
    if target.margins.ids is None:
        return
    ids, where = pd.Series(target.ids), f"Column {target.margins.ids.name!r} of {target.name}"
    advice = "--id-column needs a different id in each row; to only leave a column out, use --drop."
    if len(blank := ids.index[ids.str.strip() == ""]):
        raise AcclimateError(
            f"{where} is empty in data row {blank[0] + 1} ({len(blank)} in all). {advice}"
        )
    if len(repeated := ids[ids.duplicated()].unique()):
        raise AcclimateError(f"{where} repeats {listing(repeated, 3)}. {advice}")
    if marked := [name for name in target.ids if as_text_cell(name) != name]:
        warn(
            f"{where} has ids that a spreadsheet would run as formulas: {listing(marked, 3)}. In "
            "CSV files they get a leading apostrophe, which you must remove before joining."
        )


def report_missing_ids(items: Items, reading: Reading) -> None:
    """The model does not need them, so new data may come without."""
    if reading.id_column and not reading.has_rows_of_steps and items.margins.ids is None:
        kind = "paths" if items.ids.dtype == object else "row numbers"
        warn(f"There is no column {reading.id_column!r} in {items.name}, so its ids are {kind}.")
